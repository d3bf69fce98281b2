"""Drafting with the model's own multi-token-prediction (MTP) head.

The head is a further layer, with a small cache of its own. Its input at a position is the token
there and the model's hidden state at the position before. So it cannot decode what the model took
from a cache, nor an image. It skips those, and attends to what it has seen.
"""

from dataclasses import dataclass, field

import numpy as np

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.tokens import common_prefix
from worker.drafting.autoregressive import AutoregressiveProposer, DraftRun
from worker.engine.interface import Head, Logits, States
from worker.engine.plan import Chunk, Plan
from worker.scheduling.sequence import Sequence

_MAX_BACKLOG = 32  # hidden states that a slot may keep waiting for its next draft


@dataclass(eq=False, slots=True)
class _HeadSlot:
    """How far the head has followed one slot's sequence."""

    id: int
    sequence: Sequence | None = None
    position: int = 0  # of the sequence's next token to decode
    n_cells: int = 0  # in the head's cache, without a draft's
    states: list[States] = field(default_factory=list)  # the inputs from `position` on


class MtpHead(AutoregressiveProposer):
    """Collects the model's hidden states after each step, and drafts from them."""

    source = DraftSource.MTP

    def __init__(self, head: Head, costs: Costs) -> None:
        super().__init__(costs)
        self._head = head
        self._capabilities = head.capabilities
        self._slots = [_HeadSlot(id) for id in range(self._capabilities.n_slots)]
        self._draft_states: dict[DraftRun, States] = {}  # the head's, after each draft's last pass

    def observe_step(self, plan: Plan, sequences: list[Sequence]) -> None:
        if plan.media:  # a span is decoded alone
            self._skip_span(sequences[0], plan.chunks[0].position)
            return
        states = self._head.model_states(plan.n_tokens)
        row = 0
        for sequence, chunk in zip(sequences, plan.chunks, strict=True):
            slot = self._slots[sequence.slot]
            n_kept = chunk.position + 1 - slot.position
            if slot.sequence is sequence and 0 <= n_kept <= len(slot.states):
                del slot.states[n_kept:]  # those of a rejected draft
            else:
                self._restart(slot, sequence, chunk.position, np.zeros_like(states[0]))
            slot.states.extend(states[row : row + len(chunk.tokens)].copy())
            row += chunk.width
        if any(len(slot.states) > _MAX_BACKLOG for slot in self._slots):
            self._catch_up()

    def clear(self) -> None:
        self._draft_states = {}
        for id in range(len(self._slots)):
            self._head.cache.clear(id)
            self._slots[id] = _HeadSlot(id)

    def _restart(self, slot: _HeadSlot, sequence: Sequence, position: int, blank: States) -> None:
        """Follow a sequence from `position`, keeping what it shares with the slot's last one."""
        last = slot.sequence
        n_shared = 0
        if last and last.key == sequence.key:
            n_shared = common_prefix(last.tokens.tobytes(), sequence.tokens[:position].tobytes())
        n_dropped = max(slot.position - n_shared, 0)
        slot.n_cells = max(slot.n_cells - n_dropped, 0)
        slot.sequence = sequence
        slot.position = position
        slot.states = [blank]

    def _skip_span(self, sequence: Sequence, position: int) -> None:
        """Decode the text before a media span. Its last state has no token, and is dropped."""
        slot = self._slots[sequence.slot]
        if slot.sequence is sequence:
            del slot.states[position - slot.position :]
            self._catch_up()

    def _catch_up(self) -> None:
        while backlog := self._select_backlog(self._slots, n_ahead=0):
            self._launch_backlog(backlog, n_outputs=0)

    def _run_first_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """Decode each stream's backlog and its last token in one batch."""
        by_slot = {}
        for run in runs:
            sequence = run.stream.sequence
            slot = self._slots[sequence.slot]
            if slot.sequence is sequence and sequence.n_pending == 1:
                by_slot[slot] = run
        if sum(len(slot.states) for slot in by_slot) > self._capabilities.n_ubatch:
            self._catch_up()
        backlog = {
            slot: tokens
            for slot, tokens in self._select_backlog(list(by_slot), n_ahead=1).items()
            if slot.position + len(tokens) == len(by_slot[slot].stream.sequence.tokens)
        }
        if not self._launch_backlog(backlog, n_outputs=1):
            return []
        return self._collect({by_slot[slot]: len(tokens) for slot, tokens in backlog.items()})

    def _run_later_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        chunks = []
        for run in runs:
            slot = self._slots[run.stream.sequence.slot]
            tokens = run.draft.tokens
            chunks.append(Chunk(slot.id, slot.n_cells + len(tokens) - 1, tokens[-1:], 1))
        if not self._launch(chunks, [self._draft_states[run] for run in runs]):
            return []
        return self._collect(dict.fromkeys(runs, 1))

    def _select_backlog(self, slots: list[_HeadSlot], n_ahead: int) -> dict[_HeadSlot, list[int]]:
        """Return one batch of tokens that have states, up to `n_ahead` past the model's cache."""
        backlog = {}
        budget = self._capabilities.n_ubatch
        for slot in slots:
            if sequence := slot.sequence:
                end = slot.position + min(len(slot.states), budget)
                end = min(end, sequence.n_computed + n_ahead)
                if tokens := sequence.tokens[slot.position : end].tolist():
                    backlog[slot] = tokens
                    budget -= len(tokens)
        return backlog

    def _launch_backlog(self, backlog: dict[_HeadSlot, list[int]], n_outputs: int) -> bool:
        """Launch the tokens in place of each slot's last draft. Return whether a pass runs."""
        chunks, states = [], []
        for slot, tokens in backlog.items():
            if not (slot.n_cells and self._head.cache.truncate(slot.id, slot.n_cells)):
                self._head.cache.clear(slot.id)
                slot.n_cells = 0
            chunks.append(Chunk(slot.id, slot.n_cells, tokens, n_outputs))
            states += slot.states[: len(tokens)]
            del slot.states[: len(tokens)]
            slot.position += len(tokens)
            slot.n_cells += len(tokens)
        return bool(chunks) and self._launch(chunks, states)

    def _launch(self, chunks: list[Chunk], states: list[States]) -> bool:
        """Launch a pass, or empty the cache and return False if it is full."""
        # This cache shares no prefix, so it may fill before the model's does.
        n_held = sum(self._head.cache.length(slot.id) for slot in self._slots)
        if n_held + len(states) > self._capabilities.n_cells:
            self.clear()
            return False
        self._head.set_states(states)
        self._head.launch(Plan(chunks, ()))
        return True

    def _collect(self, widths: dict[DraftRun, int]) -> list[tuple[DraftRun, Logits]]:
        """Wait for the pass. Return the logits of each chunk's last token, and keep its state."""
        outputs = self._head.collect()
        ends = np.cumsum(list(widths.values()))
        last_states = self._head.head_states(ends[-1])[ends - 1]
        self._draft_states = dict(zip(widths, last_states, strict=True))
        return [(run, outputs.row(row)) for row, run in enumerate(widths)]
