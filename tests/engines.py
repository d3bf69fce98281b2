"""Engines and slot loops in the test's own process, on the CPU or on a simulated GPU."""

import os
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from protocol.costs import Costs
from protocol.launch.facts import ModelFiles
from protocol.launch.model import CacheType, ModelSettings, Switch
from protocol.launch.spec import GatewayAddress, Placement, Sizes, WorkerSpec
from protocol.messages import Status
from tests.simgpu.cards import FREE_CARD
from tests.simgpu.device import SimulatedGpus
from worker.engine import engine as engine_module
from worker.engine import native
from worker.engine.capabilities import capabilities_of
from worker.engine.engine import Engine
from worker.kv.host import host_tier
from worker.models.digests import digests_of
from worker.models.header import read_header
from worker.models.held import fingerprint_of
from worker.slots.assembly import add_model_hashes, build_slot_loop

EXACT = {
    "cache_type_k": CacheType.F32,
    "cache_type_v": CacheType.F32,
    "flash_attention": Switch.OFF,
}
# The shapes of a GPU's costs and of a CPU's. On both, copying is cheap.
GPU_COSTS = Costs(((1, 4.6e-3), (512, 48e-3)), cell=3e-9, reshape=1e-3, copy=1e-5, copy_byte=4e-11)
CPU_COSTS = Costs(((1, 0.012), (4, 0.03), (16, 0.07), (64, 0.2)), cell=1e-6, copy_byte=1e-9)


@cache
def _plug_in_a_gpu():
    native.start()
    variables = SimulatedGpus(card=FREE_CARD).environment
    with patch.dict(os.environ, variables | {"CUDA_VISIBLE_DEVICES": "0"}):
        assert native.load_backend(variables["GGML_BACKEND_PATH"].encode())


def spec_of(
    path, n_slots, n_ctx, n_cells=None, *, unified=True, gpu=False, n_ubatch=64, **settings
):
    if gpu:
        _plug_in_a_gpu()
    sizes = Sizes(n_slots, n_ctx, n_cells or n_slots * n_ctx, unified, 512, n_ubatch)
    placement = Placement("CUDA0", ("CUDA0",), ("CUDA0",)) if gpu else Placement()
    settings = ModelSettings(**EXACT | settings)
    draft, header = settings.draft_model, read_header(Path(path))
    files = ModelFiles(str(path), header, draft, read_header(Path(draft)) if draft else None)
    return WorkerSpec(
        *(Status("", 0, "", ""), GatewayAddress(""), str(path), settings, sizes, placement),
        *(draft, 2**24),
        draft_files=files.for_drafts,
    )


def engine_of(spec, **capabilities):
    """Exact attention gets no spare sequences, unless they are asked for here."""

    def changed(*arguments, **options):
        return replace(capabilities_of(*arguments, **options), **capabilities)

    with patch.object(engine_module, "capabilities_of", changed):
        return Engine(spec, spec.path)


class Bench:
    """A slot loop on an emptied engine, with the test in the gateway's place.

    It has a host tier of its own, unless the spec names one.
    """

    gather_seconds = 0.0

    def __init__(self, engine, spec, costs, projector=None):
        for id in range(engine.capabilities.n_sequences):
            engine.cache.clear(id)
        self.orders, self.frames = [], []
        if not spec.host_tier:
            weakref.finalize(self, (opened := ExitStack()).close)
            spec = replace(spec, host_tier=opened.enter_context(host_tier(spec.host_bytes)))
        digests = digests_of(spec)
        info = add_model_hashes(engine.info(fingerprint_of(spec, spec.path)), spec, digests)
        info = replace(info, projector=projector and projector.info)
        self.loop, self.kv = build_slot_loop(
            self, engine, info, spec, costs, digests, lambda: None, projector
        )

    def send(self, frame):
        self.frames.append(frame)

    def receive(self, seconds, _bell):
        time.sleep(min(seconds, 0.001))  # for the threads beside the loop
        tasks, self.orders = self.orders, []
        return tasks

    def step(self):
        """Returns the results that have come."""
        n = len(self.frames)
        self.loop.step()
        self.kv.check_integrity()
        return [result for frame in self.frames[n:] for result in frame.results]

    def rest(self):
        """Step until the shared tiers have all that has ended."""
        while self.kv.is_busy:
            self.step()
        self.kv.flush(lambda: None)
        self.step()

    def run(self, *tasks, until):
        """Step until a result is of this kind for each task. Returns all results."""
        self.orders += tasks
        results = []
        while {task.id for task in tasks} - {r.id for r in results if isinstance(r, until)}:
            results += self.step()
        return results
