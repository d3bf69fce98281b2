"""The envelope that OpenAI's chat and text completions share."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson

from gateway.chat.events import Text
from gateway.generation.catalog import Served
from gateway.generation.choices import Choice, Delta, Usage
from gateway.generation.formats import FormatBody
from gateway.http.body import Body
from gateway.pool.request import News
from gateway.routes.rendering import Renderer, progress_json

Part = dict[str, Any]  # one entry of `choices`


class StreamOptions(Body, frozen=True):  # so that the default is not copied for each request
    include_usage: bool = False


class OpenAiBody(FormatBody):
    stream_options: StreamOptions = StreamOptions()


class ChunkRenderer(Renderer):
    def __init__(
        self, body: OpenAiBody, served: Served, prefix: str, whole: str, chunk: str
    ) -> None:
        self._body, self._timed = body, body.timings_per_token
        self._frames: dict[int, tuple[bytes, bytes]] = {}
        self._envelope = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": whole,
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.pool.fingerprint[:16],
        }
        self._head = b"data: " + orjson.dumps(self._envelope | {"object": chunk})[:-1] + b","

    @abstractmethod
    def whole_part(self, choice: Choice) -> Part: ...

    @abstractmethod
    def parts(self, choice: Choice, delta: Delta) -> list[Part]: ...

    @abstractmethod
    def empty_part(self, choice: Choice) -> Part: ...

    def finish_reason(self, choice: Choice) -> str | None:
        return choice.finish_reason

    def whole(self, choices: Sequence[Choice]) -> Any:
        parts = [
            self.whole_part(choice) | {"finish_reason": self.finish_reason(choice)}
            for choice in choices
        ]
        return self._envelope | {
            "choices": parts,
            "usage": _usage(choices),
            "timings": choices[0].timings(),
        }

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        body, events, news, data = self._body, delta.events, delta.news, b""
        more = news.scores or news.progress or news.ended or news.prompt_scores or self._timed
        if len(events) == 1 and isinstance(first := events[0], Text) and not more:
            before, after = self._frames.get(choice.index) or self._frame(choice)
            return b"%b%b%b" % (before, orjson.dumps(first.text), after)
        if news.progress and body.return_progress:
            data += self.chunk(
                [self.empty_part(choice)], prompt_progress=progress_json(choice, news.progress)
            )
        for part in self.parts(choice, delta):
            data += (
                self.chunk([part], timings=choice.timings()) if self._timed else self.chunk([part])
            )
        if news.ended:
            last = self.empty_part(choice) | {"finish_reason": self.finish_reason(choice)}
            data += self.chunk([last], timings=choice.timings())
        return data

    def closing(self, choices: Sequence[Choice]) -> bytes:
        asked = self._body.stream_options.include_usage
        usage = (
            self.chunk([], usage=_usage(choices), timings=choices[0].timings()) if asked else b""
        )
        return usage + b"data: [DONE]\n\n"

    def chunk(self, parts: list[Part], **extra: Any) -> bytes:
        return self._head + orjson.dumps({"choices": parts, **extra})[1:] + b"\n\n"

    def _frame(self, choice: Choice) -> tuple[bytes, bytes]:
        """What stands before and after the text in a chunk that has only text, as nearly all do."""
        [part] = self.parts(choice, Delta([Text("\0")], News(choice.job)))
        before, _, after = self.chunk([part]).rpartition(orjson.dumps("\0"))
        return self._frames.setdefault(choice.index, (before, after))


def _usage(choices: Sequence[Choice]) -> dict[str, Any]:
    usage = Usage.of(choices)
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
