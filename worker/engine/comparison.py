"""Compare a GPU's two fast paths with plain decoding: top-k on the device, and the launch ahead.

Both depend on how llama.cpp builds and runs its graph, which no interface promises. So a worker
decodes two steps in each way as it loads, and uses only the ways that give the same logits.
"""

from typing import NamedTuple

import numpy as np

from protocol.launch.engine import EngineError
from worker.engine.interface import Decoder, Ids, Logits, Outputs
from worker.engine.plan import Chunk, Plan

_TOLERANCE = 0.02  # of the logits' standard deviation
_NOISE_MARGIN = 4  # times the difference between two plain runs


class _FastOutput(NamedTuple):
    ids: Ids
    values: Logits
    row: Logits


class Comparison:
    """The plain logits of two steps. Create it before the engine's fast paths are turned on."""

    def __init__(self, engine: Decoder, n_vocab: int) -> None:
        self._engine = engine
        self._tokens = [n_vocab // 3, n_vocab // 2]
        self._plain = self._decode_plainly()
        finite = np.isfinite(self._plain)  # some models ban tokens in their graph
        noise = np.abs(self._plain[finite] - self._decode_plainly()[finite]).max(initial=0)
        self._tolerance = max(_TOLERANCE * self._plain[finite].std(), _NOISE_MARGIN * noise)

    def top_k_agrees(self) -> bool:
        return self._agrees(ahead=False)

    def launch_ahead_agrees(self) -> bool:
        return self._agrees(ahead=True)

    def _decode_plainly(self) -> Logits:
        rows = []
        for position, token in enumerate(self._tokens):
            self._engine.launch(_one_token_plan(position, token))
            rows.append(self._engine.collect().row(0).copy())
        self._engine.cache.clear(0)
        return np.array(rows)

    def _agrees(self, *, ahead: bool) -> bool:
        engine = self._engine
        found: list[_FastOutput] = []
        first, second = self._tokens

        def record(outputs: Outputs) -> list[int]:
            assert outputs.best
            ids, values = outputs.best
            found.append(_FastOutput(ids[0].copy(), values[0].copy(), outputs.row(0)))
            return [second]

        try:
            engine.launch(_one_token_plan(0, first))
            if ahead:
                engine.launch_ahead(_one_token_plan(1, 0), record)
            else:
                record(engine.collect())
                engine.launch(_one_token_plan(1, second))
            record(engine.collect())
        except EngineError:
            return False
        finally:
            engine.cache.wait()
            engine.cache.clear(0)
        return all(map(self._matches, found, self._plain))

    def _matches(self, fast: _FastOutput, plain: Logits) -> bool:
        if fast.ids.min() < 0 or fast.ids.max() >= len(plain):
            return False
        pairs = (
            (fast.row, plain),
            (fast.values, plain[fast.ids]),
            (np.sort(fast.values), np.sort(plain)[-len(fast.values) :]),
        )
        return all(np.allclose(got, wanted, rtol=0, atol=self._tolerance) for got, wanted in pairs)


def _one_token_plan(position: int, token: int) -> Plan:
    return Plan([Chunk(0, position, [token], 1)], ())
