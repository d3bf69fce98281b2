"""Run the fast path on a step's outputs: from a GPU's candidates, or else from whole rows."""

import numpy as np

from worker.engine.interface import N_CANDIDATES, Ids, Logits, Outputs
from worker.sampling.batched import BANNED, BatchedStages, draw_one_row, rank_candidates
from worker.sampling.penalties import BatchPenalties
from worker.sampling.sampler import Sampler, Scorer


class BatchSampler:
    """Samples one token for each of several samplers, each from its own row of the outputs.

    All that needs no logits is done as it is made. A whole row is downloaded only to be scored,
    or if a token outside its candidates could win. An `index` is a place in the list of samplers.
    """

    def __init__(self, samplers: list[Sampler], rows: list[int]) -> None:
        self._samplers = samplers
        self._rows = rows
        self._params = [sampler.row_params for sampler in samplers if sampler.row_params]
        self._uniforms = [sampler.random_values().draw for sampler in samplers]
        self._stages = BatchedStages(self._params, self._uniforms) if len(samplers) > 1 else None
        self._penalties = BatchPenalties([sampler.penalties for sampler in samplers])
        self._masks = [(i, s.guide.token_mask()) for i, s in enumerate(samplers) if s.guide]
        self._raising = [i for i, s in enumerate(samplers) if not s.penalties.only_lowers]
        self._scored = [i for i, s in enumerate(samplers) if s.task.score_output]
        self._scored_rows: dict[int, Logits] = {}

    def sample(self, outputs: Outputs) -> list[int]:
        """Return each sampler's token, or NO_TOKEN where all are banned."""
        for index in self._scored:
            self._scored_rows[index] = outputs.row(self._rows[index]).copy()
        if self._stages:
            return self._sample_many(self._stages, outputs)
        return [self._sample_one(outputs)]

    def scorer(self, index: int, token: int) -> Scorer | None:
        if index not in self._scored_rows:
            return None
        return self._samplers[index].scorer(token, self._scored_rows[index])

    def _sample_many(self, stages: BatchedStages, outputs: Outputs) -> list[int]:
        if outputs.best:
            ids, raw = outputs.best
            if len(ids) > len(self._rows):
                ids = ids.take(self._rows, axis=0)
                raw = raw.take(self._rows, axis=0)
            ranking = rank_candidates(self._constrain(raw, ids), ids)
            # A token outside the candidates is no better than the worst of them was.
            need_whole_row = {*stages.find_rows_at_floor(ranking, raw.min(1)), *self._raising}
        else:
            ranking = np.empty((len(self._rows), N_CANDIDATES))
            need_whole_row = set(range(len(self._rows)))
        for index in need_whole_row:
            best = rank_candidates(*self._shortlist_row(index, outputs))[: ranking.shape[1]]
            ranking[index, : len(best)] = best
            ranking[index, len(best) :] = BANNED
        return stages.draw(ranking)

    def _sample_one(self, outputs: Outputs) -> int:
        [row] = self._rows
        [params] = self._params
        [uniform] = self._uniforms
        if outputs.best and not self._raising:
            ids, raw = outputs.best
            id_list = ids[row].tolist()
            raw_list = raw[row].tolist()
            if not (self._masks or self._samplers[0].penalties.may_change(id_list)):
                return draw_one_row(raw_list, id_list, params, uniform)
            logits = self._constrain(raw[row : row + 1], ids[row : row + 1])[0]
            if np.count_nonzero(logits > min(raw_list)) >= params.top_k:
                return draw_one_row(logits.tolist(), id_list, params, uniform)
        logits, ids = self._shortlist_row(0, outputs)
        return draw_one_row(logits.tolist(), ids.tolist(), params, uniform)

    def _constrain(self, raw: Logits, ids: Ids) -> Logits:
        """Return the candidates' logits after penalties and schemas. `raw` is not changed."""
        logits = self._penalties.apply(raw, ids)
        if self._masks and logits is raw:
            logits = logits.copy()
        for index, allowed in self._masks:
            logits[index][~allowed.take(ids[index])] = -np.inf
        return logits

    def _shortlist_row(self, index: int, outputs: Outputs) -> tuple[Logits, Ids]:
        if index in self._scored_rows:
            row = self._scored_rows[index].copy()
        else:
            row = outputs.row(self._rows[index])
        return self._samplers[index].shortlist_row(row)
