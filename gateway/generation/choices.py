"""Choices, which add up a job's output. Streams and whole replies both come from them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.chat.events import CallArguments, CallStart, ChatEvent, Reasoning, Text
from gateway.chat.parser import Parser
from gateway.generation.coverage import Coverage, with_piece
from gateway.generation.scores import StoredScore, store_score
from gateway.pool.request import Job, JobOutput
from protocol.drafts import DraftSource
from protocol.results import Final, Progress, Score, StopType
from protocol.tasks import Completion
from protocol.tokens import count


@dataclass(slots=True)
class Delta:
    """A job's new output, and the events that the parser has found in it."""

    events: list[ChatEvent]
    output: JobOutput


@dataclass(slots=True)
class GeneratedCall:
    """A tool call that a choice has made."""

    id: str
    name: str
    arguments: str  # JSON text, which is cut short if the choice ran into a limit


class Choice:
    """One of a request's replies: the text, reasoning, calls and scores of one job so far."""

    def __init__(self, job: Job, parser: Parser, coverage: Coverage | None = None) -> None:
        assert isinstance(job.task, Completion)
        self.job = job
        self.task = job.task
        self.index = job.index
        self._parser = parser
        self._coverage = coverage
        self.events: list[ChatEvent] = []
        self.scores: list[StoredScore] = []
        self.prompt_scores: tuple[StoredScore, ...] = ()
        self.final: Final | None = None

    def add_output(self, output: JobOutput) -> Delta:
        """Parse and add new output, and return it as a delta."""
        events = self._parser.feed(output.text) if output.text else []
        if output.ended:
            assert isinstance(self.job.result, Final)
            self.final = self.job.result
            events = events + self._parser.finish()
        self.events += events
        if self._coverage:
            output.scores = self._align_scores(self._coverage, output)
        if output.scores or output.prompt_scores:
            self.scores += map(store_score, output.scores)
            self.prompt_scores += output.prompt_scores
        return Delta(events, output)

    def _align_scores(self, coverage: Coverage, output: JobOutput) -> Sequence[Score]:
        scores = coverage.take(output.text, output.scores, ended=output.ended)
        # lm-evaluation-harness scores a prompt with one token more, and drops the last entry.
        if self.task.score_prompt and self.task.params.n_predict == 1 and not scores:
            return [with_piece(score, b"") for score in output.scores]
        return scores

    @property
    def text(self) -> str:
        return text_of(self.events)

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    @property
    def calls(self) -> list[GeneratedCall]:
        starts = [event for event in self.events if isinstance(event, CallStart)]
        pieces: dict[int, list[str]] = {start.index: [] for start in starts}
        for event in self.events:
            if isinstance(event, CallArguments):
                pieces[event.index].append(event.text)
        return [
            GeneratedCall(start.id, start.name, "".join(pieces[start.index])) for start in starts
        ]

    @property
    def stop_type(self) -> StopType:
        return self.final.stop_type if self.final else StopType.NONE

    @property
    def filled_context(self) -> bool:
        """Whether the end of the slot's context, and not `n_predict`, cut it short."""
        had_more = not 0 <= self.task.params.n_predict <= self.n_generated
        final = self.final
        return bool(final and final.stop_type is StopType.LIMIT and final.truncated and had_more)

    @property
    def finish_reason(self) -> str:
        if self.stop_type not in (StopType.EOS, StopType.WORD):
            return "length"
        calls = self.calls  # a stop string may have cut the last one short
        return "tool_calls" if calls and is_json(calls[-1].arguments) else "stop"

    @property
    def n_prompt(self) -> int:
        return count(self.task.tokens)

    @property
    def n_cached(self) -> int:
        return self.job.cache.n_cached

    @property
    def n_generated(self) -> int:
        return count(self.job.generated)

    def timings(self) -> dict[str, Any]:
        """Return llama-server's `timings`. The first token counts as part of the prompt's time."""
        job = self.job
        timings: dict[str, Any] = {"cache_n": self.n_cached}
        timings |= _rate_fields(
            "prompt", self.n_prompt - self.n_cached, job.timings.prompt_seconds, 0
        )
        timings |= _rate_fields("predicted", self.n_generated, job.timings.decode_seconds, 1)
        if self.final and self.final.n_drafted:
            timings |= {"draft_n": self.final.n_drafted, "draft_n_accepted": self.final.n_accepted}
        return timings


class Usage(NamedTuple):
    """The token counts of a request's choices."""

    prompt: int  # each prompt once, however many choices it has
    cached: int
    generated: int

    @classmethod
    def of(cls, choices: Sequence[Choice]) -> "Usage":
        firsts = [choice for choice in choices if choice.task.choice == 0]
        return cls(
            prompt=sum(choice.n_prompt for choice in firsts),
            cached=sum(choice.n_cached for choice in firsts),
            generated=sum(choice.n_generated for choice in choices),
        )


def count_predicted(choices: Sequence[Choice]) -> tuple[int, int]:
    """Return how many tokens drafted from the request's prediction were accepted, and rejected."""
    counts = [each for choice in choices if choice.final for each in choice.final.draft_counts]
    predicted = [each for each in counts if each.source == DraftSource.PREDICTION]
    n_accepted = sum(each.n_accepted for each in predicted)
    return n_accepted, sum(each.n_drafted for each in predicted) - n_accepted


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def text_of(events: Sequence[ChatEvent]) -> str:
    return "".join([event.text for event in events if isinstance(event, Text)])


def prompt_timings(progress: Progress) -> dict[str, Any]:
    """Return llama-server's `timings` for a prompt that is still being computed."""
    prompt = _rate_fields("prompt", progress.n_done - progress.n_cached, progress.seconds, 0)
    return {"cache_n": progress.n_cached} | prompt | _rate_fields("predicted", 0, 0.0, 1)


def _rate_fields(name: str, n: int, seconds: float, n_untimed: int) -> dict[str, float]:
    timed = n - n_untimed
    return {
        f"{name}_n": n,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / timed if timed > 0 else 0.0,
        f"{name}_per_second": timed / seconds if seconds > 0 else 0.0,
    }
