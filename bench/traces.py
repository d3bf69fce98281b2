"""Request traces in Mooncake's format: read one, or generate one with the same lengths and sharing.

A line of such a file is a JSON object with `input_length`, `output_length` and `hash_ids`. Each id
names a block of 512 prompt tokens together with all before it, so equal ids mean a shared prefix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random
from typing import Self

import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError, model_validator

BLOCK = 512
SAMPLE_REQUESTS = 190  # about so many make a sample

# Quantiles, in steps of 5%, of the hour of chat that Moonshot AI published with its Mooncake paper.
_FIRST_PROMPTS = (
    *(891, 897, 905, 943, 1092, 1336, 1756, 2767, 3913, 4587, 5264),
    *(6189, 7419, 8828, 10_774, 13_056, 15_873, 19_451, 25_581, 38_576, 90_000),
)
_REPLIES = (
    *(1, 10, 24, 46, 100, 156, 213, 256, 291, 322, 350),
    *(375, 399, 423, 447, 472, 504, 543, 597, 698, 1200),
)
_GROWTH = (
    *(1, 1, 1, 48, 116, 187, 266, 322, 368, 410, 454),
    *(495, 547, 608, 696, 900, 1498, 3000, 4622, 7436, 15_000),
)
# How many conversations have each number of turns.
_TURNS = {1: 5114, 2: 1311, 3: 464, 4: 200, 5: 117, 6: 55, 7: 27, 8: 26, 10: 31, 18: 28}
_CHANCE_OF_EDIT = 0.13  # that a turn parts from the last one well before its end
_TURN_SECONDS, _HOUR = 215, 3600
_LONGEST_PROMPT = 126_000


class TraceError(Exception):
    """A trace that cannot be replayed."""


@dataclass(frozen=True)
class TracedRequest:
    """One request of a trace: the ids of its prompt's blocks, and its lengths in tokens."""

    blocks: tuple[int, ...]
    n_prompt: int
    n_reply: int
    conversation: int

    @property
    def tokens(self) -> list[int]:
        """Made-up token ids, which are the same wherever a block's id is."""
        each = [np.random.default_rng(abs(id)).integers(300, 30_000, BLOCK) for id in self.blocks]
        return list(np.concatenate(each)[: self.n_prompt].tolist())

    def n_shared_blocks(self, other: "TracedRequest") -> int:
        pairs = enumerate(zip(self.blocks, other.blocks, strict=False))
        shorter = min(len(self.blocks), len(other.blocks))
        return next((n for n, (a, b) in pairs if a != b), shorter)


class _Line(BaseModel):
    input_length: PositiveInt
    output_length: PositiveInt
    hash_ids: list[int]

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if len(self.hash_ids) != _n_blocks(self.input_length):
            raise ValueError(
                f"{self.input_length} tokens take {_n_blocks(self.input_length)} blocks of {BLOCK},"
                f" but hash_ids has {len(self.hash_ids)}"
            )
        return self


