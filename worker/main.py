"""A worker or tokenizer process, from its spec to its loop."""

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
from typing import Protocol

from protocol.codec import encode
from protocol.launch.model import Numa
from protocol.launch.spec import Spec
from protocol.messages import TOKENIZER, Feature, Heartbeat, Hello, State
from worker.engine import devices, native
from worker.engine.engine import Engine
from worker.engine.native import EngineError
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
from worker.slots.assembly import identified, slot_loop
from worker.slots.encoder import EncoderLoop
from worker.slots.loop import SlotLoop
from worker.slots.media import MediaEncoder
from worker.tokenizer.loop import TokenizerLoop

log = logging.getLogger(__name__)

_NICENESS = {-1: 5, 1: -5, 2: -10, 3: -20}  # for --prio, as in llama-server
# An encoder attends over its whole batch, so on a CPU each token of a large one costs more.
_CPU_BATCH_TOKENS = 256
_SWITCH_SECONDS = 0.0005  # for which a thread beside the loop may keep the interpreter from it


class Loop(Protocol):
    def step(self) -> None: ...


def _load(
    spec: Spec, link: GatewayLink, mapped: FileWatch
) -> tuple[Loop, Hello, KvManager | None, Projector | None]:
    status = replace(spec.status, state=State.READY, pid=os.getpid())
    check_unchanged(spec)
    fingerprint = fingerprint_of(spec, spec.path)
    if status.worker == TOKENIZER:
        weights = _tokenizers_weights(spec)
        projector = _projector(spec, weights, encodes=False)
        tokenizer = TokenizerLoop(link, Vocabulary(weights), projector)
        return tokenizer, Hello(status, fingerprint, None), None, None
    with ThreadPoolExecutor(1) as beside:
        hashing = beside.submit(digests_of, spec)
        engine = Engine(spec, spec.path)
    digests = hashing.result()  # before anything is timed
    mapped.digest = digests.weights
    engine.warm_up()
    projector = _projector(spec, engine.weights, encodes=True)
    info = identified(engine.info(fingerprint), spec, digests)
    info = replace(info, projector=projector.info if projector else None)
    if not spec.settings.generates:
        whole = spec.placement.devices or spec.settings.n_ubatch
        n_tokens = engine.n_ubatch if whole else min(engine.n_ubatch, _CPU_BATCH_TOKENS)
        timeout = spec.settings.worker_timeout
        media = MediaEncoder(projector, RecentEncodings(), timeout) if projector else None
        return (
            EncoderLoop(link, engine, info, n_tokens, media),
            Hello(status, fingerprint, info),
            None,
            projector,
        )
    costs = spec.costs or engine.calibrate()
    log.debug("measured %s", costs)
    loop, kv = slot_loop(link, engine, info, spec, costs, digests, mapped.check, projector)
    return loop, Hello(status, fingerprint, info, tuple(Feature), costs), kv, projector


def _tokenizers_weights(spec: Spec) -> Weights:
    """A projector reads the model's sizes, which a vocabulary alone does not have."""
    source = spec.path, spec.parts(spec.path), spec.settings.metadata_overrides
    if not spec.projector_path:
        return Weights(*source)
    settings = replace(spec.settings, tensor_overrides=())  # it sees none of their devices
    return Weights(*source, replace(spec, settings=settings), hollow=True)


def _projector(spec: Spec, weights: Weights, *, encodes: bool) -> Projector | None:
    if not spec.projector_path:
        return None
    return Projector(spec, weights, fingerprint_of(spec, spec.projector_path), encodes=encodes)


def _take_cores(spec: Spec) -> None:
    """Before any thread that computes is started, as those inherit it."""
    settings = spec.settings
    if spec.placement.cores:
        os.sched_setaffinity(0, spec.placement.cores)
    if settings.numa is not Numa.DISABLED:
        native.use_numa(list(Numa).index(settings.numa))
    try:
        if settings.priority:
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS[settings.priority])
    except PermissionError:
        log.warning("--prio %d has no effect: it needs CAP_SYS_NICE", settings.priority)


def _pulses(
    names: tuple[str, ...], kv: KvManager | None, projector: Projector | None
) -> Callable[[], Heartbeat]:
    """Asking a GPU's driver can take milliseconds, so a thread does it."""
    memory = [(0, 0)]

    def keep_asking() -> None:
        while True:
            memory[0] = devices.memory(names)
            time.sleep(1)

    def pulse() -> Heartbeat:
        encoded = projector.report() if projector else (0, 0.0)
        return Heartbeat(*memory[0], kv.use() if kv else (), *encoded)

    if names:
        threading.Thread(target=keep_asking, daemon=True).start()
    return pulse


def main() -> None:
    parent = Parent()
    spec = parent.read(Spec)
    if "spare" in sys.argv:
        spec = spec.renumbered(parent.borrow)
    if spec.verbose:
        logging.getLogger().setLevel(logging.DEBUG)
    try:
        is_tokenizer = spec.status.worker == TOKENIZER
        if not is_tokenizer:
            _take_cores(spec)
        all_files = FileWatch(spec.held)
        mapped = FileWatch([] if is_tokenizer else spec.mapped_files)
        link = GatewayLink(spec.route, parent.beat, mapped.check)
        with parent.beating():
            loop, hello, kv, projector = _load(spec, link, mapped)
            all_files.check()
            leaving: list[bool] = []
            signal.signal(HURRY, lambda *_: kv.hurry() if kv else None)
            signal.signal(LEAVE, lambda *_: leaving.append(True))
            gc.freeze()
            parent.wait_for_turn(encode(hello.costs).hex() if hello.costs else "")
        sys.setswitchinterval(_SWITCH_SECONDS)
        link.introduce(hello, _pulses(spec.placement.devices, kv, projector))
        while not leaving:
            loop.step()
        if isinstance(loop, SlotLoop):
            loop.hand_over(parent.beat)
        os._exit(0)  # threads may be in the middle of a long grammar
    except (EngineError, ModelError, Refused, MemoryError) as error:
        parent.tell(Signal.FAILED, str(error) or "out of memory")
        sys.exit(1)


if __name__ == "__main__":
    main()
