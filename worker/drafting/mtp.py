"""The model's own multi-token-prediction head: a further layer, with a small cache of its own.

Its input at a position is the token there and the model's hidden state at the position before. So
it cannot read what the model took from a cache, nor an image. It passes over those, and attends to
what it has seen.
"""

from dataclasses import dataclass, field

import numpy as np

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.tokens import common_prefix
from worker.drafting.ahead import DraftRun, RunAhead
from worker.engine.interface import Head, Logits, States
from worker.engine.plan import Chunk, Plan
from worker.scheduling.sequence import Sequence

_BACKLOG = 32  # states that a slot may keep waiting for its next draft


@dataclass(eq=False, slots=True)
class _Track:
    """What the head has of one slot's sequence."""

    slot: int
    sequence: Sequence | None = None
    end: int = 0  # the next position of the sequence to read
    n_cells: int = 0  # in the head's cache, without a draft's
    states: list[States] = field(default_factory=list)  # for the positions from `end` on


class MtpHead(RunAhead):
    name = DraftSource.MTP

    def __init__(self, head: Head, costs: Costs) -> None:
        super().__init__(costs)
        self._head, self._capabilities = head, head.capabilities
        self._tracks = [_Track(slot) for slot in range(self._capabilities.n_slots)]
        self._own_states: dict[DraftRun, States] = {}  # after each draft's last pass

    def follow(self, plan: Plan, sequences: list[Sequence]) -> None:
        if plan.media:  # which are decoded alone
            self._pass_over(sequences[0], plan.chunks[0].position)
            return
        states, row = self._head.model_states(plan.n_tokens), 0
        for sequence, chunk in zip(sequences, plan.chunks, strict=True):
            track = self._tracks[sequence.slot]
            n_kept = chunk.position + 1 - track.end
            if track.sequence is sequence and 0 <= n_kept <= len(track.states):
                del track.states[n_kept:]  # those of a rejected draft
            else:
                self._restart(track, sequence, chunk.position, np.zeros_like(states[0]))
            track.states += [*states[row : row + len(chunk.tokens)].copy()]
            row += chunk.width
        if any(len(track.states) > _BACKLOG for track in self._tracks):
            self._catch_up()

    def forget(self) -> None:
        self._own_states = {}
        for slot in range(len(self._tracks)):
            self._head.cache.clear(slot)
            self._tracks[slot] = _Track(slot)

    def _restart(self, track: _Track, sequence: Sequence, position: int, blank: States) -> None:
        """Keep what the slot's last sequence had in common with it."""
        last, n_shared = track.sequence, 0
        if last and last.key == sequence.key:
            n_shared = common_prefix(last.tokens.tobytes(), sequence.tokens[:position].tobytes())
        track.n_cells = max(track.n_cells - max(track.end - n_shared, 0), 0)
        track.sequence, track.end, track.states = sequence, position, [blank]

    def _pass_over(self, sequence: Sequence, position: int) -> None:
        """Read the text before a span. Its last state has no token to go with."""
        if (track := self._tracks[sequence.slot]).sequence is sequence:
            del track.states[position - track.end :]
            self._catch_up()

    def _catch_up(self) -> None:
        while reads := self._reads(self._tracks, n_ahead=0):
            self._read(reads, n_outputs=0)

    def _first_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """What is left to read goes in the same batch."""
        by_track = {
            track: run
            for run in runs
            if (track := self._tracks[run.stream.sequence.slot]).sequence is run.stream.sequence
            and run.stream.sequence.n_pending == 1
        }
        if sum(len(track.states) for track in by_track) > self._capabilities.n_ubatch:
            self._catch_up()
        reads = self._reads([*by_track], n_ahead=1)
        reads = {t: own for t, own in reads.items() if t.end + len(own) == _length(by_track[t])}
        widths = {by_track[track]: len(tokens) for track, tokens in reads.items()}
        return self._answers(widths) if self._read(reads, n_outputs=1) else []

    def _later_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        chunks = []
        for run in runs:
            track, tokens = self._tracks[run.stream.sequence.slot], run.draft.tokens
            chunks.append(Chunk(track.slot, track.n_cells + len(tokens) - 1, tokens[-1:], 1))
        launched = self._launch(chunks, [self._own_states[run] for run in runs])
        return self._answers(dict.fromkeys(runs, 1)) if launched else []

    def _reads(self, tracks: list[_Track], n_ahead: int) -> dict[_Track, list[int]]:
        """One batch of the tokens that have states, up to so far beyond the model's cache."""
        reads, room = {}, self._capabilities.n_ubatch
        for track in tracks:
            if sequence := track.sequence:
                end = min(sequence.n_computed + n_ahead, track.end + min(len(track.states), room))
                if tokens := sequence.tokens[track.end : end].tolist():
                    reads[track], room = tokens, room - len(tokens)
        return reads

    def _read(self, reads: dict[_Track, list[int]], n_outputs: int) -> bool:
        chunks, states = [], []
        for track, tokens in reads.items():
            if not (track.n_cells and self._head.cache.truncate(track.slot, track.n_cells)):
                self._head.cache.clear(track.slot)
                track.n_cells = 0
            chunks.append(Chunk(track.slot, track.n_cells, tokens, n_outputs))
            states += track.states[: len(tokens)]
            del track.states[: len(tokens)]
            track.end, track.n_cells = track.end + len(tokens), track.n_cells + len(tokens)
        return bool(chunks) and self._launch(chunks, states)

    def _launch(self, chunks: list[Chunk], states: list[States]) -> bool:
        """This cache shares no prefix, so it may fill before the model's does."""
        n_held = sum(self._head.cache.length(track.slot) for track in self._tracks)
        if n_held + len(states) > self._capabilities.n_cells:
            self.forget()
            return False
        self._head.set_states(states)
        self._head.launch(Plan(chunks, ()))
        return True

    def _answers(self, widths: dict[DraftRun, int]) -> list[tuple[DraftRun, Logits]]:
        """From the last token of each chunk."""
        outputs, ends = self._head.collect(), np.cumsum([*widths.values()])
        self._own_states = dict(zip(widths, self._head.own_states(ends[-1])[ends - 1], strict=True))
        return [(run, outputs.row(row)) for row, run in enumerate(widths)]


def _length(run: DraftRun) -> int:
    return len(run.stream.sequence.tokens)