def read_trace(path: Path) -> list[TracedRequest]:
    """Read a trace's requests in order. A prompt's second block identifies its conversation."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    requests = []
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = _Line.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
            raise TraceError(f"{path}, line {number}: {cause}") from None
        blocks = tuple(line.hash_ids)
        requests.append(
            TracedRequest(blocks, line.input_length, line.output_length, blocks[:2][-1])
        )
    if not requests:
        raise TraceError(f"{path} has no requests")
    return requests


def sample_of(requests: Sequence[TracedRequest], number: int) -> list[TracedRequest]:
    """Return one sample of whole conversations: those whose id leaves the remainder `number`."""
    n_samples = math.ceil(len(requests) / SAMPLE_REQUESTS)
    sample = [each for each in requests if each.conversation % n_samples == number]
    if not sample:
        raise TraceError(f"sample {number} is empty; this trace has samples 0 to {n_samples - 1}")
    return sample


def generate_chats(rng: Random) -> list[TracedRequest]:
    """Generate one sample of an hour of chat, in which all share one block of system prompt."""
    ids = count(1)
    timed: list[tuple[float, TracedRequest]] = []
    for conversation in count():
        if len(timed) >= SAMPLE_REQUESTS:
            break
        seconds = rng.uniform(0, _HOUR)
        n_prompt = _draw_length(rng, _FIRST_PROMPTS)
        blocks: tuple[int, ...] = (0,)
        for _ in range(rng.choices(list(_TURNS), list(_TURNS.values()))[0]):
            blocks += tuple(next(ids) for _ in range(_n_blocks(n_prompt) - len(blocks)))
            request = TracedRequest(blocks, n_prompt, _draw_length(rng, _REPLIES), conversation)
            timed.append((seconds, request))
            n_whole = n_prompt // BLOCK  # the last block grows, and so gets another id
            n_kept = rng.randint(1, n_whole) if rng.random() < _CHANCE_OF_EDIT else n_whole
            blocks = blocks[:n_kept]
            n_prompt = min(n_prompt + _draw_length(rng, _GROWTH), _LONGEST_PROMPT)
            seconds += rng.expovariate(1 / _TURN_SECONDS)
    return [request for _, request in sorted(timed, key=lambda pair: pair[0])]


def generate_agents(rng: Random, n_sessions: int, n_context: int) -> list[TracedRequest]:
    """Generate agents' sessions that branch.

    All share a system prompt. Each reads its context and takes three turns. Then three branches
    go on from its last turn and one from the middle of its context, for two turns each.
    """
    ids = count()
    system = tuple(next(ids) for _ in range(n_context // 8 // BLOCK))

    def turn(start: tuple[int, ...], n_new: int, session: int) -> TracedRequest:
        n_prompt = len(start) * BLOCK + n_new
        new = tuple(next(ids) for _ in range(_n_blocks(n_prompt) - len(start)))
        return TracedRequest(start + new, n_prompt, rng.randint(40, 200), session)

    def next_turn(last: TracedRequest, share: float = 1.0) -> TracedRequest:
        start = last.blocks[: int(share * last.n_prompt) // BLOCK]
        return turn(start, rng.randint(600, 2000), last.conversation)

    rounds = [[turn(system, n_context - len(system) * BLOCK, n) for n in range(n_sessions)]]
    for _ in range(3):
        rounds.append([next_turn(last) for last in rounds[-1]])
    rounds.append([next_turn(last, share) for last in rounds[-1] for share in (1, 1, 1, 0.6)])
    rounds.append([next_turn(last) for last in rounds[-1]])
    return [request for requests in rounds for request in requests]


def earlier_turns(requests: Sequence[TracedRequest]) -> list[int | None]:
    """Return for each request the index of the one that must end before it starts, if any.

    That is the earlier request of its conversation that shares the most blocks with it. A tie goes
    to the first, so that branches run side by side.
    """
    found: list[int | None] = []
    for index, request in enumerate(requests):
        earlier = [n for n in range(index) if requests[n].conversation == request.conversation]
        found.append(max(earlier, key=lambda n: request.n_shared_blocks(requests[n]), default=None))
    return found


def fewest_tokens(requests: Sequence[TracedRequest]) -> int:
    """Return how many prompt tokens a perfect cache computes: at least one for each prompt."""
    seen: set[int] = set()
    total = 0
    for request in requests:
        n_known = sum(id in seen for id in request.blocks) * BLOCK
        total += max(request.n_prompt - n_known, 1)
        seen.update(request.blocks)
    return total


def _n_blocks(n_tokens: int) -> int:
    return math.ceil(n_tokens / BLOCK)


def _draw_length(rng: Random, quantiles: Sequence[int]) -> int:
    return round(np.interp(rng.random(), np.linspace(0, 1, len(quantiles)), quantiles))
