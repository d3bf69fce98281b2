"""The envelope that OpenAI's chat and text completions share."""

import logging
import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson
from pydantic import Field

from gateway.chat.events import Text
from gateway.generation.catalog import ServedModel
from gateway.generation.choices import Choice, Delta, Usage, prediction_use
from gateway.generation.formats import FormatBody
from gateway.generation.generate import Generation
from gateway.http.body import Body
from gateway.pool.request import JobOutput
from gateway.routes.call import Call
from gateway.routes.llamacpp.summary import summary_json
from gateway.routes.rendering import Renderer

log = logging.getLogger("slotpool")

Part = dict[str, Any]  # one entry of `choices`


class StreamOptions(Body, frozen=True):  # so that the default is not copied for each request
    include_usage: bool = False


class OpenAiBody(FormatBody):
    stream_options: StreamOptions = StreamOptions()
    verbose: Any = Field(None, description="true adds __verbose, as --verbose does by default")


class ChunkRenderer(Renderer):
    def __init__(
        self, body: OpenAiBody, served: ServedModel, prefix: str, whole: str, chunk: str
    ) -> None:
        self._body, self._timed = body, body.timings_per_token
        self._served = served
        self._verbose_prompt: bytes | None = None
        self._frames: dict[int, tuple[bytes, bytes]] = {}
        self._envelope = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": whole,
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.pool.workers.fingerprint[:16],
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

    async def prepare(self, call: Call, generation: Generation) -> None:
        asked = self._body.verbose
        if asked if isinstance(asked, bool) else log.isEnabledFor(logging.DEBUG):
            [self._verbose_prompt] = await call.use.detokenize(generation.prompts[:1])

    def whole(self, choices: Sequence[Choice]) -> Any:
        parts = [
            self.whole_part(choice) | {"finish_reason": self.finish_reason(choice)}
            for choice in choices
        ]
        return self._envelope | {
            "choices": parts,
            "usage": _usage(choices, self._body),
            "timings": choices[0].timings(),
            **self._verbose(choices[0]),
        }

    def progress(self, choice: Choice, fields: dict[str, Any]) -> bytes:
        return self.chunk([self.empty_part(choice)], **fields)

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        events, output, data = delta.events, delta.output, b""
        more = output.scores or output.ended or output.prompt_scores or self._timed
        if len(events) == 1 and isinstance(first := events[0], Text) and not more:
            before, after = self._frames.get(choice.index) or self._frame(choice)
            return b"%b%b%b" % (before, orjson.dumps(first.text), after)
        for part in self.parts(choice, delta):
            data += (
                self.chunk([part], timings=choice.timings()) if self._timed else self.chunk([part])
            )
        if output.ended:
            last = self.empty_part(choice) | {"finish_reason": self.finish_reason(choice)}
            data += self.chunk([last], timings=choice.timings(), **self._verbose(choice))
        return data

    def closing(self, choices: Sequence[Choice]) -> bytes:
        asked = self._body.stream_options.include_usage
        usage = (
            self.chunk([], usage=_usage(choices, self._body), timings=choices[0].timings())
            if asked
            else b""
        )
        return usage + b"data: [DONE]\n\n"

    def chunk(self, parts: list[Part], **extra: Any) -> bytes:
        return self._head + orjson.dumps({"choices": parts, **extra})[1:] + b"\n\n"

    def _verbose(self, choice: Choice) -> dict[str, Any]:
        """The first choice, as /completion would tell of it."""
        if self._verbose_prompt is None or choice.index:
            return {}
        summary = summary_json(choice, self._body, self._served, self._verbose_prompt)
        return {"__verbose": {"index": 0, "content": choice.text, "tokens": [], **summary}}

    def _frame(self, choice: Choice) -> tuple[bytes, bytes]:
        """What stands before and after the text in a chunk that has only text, as nearly all do."""
        [part] = self.parts(choice, Delta([Text("\0")], JobOutput(choice.job)))
        before, _, after = self.chunk([part]).rpartition(orjson.dumps("\0"))
        return self._frames.setdefault(choice.index, (before, after))


def _usage(choices: Sequence[Choice], body: OpenAiBody) -> dict[str, Any]:
    usage = Usage.of(choices)
    fields: dict[str, Any] = {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
    if body.prediction:
        n_accepted, n_rejected = prediction_use(choices)
        fields["completion_tokens_details"] = {
            "accepted_prediction_tokens": n_accepted,
            "rejected_prediction_tokens": n_rejected,
        }
    return fields
