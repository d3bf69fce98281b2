"""Writes a Responses reply, and its stream of events."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from gateway.chat.events import CallStart, Reasoning, Text
from gateway.generation.choices import Choice, Delta
from gateway.generation.errors import is_overflow
from gateway.http.errors import ApiError
from gateway.http.sse import event
from gateway.routes.blocks import Block, BlockRenderer, blocks_of
from gateway.routes.openai.custom import as_custom_input
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.openai.responses.tools import Toolbox

_PREFIXES = {Text: "msg", Reasoning: "rs", CallStart: "fc"}


class ResponseRenderer(BlockRenderer):
    """Writes a choice as a response, with an output item for each block.

    All ids follow from the response's, so another node can write the same events again.
    Reasoning streams as its own summary, which is the only form that most clients show.
    """

    field_names: ClassVar = {"messages": "input", "n_predict": "max_output_tokens"}

    def __init__(self, envelope: Json, toolbox: Toolbox, *, timed: bool = False) -> None:
        super().__init__()
        self.envelope = envelope
        self.ended: Json | None = None  # the response, once it has its last status
        self.next_sequence = 0
        self.sends_error_event = True
        self._toolbox = toolbox
        self._key = envelope["id"].removeprefix("resp_")
        self._timed = timed
        self._timings: Json = {}  # for the events of the delta that is being written

    def whole(self, choices: Sequence[Choice]) -> Json:
        if self.ended is None:
            self.ended = self.envelope | self._outcome(choices)
        return self.ended

    def opening(self, choices: Sequence[Choice]) -> bytes:
        kinds = ("created", self.envelope["status"])
        return b"".join(self._event(kind, response=self.envelope) for kind in kinds)

    def leave_queue(self) -> bytes:
        """Mark a background response as in progress, and return the event for that."""
        self.envelope = self.envelope | {"status": "in_progress"}
        return self._event("in_progress", response=self.envelope)

    def progress(self, choice: Choice, fields: Json) -> bytes:
        return self._event("in_progress", response=self.envelope, **fields)

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        if self._timed:
            self._timings = {"timings": choice.timings()}
        return super().delta(choice, delta)

    def block_opened(self, block: Block) -> bytes:
        item = self._empty_item(block)
        data = self._event("output_item.added", output_index=block.index, item=item)
        return data + self._part_event(block, "added", fill_item(item, "", "in_progress"))

    def block_grew(self, block: Block, text: str) -> bytes:
        match block.start:
            case Text():
                return self._block_event(block, "output_text.delta", delta=text, logprobs=[])
            case Reasoning():
                return self._block_event(block, "reasoning_summary_text.delta", delta=text)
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
                data = self._block_event(block, "reasoning_summary_text.done", text=text)
            case "custom_tool_call":
                data = self._block_event(block, "custom_tool_call_input.delta", delta=item["input"])
                data += self._block_event(block, "custom_tool_call_input.done", input=item["input"])
            case _:
                data = self._block_event(
                    block, "function_call_arguments.done", name=item["name"], arguments=text
                )
        data += self._part_event(block, "done", item)
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def closing(self, choices: Sequence[Choice]) -> bytes:
        response = self.whole(choices)
        timings = {"timings": choices[0].timings()} if choices else {}
        return self._event(response["status"], response=response, **timings)

    def keep_alive(self) -> bytes:
        """Return a real event: Codex ignores comments, and gives up after five silent minutes."""
        return self._event("in_progress", response=self.envelope)

    def failure(self, error: ApiError) -> bytes:
        """Return two events: the openai SDK reads only `error`, and Codex only response.failed."""
        data = b""
        if self.sends_error_event:
            details = _describe(error) | {"param": error.param}
            notice = {"type": "error", "sequence_number": self._take_sequence(), **details}
            data = event(notice | {"error": error.as_openai()["error"] | details}, "error")
        self.ended = self.envelope | {"status": "failed", "error": _describe(error)}
        return data + self._event("failed", response=self.ended)

    def cancelled(self) -> bytes:
        """Return response.incomplete, since no event is specified for a cancelled response."""
        self.ended = self.envelope | {"status": "cancelled"}
        return self._event("incomplete", response=self.ended)

    def _outcome(self, choices: Sequence[Choice]) -> Json:
        if not choices:  # a request with `generate: false`
            return {"status": "completed", "completed_at": int(time.time())}
        [choice] = choices
        blocks = blocks_of(choice.events)
        cut = choice.finish_reason == "length" or any(block.is_cut_call for block in blocks)
        return {
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._finished_item(b, choice, last=b is blocks[-1]) for b in blocks],
            "usage": usage_of(choice, blocks),
        }

    def _finished_item(self, block: Block, choice: Choice, *, last: bool) -> Json:
        text = block.text
        if isinstance(block.start, CallStart):
            cut = block.is_cut_call
        else:
            cut = last and choice.finish_reason == "length"
        item = self._empty_item(block)
        if item["type"] == "custom_tool_call":
            text = as_custom_input(text)
        return fill_item(item, text, "incomplete" if cut else "completed")

    def _empty_item(self, block: Block) -> Json:
        item: Json = {"id": self._id(block), "status": "in_progress"}
        match block.start:
            case Text():
                return item | {"type": "message", "role": "assistant", "content": []}
            case Reasoning():
                return item | {"type": "reasoning", "summary": []}
            case CallStart(name=name):
                namespace, tool = self._toolbox.find(name)
                item |= {"call_id": f"call_{self._key}{block.index}", "name": tool.name}
                if namespace:
                    item["namespace"] = namespace
                if tool.type == "custom":
                    return item | {"type": "custom_tool_call", "input": ""}
                return item | {"type": "function_call", "arguments": ""}

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[type(block.start)]}_{self._key}{block.index}"

    def _part_event(self, block: Block, change: str, item: Json) -> bytes:
        match block.start:
            case Text():
                return self._block_event(block, f"content_part.{change}", part=item["content"][0])
            case Reasoning():
                kind = f"reasoning_summary_part.{change}"
                return self._block_event(block, kind, part=item["summary"][0])
            case CallStart():
                return b""

    def _block_event(self, block: Block, kind: str, **fields: Any) -> bytes:
        if isinstance(block.start, Text):
            fields["content_index"] = 0
        elif isinstance(block.start, Reasoning):
            fields["summary_index"] = 0
        if kind.endswith(".delta"):
            fields |= self._timings
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": self._take_sequence(), **fields}, name)

    def _take_sequence(self) -> int:
        self.next_sequence += 1
        return self.next_sequence - 1


def fill_item(empty: Json, text: str, status: str) -> Json:
    """Return an output item with its text, its reasoning, or the input of its call."""
    item = empty | {"status": status}
    match item["type"]:
        case "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            item["content"] = [part]
        case "reasoning":
            item["summary"] = [{"type": "summary_text", "text": text}]
            item["content"] = [{"type": "reasoning_text", "text": text}]
        case "custom_tool_call":
            item["input"] = text
        case _:
            item["arguments"] = text
    return item


def payloads_in(events: bytes) -> Iterator[bytes]:
    """Yield the JSON text of each of the events that a renderer has written."""
    for line in events.split(b"\n"):
        if line.startswith(b"data: "):
            yield line.removeprefix(b"data: ")


def usage_of(choice: Choice, blocks: Sequence[Block]) -> Json:
    """Return `usage`. Parsers read text, so reasoning tokens are estimated from characters."""
    share = len(choice.reasoning) / max(sum(len(block.text) for block in blocks), 1)
    return {
        "input_tokens": choice.n_prompt,
        "input_tokens_details": {"cached_tokens": choice.n_cached, "cache_write_tokens": 0},
        "output_tokens": choice.n_generated,
        "output_tokens_details": {"reasoning_tokens": round(share * choice.n_generated)},
        "total_tokens": choice.n_prompt + choice.n_generated,
    }


def _describe(error: ApiError) -> Json:
    if is_overflow(error):
        code = "context_length_exceeded"
    else:
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
    return {"code": code, "message": error.message}
