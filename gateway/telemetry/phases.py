"""Splits a request's time into phases that add up to its total.

The split is made once, when the request ends, from the times that the pool has recorded.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from gateway.generation.use import ModelUse
from gateway.http.request_log import RequestRecord
from gateway.pool.job_state import Attempt, Interruption
from gateway.pool.request import Job
from protocol.tokens import count


class Phase(IntEnum):
    """What a request is doing. If several hold at once, as with many jobs, the last one counts."""

    PREPARE = auto()  # parsing, the template, media and tokenizing
    RECEIVE = auto()  # its body is arriving
    SEND = auto()  # its jobs have ended, and its reply is being checked and written
    QUEUE = auto()
    LOAD = auto()  # it waits for its model to load
    PAUSED = auto()
    FAILOVER = auto()
    CACHE = auto()  # a worker finds and loads its cached tokens
    PREFILL = auto()
    DECODE = auto()

    @property
    def label(self) -> str:
        """Its name in the log and in traces."""
        return self.name.lower()


_WAITS = (Phase.LOAD, Phase.QUEUE, Phase.PAUSED, Phase.FAILOVER)


class Interval(NamedTuple):
    """A time in one phase, on the monotonic clock."""

    phase: Phase
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def split_time(record: RequestRecord, use: ModelUse | None) -> list[Interval]:
    """Return intervals that follow one another, from the request's arrival to its end."""
    end = record.ended_at
    intervals = [
        Interval(Phase.PREPARE, record.arrived_at, end),
        Interval(Phase.RECEIVE, record.arrived_at, record.received_at or end),
    ]
    if use and use.lease:
        intervals += [Interval(Phase.LOAD, w.start, w.end or end) for w in use.lease.waits]
    if use and use.jobs:
        intervals.append(Interval(Phase.SEND, use.jobs[-1].request.arrived_at, end))
        for job in use.jobs:
            intervals += _intervals_of_job(job, end)
    return _without_overlaps(intervals)


def seconds_by_phase(intervals: Iterable[Interval]) -> dict[Phase, float]:
    """Return each phase's total, in the order in which the phases first began."""
    totals: defaultdict[Phase, float] = defaultdict(float)
    for phase, start, end in intervals:
        totals[phase] += end - start
    return totals


def waiting_seconds(intervals: Iterable[Interval]) -> float:
    """Return the time for which a request waited for its model, or for a slot."""
    return sum(interval.seconds for interval in intervals if interval.phase in _WAITS)


def _intervals_of_job(job: Job, end: float) -> Iterator[Interval]:
    waiting: Phase | None = Phase.QUEUE
    since = job.request.arrived_at
    attempts = job.timings.attempts
    for number, attempt in enumerate(attempts, 1):
        assert waiting  # only an interrupted job gets another slot
        is_last = number == len(attempts)
        n_generated = count(job.generated) if is_last else attempts[number].n_generated
        stopped_at = attempt.stopped_at or end
        decoding_since = stopped_at
        if n_generated > attempt.n_generated:
            decoding_since = attempt.progress_at or attempt.started_at

        if number > 1 and attempt.n_generated:  # catching up is a cost of the interruption
            yield Interval(waiting, since, decoding_since)
        else:
            yield Interval(waiting, since, attempt.started_at)
            yield from _intervals_of_prompt(job, attempt, decoding_since)
        yield Interval(Phase.DECODE, decoding_since, stopped_at)
        waiting = _phase_after(attempt.interruption)
        since = stopped_at
    if waiting:
        yield Interval(waiting, since, end)


def _intervals_of_prompt(job: Job, attempt: Attempt, end: float) -> Iterator[Interval]:
    if not job.prompt:  # it saves, restores or erases a slot
        yield Interval(Phase.CACHE, attempt.started_at, end)
        return
    loaded_at = min(attempt.started_at + attempt.cache_seconds, end)
    yield Interval(Phase.CACHE, attempt.started_at, loaded_at)
    yield Interval(Phase.PREFILL, loaded_at, end)


def _phase_after(interruption: Interruption | None) -> Phase | None:
    if interruption is None:
        return None
    return Phase.FAILOVER if interruption is Interruption.WORKER_LOST else Phase.PAUSED


def _without_overlaps(intervals: Sequence[Interval]) -> list[Interval]:
    """Give each moment to the highest phase that holds then."""
    changes = []
    for phase, start, end in intervals:
        if start < end:
            changes += [(start, 1, phase), (end, -1, phase)]
    changes.sort()

    result: list[Interval] = []
    n_open: dict[Phase, int] = {}
    since = 0.0
    for time, change, phase in changes:
        if n_open and time > since:
            highest = max(n_open)
            if result and result[-1].phase is highest:
                since = result.pop().start
            result.append(Interval(highest, since, time))
        since = time
        n_open[phase] = n_open.get(phase, 0) + change
        if not n_open[phase]:
            del n_open[phase]
    return result
