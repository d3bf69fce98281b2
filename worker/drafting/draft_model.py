"""Drafting with a separate, smaller model."""

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.tokens import common_prefix
from worker.drafting.autoregressive import AutoregressiveProposer, DraftRun
from worker.drafting.proposer import DraftedStream
from worker.engine.interface import Decoder, Logits
from worker.engine.plan import Chunk, Plan
from worker.scheduling.sequence import token_array, without_spans


class DraftModel(AutoregressiveProposer):
    """A small model that follows each stream in a cache of its own, with a sequence a slot."""

    source = DraftSource.MODEL

    def __init__(self, engine: Decoder, costs: Costs, n_vocab: int) -> None:
        super().__init__(costs)
        self._engine = engine
        self._n_vocab = n_vocab
        self._cached = [token_array() for _ in range(engine.capabilities.n_slots)]
        self._salts = [""] * len(self._cached)

    def clear(self) -> None:
        for slot in range(len(self._cached)):
            self._truncate(slot, 0)

    def _min_probability(self, stream: DraftedStream) -> float:
        return stream.task.params.speculative_p_min

    def _run_first_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """Catch up with each stream's text, by at most one pass a step. Media are left out."""
        chunks = {}
        budget = self._engine.capabilities.n_ubatch
        for run in runs:
            sequence = run.stream.sequence
            slot = sequence.slot
            context = without_spans(sequence.tokens) if run.stream.task.media else sequence.tokens
            n_shared = 0
            if self._salts[slot] == sequence.key.salt:
                n_shared = common_prefix(self._cached[slot].tobytes(), context[:-1].tobytes())
            self._salts[slot] = sequence.key.salt
            start = self._truncate(slot, n_shared)
            tokens = context[start : start + budget].tolist()
            if tokens and max(tokens) < self._n_vocab:
                n_outputs = 1 if start + len(tokens) == len(context) else 0
                chunks[run] = Chunk(slot, start, tokens, n_outputs)
                budget -= len(tokens)
        return self._decode(chunks)

    def _run_later_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        chunks = {}
        for run in runs:
            slot = run.stream.sequence.slot
            chunks[run] = Chunk(slot, len(self._cached[slot]), run.draft.tokens[-1:], 1)
        return self._decode(chunks)

    def _decode(self, chunks: dict[DraftRun, Chunk]) -> list[tuple[DraftRun, Logits]]:
        """Decode the chunks, and return the logits of those that have an output."""
        plan = Plan(list(chunks.values()), ())
        # This cache shares no prefix, so it may fill before the model's does.
        if sum(map(len, self._cached)) + plan.n_tokens > self._engine.capabilities.n_cells:
            self.clear()
            return []
        if not chunks:
            return []
        self._engine.launch(plan)
        outputs = self._engine.collect()
        for chunk in plan.chunks:
            self._cached[chunk.sequence].extend(chunk.tokens)
        with_output = [run for run, chunk in chunks.items() if chunk.n_outputs]
        return [(run, outputs.row(row)) for row, run in enumerate(with_output)]

    def _truncate(self, slot: int, n: int) -> int:
        """Keep a slot's first n tokens. Return n, or 0 if a window has slid past them."""
        if not (n and self._engine.cache.truncate(slot, n)):
            self._engine.cache.clear(slot)
            n = 0
        del self._cached[slot][n:]
        return n
