"""A choice is the fold of its deltas, so a streamed reply and a whole one cannot disagree."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.chat.events import CallArguments, CallStart, ChatEvent, Reasoning, Text
from gateway.chat.parser import Parser
from gateway.generation.coverage import Coverage, with_piece
from gateway.generation.scores import Kept, kept
from gateway.pool.request import Job, JobOutput
from protocol.drafts import DraftSource
from protocol.results import Final, Progress, Score, StopType
from protocol.tasks import Completion
from protocol.tokens import count


@dataclass(slots=True)
class Delta:
    events: list[ChatEvent]
    output: JobOutput


@dataclass(slots=True)
class Called:
    id: str
    name: str
    arguments: str  # JSON text, which is cut short if the choice ran into a limit


class Choice:
    def __init__(self, job: Job, parser: Parser, coverage: Coverage | None = None) -> None:
        assert isinstance(job.task, Completion)
        self.job, self.task, self.index = job, job.task, job.index
        self._parser, self._coverage = parser, coverage
        self.events: list[ChatEvent] = []
        self.scores: list[Kept] = []
        self.prompt_scores: tuple[Kept, ...] = ()
        self.final: Final | None = None

    def take(self, output: JobOutput) -> Delta:
        events = self._parser.feed(output.text) if output.text else []
        if output.ended:
            assert isinstance(self.job.result, Final)
            self.final = self.job.result
            events = events + self._parser.finish()
        self.events += events
        if self._coverage:
            output.scores = self._covering(self._coverage, output)
        if output.scores or output.prompt_scores:
            self.scores += map(kept, output.scores)
            self.prompt_scores += output.prompt_scores
        return Delta(events, output)

    def _covering(self, coverage: Coverage, output: JobOutput) -> Sequence[Score]:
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
    def calls(self) -> list[Called]:
        starts = [event for event in self.events if isinstance(event, CallStart)]
        pieces: dict[int, list[str]] = {start.index: [] for start in starts}
        for event in self.events:
            if isinstance(event, CallArguments):
                pieces[event.index].append(event.text)
        return [Called(start.id, start.name, "".join(pieces[start.index])) for start in starts]

    @property
    def stop_type(self) -> StopType:
        return self.final.stop_type if self.final else StopType.NONE

    @property
    def filled_context(self) -> bool:
        """Whether the slot's end, and not `n_predict`, is what cut it short."""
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
        """In llama-server's shape. The first token comes with the prompt, and takes no time."""
        job = self.job
        timings: dict[str, Any] = {"cache_n": self.n_cached}
        timings |= _rates("prompt", self.n_prompt - self.n_cached, job.timings.prompt_seconds, 0)
        timings |= _rates("predicted", self.n_generated, job.timings.decode_seconds, 1)
        if self.final and self.final.n_drafted:
            timings |= {"draft_n": self.final.n_drafted, "draft_n_accepted": self.final.n_accepted}
        return timings


class Usage(NamedTuple):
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


def prediction_use(choices: Sequence[Choice]) -> tuple[int, int]:
    """How many tokens drafted from the request's prediction were accepted, and rejected."""
    counts = [each for choice in choices if choice.final for each in choice.final.draft_counts]
    own = [each for each in counts if each.source == DraftSource.PREDICTION]
    n_accepted = sum(each.n_accepted for each in own)
    return n_accepted, sum(each.n_drafted for each in own) - n_accepted


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def text_of(events: Sequence[ChatEvent]) -> str:
    return "".join([event.text for event in events if isinstance(event, Text)])


def prompt_timings(progress: Progress) -> dict[str, Any]:
    """Those of a prompt that is not yet done."""
    prompt = _rates("prompt", progress.n_done - progress.n_cached, progress.seconds, 0)
    return {"cache_n": progress.n_cached} | prompt | _rates("predicted", 0, 0.0, 1)


def _rates(name: str, n: int, seconds: float, n_untimed: int) -> dict[str, float]:
    timed = n - n_untimed
    return {
        f"{name}_n": n,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / timed if timed > 0 else 0.0,
        f"{name}_per_second": timed / seconds if seconds > 0 else 0.0,
    }
