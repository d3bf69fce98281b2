"""A small model follows each stream in a cache of its own."""

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.tokens import common_prefix
from worker.drafting.ahead import DraftRun, RunAhead
from worker.drafting.proposer import DraftedStream
from worker.engine.interface import Decoder, Logits
from worker.engine.plan import Chunk, Plan
from worker.scheduling.sequence import token_array, without_spans


class DraftModel(RunAhead):
    name = DraftSource.MODEL

    def __init__(self, engine: Decoder, costs: Costs, n_vocab: int) -> None:
        super().__init__(costs)
        self._engine, self._n_vocab = engine, n_vocab
        self._cached = [token_array() for _ in range(engine.capabilities.n_slots)]
        self._salts = [""] * len(self._cached)

    def forget(self) -> None:
        for slot in range(len(self._cached)):
            self._keep(slot, 0)

    def _least_confidence(self, stream: DraftedStream) -> float:
        return stream.task.params.speculative_p_min

    def _first_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """One batch a step towards each stream's context, of which it reads only the text."""
        chunks, room = {}, self._engine.capabilities.n_ubatch
        for run in runs:
            sequence = run.stream.sequence
            slot, context = sequence.slot, sequence.tokens
            context = without_spans(context) if run.stream.task.media else context
            n = common_prefix(self._cached[slot].tobytes(), context[:-1].tobytes())
            n = self._keep(slot, n if self._salts[slot] == sequence.key.salt else 0)
            self._salts[slot], tokens = sequence.key.salt, context[n : n + room].tolist()
            if tokens and max(tokens) < self._n_vocab:
                chunks[run] = Chunk(slot, n, tokens, int(n + len(tokens) == len(context)))
                room -= len(tokens)
        return self._decode(chunks)

    def _later_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        slots = {run: run.stream.sequence.slot for run in runs}
        return self._decode(
            {r: Chunk(s, len(self._cached[s]), r.draft.tokens[-1:], 1) for r, s in slots.items()}
        )

    def _decode(self, chunks: dict[DraftRun, Chunk]) -> list[tuple[DraftRun, Logits]]:
        """This cache shares no prefix, so it may fill before the model's does."""
        plan = Plan([*chunks.values()], ())
        if sum(map(len, self._cached)) + plan.n_tokens > self._engine.capabilities.n_cells:
            self.forget()
            return []
        if not chunks:
            return []
        self._engine.launch(plan)
        outputs = self._engine.collect()
        for chunk in plan.chunks:
            self._cached[chunk.sequence].extend(chunk.tokens)
        answered = [run for run, chunk in chunks.items() if chunk.n_outputs]
        return [(run, outputs.row(row)) for row, run in enumerate(answered)]

    def _keep(self, slot: int, n: int) -> int:
        """Returns how many tokens are left, which is none if a window has slid past them."""
        if not (n and self._engine.cache.truncate(slot, n)):
            self._engine.cache.clear(slot)
            n = 0
        del self._cached[slot][n:]
        return n
