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
from gateway.generation.choices import Choice, Delta, Usage, count_predicted
from gateway.generation.formats import FormatBody
from gateway.generation.generate import Generation
from gateway.generation.use import ModelUse
from gateway.http.body import Body
from gateway.pool.request import JobOutput
from gateway.routes.llamacpp.summary import summary_json
from gateway.routes.renderer import Renderer

log = logging.getLogger("slotpool")

Part = dict[str, Any]  # one entry of `choices`


class StreamOptions(Body, frozen=True):
    """A request's `stream_options`. It is frozen, so that the default needs no copying."""

    include_usage: bool = False
    continuous_usage_stats: bool = Field(
        False, description="with include_usage, each chunk also has its choice's usage so far"
    )


class OpenAiBody(FormatBody):
    """The fields that chat and text completions share."""

    stream_options: StreamOptions = StreamOptions()
    verbose: Any = Field(None, description="true adds __verbose, as --verbose does by default")


class ChunkRenderer(Renderer):
    """Writes the envelope of a chat or text completion. Subclasses write its `choices`."""

    def __init__(
        self,
        body: OpenAiBody,
        served: ServedModel,
        id_prefix: str,
        whole_type: str,
        chunk_type: str,
    ) -> None:
        self._body = body
        self._timed = body.timings_per_token
        options = body.stream_options
        self._counted = options.include_usage and options.continuous_usage_stats
        self._served = served
        self._verbose_prompt: bytes | None = None
        self._frames: dict[int, tuple[bytes, bytes]] = {}
        self.id = f"{id_prefix}-{secrets.token_hex(12)}"
        self._envelope = {
            "id": self.id,
            "object": whole_type,
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.pool.workers.fingerprint[:16],
        }
        self._head = b"data: " + orjson.dumps(self._envelope | {"object": chunk_type})[:-1] + b","

    @abstractmethod
    def whole_part(self, choice: Choice) -> Part:
        """Return a choice's entry in a whole reply."""

    @abstractmethod
    def parts(self, choice: Choice, delta: Delta) -> list[Part]:
        """Return the entries for new output, each of which gets a chunk."""

    @abstractmethod
    def empty_part(self, choice: Choice) -> Part:
        """Return an entry with no content, to carry progress or a finish reason."""

    def finish_reason(self, choice: Choice) -> str | None:
        return choice.finish_reason

    async def prepare(self, use: ModelUse, generation: Generation) -> None:
        use.reply_id = self.id
        verbose = self._body.verbose
        if not isinstance(verbose, bool):
            verbose = log.isEnabledFor(logging.DEBUG)
        if verbose:
            [self._verbose_prompt] = await use.detokenize(generation.prompts[:1])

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
        events = delta.events
        output = delta.output
        usage = {"usage": _usage_so_far(choice)} if self._counted else {}
        more = output.scores or output.ended or output.prompt_scores or self._timed or usage
        # Nearly every chunk has only text, so the JSON around that is written once and reused.
        if len(events) == 1 and isinstance(events[0], Text) and not more:
            before, after = self._frames.get(choice.index) or self._make_frame(choice)
            return b"%b%b%b" % (before, orjson.dumps(events[0].text), after)
        data = b""
        for part in self.parts(choice, delta):
            if self._timed:
                data += self.chunk([part], timings=choice.timings(), **usage)
            else:
                data += self.chunk([part], **usage)
        if output.ended:
            last = self.empty_part(choice) | {"finish_reason": self.finish_reason(choice)}
            data += self.chunk([last], timings=choice.timings(), **usage, **self._verbose(choice))
        return data

    def closing(self, choices: Sequence[Choice]) -> bytes:
        data = b""
        if self._body.stream_options.include_usage:
            data = self.chunk([], usage=_usage(choices, self._body), timings=choices[0].timings())
        return data + b"data: [DONE]\n\n"

    def chunk(self, parts: list[Part], **extra: Any) -> bytes:
        return self._head + orjson.dumps({"choices": parts, **extra})[1:] + b"\n\n"

    def _verbose(self, choice: Choice) -> dict[str, Any]:
        """Return `__verbose`, which is the first choice as /completion would write it."""
        if self._verbose_prompt is None or choice.index:
            return {}
        summary = summary_json(choice, self._body, self._served, self._verbose_prompt)
        return {"__verbose": {"index": 0, "content": choice.text, "tokens": [], **summary}}

    def _make_frame(self, choice: Choice) -> tuple[bytes, bytes]:
        """Work out and cache the bytes before and after the text, in a chunk of only text."""
        [part] = self.parts(choice, Delta([Text("\0")], JobOutput(choice.job)))
        before, _, after = self.chunk([part]).rpartition(orjson.dumps("\0"))
        return self._frames.setdefault(choice.index, (before, after))


def _usage_so_far(choice: Choice) -> dict[str, int]:
    """Return one choice's counts, from which a client learns how many tokens a chunk holds."""
    return {
        "prompt_tokens": choice.n_prompt,
        "completion_tokens": choice.n_generated,
        "total_tokens": choice.n_prompt + choice.n_generated,
    }


def _usage(choices: Sequence[Choice], body: OpenAiBody) -> dict[str, Any]:
    usage = Usage.of(choices)
    fields: dict[str, Any] = {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
    if body.prediction:
        n_accepted, n_rejected = count_predicted(choices)
        fields["completion_tokens_details"] = {
            "accepted_prediction_tokens": n_accepted,
            "rejected_prediction_tokens": n_rejected,
        }
    return fields
