"""Compare a GPU's two fast paths with plain decoding: top-k on the device, and the launch ahead.

Both depend on how llama.cpp builds and runs its graph, which no interface promises. So a worker
decodes two steps in each way as it loads, and uses only the ways that give the same logits.
"""

from typing import NamedTuple

import numpy as np

from worker.engine.interface import Decoder, Ids, Logits, Outputs
from worker.engine.native import EngineError
from worker.engine.plan import Chunk, Plan

_TOLERANCE = 0.02  # of the logits' standard deviation
_NOISE_MARGIN = 4  # times the difference between two plain runs


class _Best(NamedTuple):
    ids: Ids
    values: Logits
    row: Logits


class Comparison:
    """Make one while the engine decodes plainly. Its methods then run the fast paths."""

    def __init__(self, engine: Decoder, n_vocab: int) -> None:
        self._engine = engine
        self._tokens = [n_vocab // 3, n_vocab // 2]
        self._plain = self._plain_rows()
        finite = np.isfinite(self._plain)  # some models ban tokens in their graph
        noise = np.abs(self._plain[finite] - self._plain_rows()[finite]).max(initial=0)
        self._tolerance = max(_TOLERANCE * self._plain[finite].std(), _NOISE_MARGIN * noise)

    def top_k_agrees(self) -> bool:
        return self._agrees(ahead=False)

    def launch_ahead_agrees(self) -> bool:
        return self._agrees(ahead=True)

    def _plain_rows(self) -> Logits:
        rows = []
        for position, token in enumerate(self._tokens):
            self._engine.launch(_plan(position, token))
            rows.append(self._engine.collect().row(0).copy())
        self._engine.cache.clear(0)
        return np.array(rows)

    def _agrees(self, *, ahead: bool) -> bool:
        engine, found = self._engine, list[_Best]()
        first, second = self._tokens

        def keep(outputs: Outputs) -> list[int]:
            assert outputs.best
            ids, values = outputs.best
            found.append(_Best(ids[0].copy(), values[0].copy(), outputs.row(0)))
            return [second]

        try:
            engine.launch(_plan(0, first))
            if ahead:
                engine.launch_behind(_plan(1, 0), keep)
            else:
                keep(engine.collect())
                engine.launch(_plan(1, second))
            keep(engine.collect())
        except EngineError:
            return False
        finally:
            engine.cache.wait()
            engine.cache.clear(0)
        return all(map(self._matches, found, self._plain))

    def _matches(self, best: _Best, plain: Logits) -> bool:
        if best.ids.min() < 0 or best.ids.max() >= len(plain):
            return False
        pairs = (
            (best.row, plain),
            (best.values, plain[best.ids]),
            (np.sort(best.values), np.sort(plain)[-len(best.values) :]),
        )
        return all(np.allclose(got, wanted, rtol=0, atol=self._tolerance) for got, wanted in pairs)


def _plan(position: int, token: int) -> Plan:
    return Plan([Chunk(0, position, [token], 1)], ())
