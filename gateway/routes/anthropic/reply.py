"""Writes a Messages reply, its stream of events, and errors in Anthropic's shape."""

import secrets
from collections.abc import Sequence
from typing import Any, ClassVar

import orjson

from gateway.chat.events import CallStart, Reasoning, Text
from gateway.generation.choices import Choice
from gateway.generation.generate import Generation
from gateway.generation.use import ModelUse
from gateway.http.errors import ApiError
from gateway.http.sse import event
from gateway.routes.anthropic.request import MessagesBody
from gateway.routes.blocks import Block, BlockRenderer, blocks_of, close_partial_json
from gateway.routes.errors import reword_overflow
from gateway.routes.history.signature import sign
from protocol.results import StopType

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def as_anthropic(error: ApiError) -> dict[str, Any]:
    message = reword_overflow(error).message
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    details = error.extra | {"type": kind, "message": message}
    return {"type": "error", "error": details, "request_id": error.request_id}


class MessageRenderer(BlockRenderer):
    """Writes a choice as a message of content blocks."""

    field_names: ClassVar = {"stop": "stop_sequences"}

    def __init__(self, body: MessagesBody, model: str) -> None:
        super().__init__()
        self._stop_sequences = body.stop_sequences
        self._hides_thoughts = body.thinking.display == "omitted"
        self._envelope = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    async def prepare(self, use: ModelUse, generation: Generation) -> None:
        use.reply_id = self._envelope["id"]

    def whole(self, choices: Sequence[Choice]) -> Any:
        [choice] = choices
        blocks = blocks_of(choice.events)
        content = [self._content_block(block, block.text) for block in blocks]
        ending = self._stop_fields(choice, blocks)
        return self._envelope | {"content": content, **ending, "usage": _usage(choice)}

    def opening(self, choices: Sequence[Choice]) -> bytes:
        unfinished: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(choices[0]) | {"output_tokens": 0}
        return _event("message_start", message=self._envelope | unfinished | {"usage": usage})

    def block_opened(self, block: Block) -> bytes:
        empty = self._content_block(block, "")
        if isinstance(block.start, Reasoning):
            empty["signature"] = ""
        return _event("content_block_start", index=block.index, content_block=empty)

    def block_grew(self, block: Block, text: str) -> bytes:
        match block.start:
            case Text():
                return _delta_event(block, "text_delta", text=text)
            case Reasoning() if self._hides_thoughts:
                return b""
            case Reasoning():
                return _delta_event(block, "thinking_delta", thinking=text)
            case CallStart():
                return _delta_event(block, "input_json_delta", partial_json=text)

    def block_closed(self, block: Block, choice: Choice, *, last: bool) -> bytes:
        data = b""
        if isinstance(block.start, Reasoning):
            signature = self._content_block(block, block.text)["signature"]
            data = _delta_event(block, "signature_delta", signature=signature)
        return data + _event("content_block_stop", index=block.index)

    def closing(self, choices: Sequence[Choice]) -> bytes:
        [choice] = choices
        ending = self._stop_fields(choice, self.streamed)
        return _event("message_delta", delta=ending, usage=_usage(choice)) + _event("message_stop")

    def keep_alive(self) -> bytes:
        return _event("ping")

    def failure(self, error: ApiError) -> bytes:
        return event(as_anthropic(error), "error")

    def _content_block(self, block: Block, text: str) -> dict[str, Any]:
        match block.start:
            case Text():
                return {"type": "text", "text": text}
            case Reasoning():
                shown, hidden = ("", text) if self._hides_thoughts else (text, "")
                return {"type": "thinking", "thinking": shown, "signature": sign(hidden)}
            case CallStart(id=id, name=name):
                arguments = orjson.Fragment(close_partial_json(text) or "{}")
                return {"type": "tool_use", "id": id, "name": name, "input": arguments}

    def _stop_fields(self, choice: Choice, blocks: Sequence[Block]) -> dict[str, str | None]:
        final = choice.final
        assert final
        if final.stop_type is StopType.WORD and final.stopping_word in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": final.stopping_word}
        if choice.finish_reason == "length" or any(block.is_cut_call for block in blocks):
            reason = "model_context_window_exceeded" if choice.filled_context else "max_tokens"
        else:
            reason = "tool_use" if choice.finish_reason == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _usage(choice: Choice) -> dict[str, int]:
    """Return a message's `usage`. Unlike OpenAI's, its input tokens leave out the cached ones."""
    return {
        "input_tokens": choice.n_prompt - choice.n_cached,
        "cache_read_input_tokens": choice.n_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": choice.n_generated,
    }


def _delta_event(block: Block, kind: str, **fields: str) -> bytes:
    return _event("content_block_delta", index=block.index, delta={"type": kind, **fields})


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)
