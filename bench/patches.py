"""Patches that give a worker a GPU's costs, recorded replies, or no file hashing.

A CPU's costs differ from a GPU's, and the simulated GPU generates no real text. A row starts its
server with the variables returned here, and `hooks/sitecustomize.py` patches each worker.
"""

import json
import os
from pathlib import Path
from unittest.mock import patch

from protocol.costs import Costs
from worker.models.digests import Digests
from worker.sampling.draws import SampleBatch, SampleRequest
from worker.sampling.sampler import Scorer

_BATCHES, _REPLIES = "BENCH_BATCHES", "BENCH_REPLIES"
_NO_DIGESTS = "BENCH_NO_DIGESTS"
_HOOKED = {
    "PYTHONPATH": f"{Path(__file__).with_name('hooks')}{os.pathsep}{Path(__file__).parents[1]}"
}
_RESHAPE = 1e-3


def with_costs(batches: list[tuple[int, float]]) -> dict[str, str]:
    """Return the variables that make a CPU worker draft as a GPU with these costs would."""
    return _HOOKED | {_BATCHES: json.dumps(batches)}


def with_replies(replies: list[list[int]], file: Path) -> dict[str, str]:
    """Return the variables that make a worker sample as usual, but answer seed n with reply n."""
    file.write_text(json.dumps(replies))
    return _HOOKED | {_REPLIES: str(file)}


def without_digests() -> dict[str, str]:
    """Return the variables that make a worker neither hash its files nor look up their hashes."""
    return _HOOKED | {_NO_DIGESTS: "1"}


def patch_worker() -> None:
    """Apply the patches that this process's variables ask for."""
    if os.environ.get(_NO_DIGESTS):
        patch("worker.models.digests.digests_of", return_value=Digests("", (), "", 0.0)).start()
    if batches := os.environ.get(_BATCHES):
        costs = Costs(tuple(map(tuple, json.loads(batches))), reshape=_RESHAPE)
        patch("worker.engine.engine.Engine.calibrate", return_value=costs).start()
        patch("worker.engine.capabilities._CPU_ROWS", 1).start()
    if file := os.environ.get(_REPLIES):
        replies = dict(enumerate(json.loads(Path(file).read_text())))
        take = SampleBatch._take

        def replaying(
            draws: SampleBatch, draw: SampleRequest, token: int, scorer: Scorer | None
        ) -> bool:
            reply = replies.get(draw.sampler.task.params.seed)
            position = len(draw.sampler._generated)
            return take(draws, draw, reply[position] if reply else token, scorer)

        patch.object(SampleBatch, "_take", replaying).start()
