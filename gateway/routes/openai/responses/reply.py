"""Writes a Responses reply, and its stream of events."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from gateway.chat.events import CallStart, Reasoning, Text
from gateway.generation.choices import Choice, Delta
from gateway.generation.errors import is_overflow
from gateway.http.errors import ApiError
from gateway.http.sse import event
from gateway.routes.blocks import Block, BlockRenderer, blocks_of
from gateway.routes.openai.custom import as_custom_input
from gateway.routes.openai.responses.tools import Toolbox
from protocol.params import Params

Json = dict[str, Any]

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


class ResponseRenderer(BlockRenderer):
    """Writes a choice as a response, with an output item for each block."""

    field_names: ClassVar = {"messages": "input", "n_predict": "max_output_tokens"}

    def __init__(
        self, request: Json, toolbox: Toolbox, params: Params, model: str, *, timed: bool = False
    ) -> None:
        super().__init__()
        self._toolbox = toolbox
        self._key = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._timed = timed
        self._timings: Json = {}  # for the events of the delta that is being written
        self._envelope: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **_ECHOED,
            **{name: request[name] for name in _ECHOED if request.get(name) is not None},
        }

    def whole(self, choices: Sequence[Choice]) -> Any:
        [choice] = choices
        blocks = blocks_of(choice.events)
        cut = choice.finish_reason == "length" or any(block.is_cut_call for block in blocks)
        return self._envelope | {
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._finished_item(b, choice, last=b is blocks[-1]) for b in blocks],
            "usage": _usage(choice, blocks),
        }

    def opening(self, choices: Sequence[Choice]) -> bytes:
        kinds = ("created", "in_progress")
        return b"".join(self._event(kind, response=self._envelope) for kind in kinds)

    def progress(self, choice: Choice, fields: Json) -> bytes:
        return self._event("in_progress", response=self._envelope, **fields)

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        if self._timed:
            self._timings = {"timings": choice.timings()}
        return super().delta(choice, delta)

    def block_opened(self, block: Block) -> bytes:
        item = self._item(block, "", "in_progress")
        if isinstance(block.start, CallStart):
            return self._event("output_item.added", output_index=block.index, item=item)
        part = item["content"].pop()
        data = self._event("output_item.added", output_index=block.index, item=item)
        return data + self._block_event(block, "content_part.added", part=part)

    def block_grew(self, block: Block, text: str) -> bytes:
        match block.start:
            case Text():
                return self._block_event(block, "output_text.delta", delta=text, logprobs=[])
            case Reasoning():
                return self._block_event(block, "reasoning_text.delta", delta=text)
            case CallStart(name=name) if self._toolbox.find(name)[1].type == "custom":
                return b""  # its input is inside a JSON string, and comes whole
            case CallStart():
                return self._block_event(block, "function_call_arguments.delta", delta=text)

    def block_closed(self, block: Block, choice: Choice, *, last: bool) -> bytes:
        item = self._finished_item(block, choice, last=last)
        text = block.text
        match item["type"]:
            case "message":
                data = self._block_event(block, "output_text.done", text=text, logprobs=[])
            case "reasoning":
                data = self._block_event(block, "reasoning_text.done", text=text)
            case "custom_tool_call":
                data = self._block_event(block, "custom_tool_call_input.delta", delta=item["input"])
                data += self._block_event(block, "custom_tool_call_input.done", input=item["input"])
            case _:
                data = self._block_event(
                    block, "function_call_arguments.done", name=item["name"], arguments=text
                )
        for part in item.get("content", ()):
            data += self._block_event(block, "content_part.done", part=part)
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def closing(self, choices: Sequence[Choice]) -> bytes:
        response = self.whole(choices)
        return self._event(response["status"], response=response, timings=choices[0].timings())

    def keep_alive(self) -> bytes:
        """Return a real event: Codex ignores comments, and gives up after five silent minutes."""
        return self._event("in_progress", response=self._envelope)

    def failure(self, error: ApiError) -> bytes:
        """Return two events: the openai SDK reads only `error`, and Codex only response.failed."""
        if is_overflow(error):
            code = "context_length_exceeded"
        else:
            code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        cause = {"code": code, "message": error.message}
        details = cause | {"param": error.param}
        notice = {"type": "error", "sequence_number": next(self._numbers), **details}
        data = event(notice | {"error": error.as_openai()["error"] | details}, "error")
        failed = self._envelope | {"status": "failed", "error": cause}
        return data + self._event("failed", response=failed)

    def _finished_item(self, block: Block, choice: Choice, *, last: bool) -> Json:
        if isinstance(block.start, CallStart):
            cut = block.is_cut_call
        else:
            cut = last and choice.finish_reason == "length"
        return self._item(block, block.text, "incomplete" if cut else "completed")

    def _item(self, block: Block, text: str, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        match block.start:
            case Text():
                part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
                return item | {"type": "message", "role": "assistant", "content": [part]}
            case Reasoning():
                part = {"type": "reasoning_text", "text": text}
                return item | {"type": "reasoning", "summary": [], "content": [part]}
            case CallStart(id=id, name=name):
                namespace, tool = self._toolbox.find(name)
                item |= {"call_id": id, "name": tool.name}
                if namespace:
                    item["namespace"] = namespace
                if tool.type == "custom":
                    return item | {"type": "custom_tool_call", "input": as_custom_input(text)}
                return item | {"type": "function_call", "arguments": text}

    def _id(self, block: Block) -> str:
        prefix = {Text: "msg", Reasoning: "rs", CallStart: "fc"}[type(block.start)]
        return f"{prefix}_{self._key}{block.index}"

    def _block_event(self, block: Block, kind: str, **fields: Any) -> bytes:
        if not isinstance(block.start, CallStart):
            fields["content_index"] = 0
        if kind.endswith(".delta"):
            fields |= self._timings
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _usage(choice: Choice, blocks: Sequence[Block]) -> Json:
    """Return `usage`. Parsers read text, so reasoning tokens are estimated from characters."""
    share = len(choice.reasoning) / max(sum(len(block.text) for block in blocks), 1)
    return {
        "input_tokens": choice.n_prompt,
        "input_tokens_details": {"cached_tokens": choice.n_cached, "cache_write_tokens": 0},
        "output_tokens": choice.n_generated,
        "output_tokens_details": {"reasoning_tokens": round(share * choice.n_generated)},
        "total_tokens": choice.n_prompt + choice.n_generated,
    }
