"""One token for each of several rows, with all that needs no logits done beforehand."""

import numpy as np

from worker.engine.interface import N_CANDIDATES, Ids, Logits, Outputs
from worker.sampling.adjustments import BatchAdjustments
from worker.sampling.batched import BANNED, Rules, draw_alone, ranked
from worker.sampling.sampler import Sampler, Scorer

_NO_ROW = np.empty(0, np.float32)


class Picker:
    """A row comes whole from a device only to be scored, or if its candidates fall short."""

    def __init__(self, samplers: list[Sampler], rows: list[int]) -> None:
        self._samplers, self._rows = samplers, rows
        self._rules = [sampler.rule for sampler in samplers if sampler.rule]
        self._numbers = [sampler.roll().draw for sampler in samplers]
        self._batch = Rules(self._rules, self._numbers) if len(samplers) > 1 else None
        self._adjustments = BatchAdjustments([sampler.adjustments for sampler in samplers])
        self._masks = [(n, s.guide.allowed()) for n, s in enumerate(samplers) if s.guide]
        self._raised = [n for n, s in enumerate(samplers) if not s.adjustments.only_lowers]
        self._scored = {n: _NO_ROW for n, s in enumerate(samplers) if s.task.score_output}

    def pick(self, outputs: Outputs) -> list[int]:
        for place in self._scored:
            self._scored[place] = outputs.row(self._rows[place]).copy()
        return self._pick_all(self._batch, outputs) if self._batch else [self._pick_one(outputs)]

    def scorer(self, place: int, token: int) -> Scorer | None:
        if place not in self._scored:
            return None
        return self._samplers[place].scorer(token, self._scored[place])

    def _pick_all(self, batch: Rules, outputs: Outputs) -> list[int]:
        if outputs.best:
            ids, raw = outputs.best
            if len(ids) > len(self._rows):
                ids, raw = ids.take(self._rows, axis=0), raw.take(self._rows, axis=0)
            ranking = ranked(self._constrained(raw, ids), ids)
            # A token outside the candidates is no better than the worst of them was.
            short = {*batch.reaching(ranking, raw.min(1)), *self._raised}
        else:
            ranking, short = np.empty((len(self._rows), N_CANDIDATES)), {*range(len(self._rows))}
        for place in short:
            own = ranked(*self._from_row(place, outputs))[: ranking.shape[1]]
            ranking[place, : len(own)], ranking[place, len(own) :] = own, BANNED
        return batch.draw(ranking)

    def _pick_one(self, outputs: Outputs) -> int:
        [row], [rule], [number] = self._rows, self._rules, self._numbers
        if outputs.best and not self._raised:
            ids, raw = outputs.best
            own_ids, logits = ids[row].tolist(), raw[row].tolist()
            if not (self._masks or self._samplers[0].adjustments.may_change(own_ids)):
                return draw_alone(logits, own_ids, rule, number)
            changed = self._constrained(raw[row : row + 1], ids[row : row + 1])[0]
            if np.count_nonzero(changed > min(logits)) >= rule.top_k:
                return draw_alone(changed.tolist(), own_ids, rule, number)
        changed, ids = self._from_row(0, outputs)
        return draw_alone(changed.tolist(), ids.tolist(), rule, number)

    def _constrained(self, raw: Logits, ids: Ids) -> Logits:
        logits = self._adjustments.applied(raw, ids)
        logits = logits.copy() if self._masks and logits is raw else logits
        for place, allowed in self._masks:
            logits[place][~allowed.take(ids[place])] = -np.inf
        return logits

    def _from_row(self, place: int, outputs: Outputs) -> tuple[Logits, Ids]:
        scored = place in self._scored
        row = self._scored[place].copy() if scored else outputs.row(self._rows[place])
        return self._samplers[place].candidates(row)
