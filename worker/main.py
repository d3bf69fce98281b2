"""The entry point of a worker or tokenizer process: read the spec, load, and run the loop."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Protocol

from protocol.codec import encode
from protocol.launch.engine import EngineError
from protocol.launch.model import Numa
from protocol.launch.spec import WorkerSpec
from protocol.messages import TOKENIZER, Feature, Heartbeat, Hello, State
from worker.engine import devices, native
from worker.engine.engine import Engine
from worker.engine.projector import Projector
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights
from worker.kv.encodings import RecentEncodings
from worker.kv.manager import KvManager
from worker.link import GatewayLink, Refused
from worker.models.digests import digests_of
from worker.models.errors import ModelError
from worker.models.held import check_unchanged, fingerprint_of
from worker.models.overwriting import FileWatch
from worker.parent import HURRY, LEAVE, Parent, Signal
from worker.slots.assembly import add_model_hashes, build_slot_loop
from worker.slots.embedding import EmbeddingLoop
from worker.slots.loop import SlotLoop
from worker.slots.media import MediaEncoder
from worker.tokenizer.loop import TokenizerLoop

log = logging.getLogger(__name__)

_NICENESS = {-1: 5, 1: -5, 2: -10, 3: -20}  # for --prio, as in llama-server
# An encoder attends over its whole batch, so on a CPU each token of a large one costs more.
_CPU_BATCH_TOKENS = 256
_SWITCH_SECONDS = 0.0005  # how long another thread may hold the GIL while the loop waits for it


class Loop(Protocol):
    """A process's main loop, of which `step` is one iteration."""

    def step(self) -> None: ...


class _Loaded(NamedTuple):
    loop: Loop
    hello: Hello
    kv: KvManager | None = None
    projector: Projector | None = None


def _load(spec: WorkerSpec, link: GatewayLink, mapped_files: FileWatch) -> _Loaded:
    """Load the model, and build the loop of a tokenizer, an encoder or a generating worker."""
    status = replace(spec.status, state=State.READY, pid=os.getpid())
    check_unchanged(spec)
    fingerprint = fingerprint_of(spec, spec.path)
    if status.worker == TOKENIZER:
        weights = _load_tokenizer_weights(spec)
        projector = _load_projector(spec, weights, encodes=False)
        tokenizer = TokenizerLoop(link, Vocabulary(weights), projector)
        return _Loaded(tokenizer, Hello(status, fingerprint, None))

    with ThreadPoolExecutor(1) as thread:
        hashing = thread.submit(digests_of, spec)
        engine = Engine(spec, spec.path)
    digests = hashing.result()  # before anything is timed
    mapped_files.digest = digests.weights
    engine.warm_up()
    projector = _load_projector(spec, engine.weights, encodes=True)
    info = add_model_hashes(engine.info(fingerprint), spec, digests)
    info = replace(info, projector=projector.info if projector else None)
    if not spec.settings.generates:
        n_tokens = engine.n_ubatch
        if not (spec.placement.devices or spec.settings.n_ubatch):
            n_tokens = min(n_tokens, _CPU_BATCH_TOKENS)
        timeout = spec.settings.worker_timeout
        media = MediaEncoder(projector, RecentEncodings(), timeout) if projector else None
        encoder = EmbeddingLoop(link, engine, info, n_tokens, media)
        return _Loaded(encoder, Hello(status, fingerprint, info), projector=projector)

    costs = spec.costs or engine.calibrate()
    log.debug("measured %s", costs)
    loop, kv = build_slot_loop(
        link, engine, info, spec, costs, digests, mapped_files.check, projector
    )
    return _Loaded(loop, Hello(status, fingerprint, info, tuple(Feature), costs), kv, projector)


def _load_tokenizer_weights(spec: WorkerSpec) -> Weights:
    """Load the vocabulary, and for a projector the model's sizes too, but never the tensors."""
    source = spec.path, spec.parts(spec.path), spec.settings.metadata_overrides
    if not spec.projector_path:
        return Weights(*source)
    settings = replace(spec.settings, tensor_overrides=())  # it sees none of their devices
    return Weights(*source, replace(spec, settings=settings), no_alloc=True)


def _load_projector(spec: WorkerSpec, weights: Weights, *, encodes: bool) -> Projector | None:
    if not spec.projector_path:
        return None
    return Projector(spec, weights, fingerprint_of(spec, spec.projector_path), encodes=encodes)


def _set_cpu_policy(spec: WorkerSpec) -> None:
    """Set affinity, NUMA and priority. Threads inherit them, so do this before any computes."""
    settings = spec.settings
    if spec.placement.cores:
        os.sched_setaffinity(0, spec.placement.cores)
    if settings.numa is not Numa.DISABLED:
        native.use_numa(settings.numa)
    try:
        if settings.priority:
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS[settings.priority])
    except PermissionError:
        log.warning("--prio %d has no effect: it needs CAP_SYS_NICE", settings.priority)


def _heartbeat_source(
    gpus: tuple[str, ...], kv: KvManager | None, projector: Projector | None
) -> Callable[[], Heartbeat]:
    """Return a maker of heartbeats. A thread asks the GPU's driver, which can take milliseconds."""
    memory = 0, 0

    def poll_memory() -> None:
        nonlocal memory
        while True:
            memory = devices.free_and_total_bytes(gpus)
            time.sleep(1)

    def make_heartbeat() -> Heartbeat:
        encoded = projector.take_stats() if projector else (0, 0.0)
        return Heartbeat(*memory, kv.use() if kv else (), *encoded)

    if gpus:
        threading.Thread(target=poll_memory, daemon=True).start()
    return make_heartbeat


def main() -> None:
    parent = Parent()
    spec = parent.read(WorkerSpec)
    if "spare" in sys.argv:  # started ahead of its model, so without the descriptors of its files
        spec = spec.with_descriptors(parent.reopen)
    if spec.verbose:
        logging.getLogger().setLevel(logging.DEBUG)
    leaving = False

    def leave(*_: object) -> None:
        nonlocal leaving
        leaving = True

    try:
        is_tokenizer = spec.status.worker == TOKENIZER
        if not is_tokenizer:
            _set_cpu_policy(spec)
        all_files = FileWatch(spec.held)
        mapped_files = FileWatch([] if is_tokenizer else spec.mapped_files)
        link = GatewayLink(spec.route, parent.report_alive, mapped_files.check)
        with parent.reporting_alive():
            loop, hello, kv, projector = _load(spec, link, mapped_files)
            all_files.check()
            signal.signal(HURRY, lambda *_: kv.hurry() if kv else None)
            signal.signal(LEAVE, leave)
            gc.freeze()
            parent.wait_for_start(encode(hello.costs).hex() if hello.costs else "")
        sys.setswitchinterval(_SWITCH_SECONDS)
        link.introduce(hello, _heartbeat_source(spec.placement.devices, kv, projector))
        while not leaving:
            loop.step()
        if isinstance(loop, SlotLoop):
            loop.hand_over(parent.report_alive)
        os._exit(0)  # threads may be in the middle of a long grammar
    except (EngineError, ModelError, Refused, MemoryError) as error:
        parent.send_line(Signal.FAILED, str(error) or "out of memory")
        sys.exit(1)


if __name__ == "__main__":
    main()
