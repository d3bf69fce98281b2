"""A worker or tokenizer process, from its spec to its loop."""

import gc
import logging
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from protocol.messages import TOKENIZER, Hello, Pulse, State
from protocol.model import ModelInfo
from worker.engine import devices
from worker.engine.engine import Engine
from worker.engine.native import EngineError
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights
from worker.link import Link, Refused
from worker.models.errors import ModelError
from worker.models.header import read_header
from worker.parent import Parent, Signal
from worker.settings.spec import Spec
from worker.slots.drafting import Drafter, LookupDrafter, ModelDrafter
from worker.slots.encoder import EncoderLoop
from worker.slots.loop import SlotLoop
from worker.slots.store import SlotStore
from worker.tokenizer.loop import TokenizerLoop

# An encoder attends over its whole batch, so on a CPU each token of a large one costs more.
_CPU_BATCH_TOKENS = 256


class Loop(Protocol):
    def step(self) -> None: ...


def _load(spec: Spec, fingerprint: str, link: Link) -> tuple[Loop, ModelInfo | None]:
    if spec.status.worker == TOKENIZER:
        return TokenizerLoop(link, Vocabulary(Weights(spec.path, spec, vocabulary_only=True))), None
    engine = Engine(spec, spec.path)
    engine.warm_up()
    info = engine.info(fingerprint)
    if not spec.settings.generates:
        whole = spec.placement.devices or spec.settings.n_ubatch
        n_tokens = engine.n_ubatch if whole else min(engine.n_ubatch, _CPU_BATCH_TOKENS)
        return EncoderLoop(link, engine, info, n_tokens), info
    with suppress(ValueError):  # the first task with a schema will say why
        _ = engine.vocabulary.guidance
    store = SlotStore(engine, info, spec, [_fingerprint(adapter.path) for adapter in info.adapters])
    drafter = _drafter(spec, engine) if info.speculates else None
    return SlotLoop(link, engine, info, spec, store, drafter), info


def _drafter(spec: Spec, target: Engine) -> Drafter:
    if not spec.draft_path:
        return LookupDrafter()
    plain = replace(spec.settings, adapters=(), scaled_adapters=(), metadata_overrides=())
    engine = Engine(replace(spec, settings=plain), spec.draft_path)
    ours, theirs = target.vocabulary, engine.vocabulary
    sample = range(0, min(ours.size, theirs.size), 97)
    if theirs.size > ours.size or any(ours.piece(t) != theirs.piece(t) for t in sample):
        raise EngineError(f"the draft model {spec.draft_path} has another vocabulary")
    if not engine.cache.rewinds:
        raise EngineError(f"the draft model {spec.draft_path} cannot take back tokens")
    return ModelDrafter(engine, spec.sizes.n_slots)


def _fingerprint(path: str) -> str:
    return read_header(Path(path)).fingerprint


def main() -> None:
    parent = Parent()
    spec = parent.read(Spec)
    if spec.verbose:
        logging.getLogger().setLevel(logging.DEBUG)
    if spec.placement.cores:
        os.sched_setaffinity(0, spec.placement.cores)
    try:
        link = Link(spec.route, parent.beat, lambda: Pulse(*devices.memory(spec.placement.devices)))
        with parent.beating():
            fingerprint = _fingerprint(spec.path)
            loop, info = _load(spec, fingerprint, link)
            gc.freeze()
            parent.wait_for_turn()
        status = replace(spec.status, state=State.READY, pid=os.getpid())
        link.introduce(Hello(status, fingerprint, info))
        while True:
            loop.step()
    except (EngineError, ModelError, Refused, MemoryError) as error:
        parent.tell(Signal.FAILED, str(error) or "out of memory")
        sys.exit(1)


if __name__ == "__main__":
    main()
