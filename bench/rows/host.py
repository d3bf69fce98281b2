"""The time that a worker spends between decodes: the real slot loop, less the engine's part."""

import gc
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from random import Random

import zmq

from bench.prompts import random_words
from bench.random_model import write_random_model
from bench.report import Metric, Target
from bench.rig import Rig, ServerShape, run_as_worker
from bench.row import Contender, Row, Sample
from protocol.codec import decode_to_gateway, encode
from protocol.launch.spec import GatewayAddress, WorkerSpec
from protocol.messages import Hello, Step, TaskList
from protocol.results import Progress
from protocol.tasks import Completion
from protocol.tokens import pack
from worker.engine.engine import Engine
from worker.engine.interface import Outputs
from worker.engine.plan import Plan
from worker.link import GatewayLink
from worker.models.digests import digests_of
from worker.models.header import read_header
from worker.slots.assembly import build_slot_loop

HOST = Metric("µs a slot", lower_is_better=True)
_SHAPE = ServerShape(n_slots=32, n_ctx=8192)
_SMALL, _LARGE = 49_152, 151_936
_LIMIT = 150


class TimedEngine(Engine):
    """An engine that adds up its own time, and counts the chunks that it decodes."""

    seconds = 0.0
    n_chunks = 0

    def launch(self, plan: Plan) -> None:
        started = time.perf_counter()
        super().launch(plan)
        self.n_chunks += len(plan.chunks)
        self.seconds += time.perf_counter() - started

    def collect(self) -> Outputs:
        started = time.perf_counter()
        outputs = super().collect()
        self.seconds += time.perf_counter() - started
        return outputs


def row(rig: Rig) -> Row:
    n_steps = rig.size(20, 3)
    n_vocab = read_header(rig.model).n_vocab

    def measure(model: Path, rng: Random) -> Sample:
        return {HOST: run_as_worker(rig.spec(model, _SHAPE), _host_seconds, rng, n_steps) * 1e6}

    def random_weights(size: int) -> Contender:
        def with_file(rng: Random) -> Sample:
            with tempfile.TemporaryDirectory() as folder:
                return measure(write_random_model(Path(folder) / "random.gguf", size), rng)

        return Contender(f"{size // 1000}k vocabulary, random weights", "", with_file)

    real = Contender(
        f"{n_vocab // 1000}k vocabulary, the model", "", lambda rng: measure(rig.model, rng)
    )
    contenders = [real, random_weights(_SMALL), random_weights(_LARGE)]
    bounds = [_LIMIT if n_vocab <= _SMALL else None, _LIMIT, None]
    targets = [Target(HOST, b, subject=c.family) for c, b in zip(contenders, bounds, strict=True)]
    return Row(f"host time between decodes, {_SHAPE.n_slots} slots", contenders, targets)


def _host_seconds(spec: WorkerSpec, rng: Random, n_steps: int) -> float:
    """Return the host's seconds for one slot in one step, once every prompt is done."""
    engine = TimedEngine(spec, spec.path)
    info = engine.info("")
    with tempfile.TemporaryDirectory() as folder:
        route = GatewayAddress(f"ipc://{folder}/pool")
        gateway: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        gateway.bind(route.endpoint)
        link = GatewayLink(route, lambda: None)
        link.introduce(Hello(spec.status, "", info))
        identity, _ = gateway.recv_multipart()
        costs = engine.calibrate()
        loop, _ = build_slot_loop(link, engine, info, spec, costs, digests_of(spec), lambda: None)
        gc.freeze()
        tasks = tuple(
            Completion(
                id=slot + 1,
                slot=slot,
                tokens=pack(engine.vocabulary.tokenize(random_words(rng, 4), add_special=True)),
                params=replace(info.defaults, seed=rng.getrandbits(31)),
            )
            for slot in range(info.n_slots)
        )
        gateway.send_multipart([identity, encode(TaskList(tasks))])
        prefilling = {task.id for task in tasks}
        while prefilling:
            loop.step()
            prefilling -= _read_prefilled_ids(gateway)
        engine.seconds = 0.0
        engine.n_chunks = 0
        started = time.perf_counter()
        for _ in range(n_steps):
            loop.step()
        return (time.perf_counter() - started - engine.seconds) / engine.n_chunks


def _read_prefilled_ids(gateway: zmq.Socket[bytes]) -> set[int]:
    """Read the waiting frames, and return the ids of the tasks that are past their prompts."""
    frames = []
    while gateway.poll(0):
        frames.append(decode_to_gateway(gateway.recv_multipart()[1]))
    steps = (frame for frame in frames if isinstance(frame, Step))
    return {r.id for step in steps for r in step.results if not isinstance(r, Progress)}
