"""The table of draft sources, and how a worker sets each up."""

import logging
from collections.abc import Callable

from protocol.drafts import DraftSource
from protocol.launch.engine import EngineError
from protocol.launch.spec import WorkerSpec
from protocol.launch.speculation import choose_sources
from worker.drafting.draft_model import DraftModel
from worker.drafting.drafter import Drafter
from worker.drafting.lookups import ContextLookup, PredictionLookup, ReplyLookup
from worker.drafting.mtp import MtpHead
from worker.drafting.proposer import Proposer
from worker.engine.calibration import calibrate
from worker.engine.engine import Engine
from worker.engine.mtp_head import HeadEngine
from worker.engine.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def _load_draft_model(spec: WorkerSpec, target: Engine) -> Proposer:
    engine = Engine(spec.draft_spec(), spec.draft_path, drafts=True)
    _check_vocabulary(spec, target.vocabulary, engine.vocabulary)
    return DraftModel(engine, engine.calibrate(), engine.vocabulary.size)


def _load_mtp_head(spec: WorkerSpec, target: Engine) -> Proposer:
    head = HeadEngine(spec, target)
    _check_vocabulary(spec, target.vocabulary, head.vocabulary)
    return MtpHead(head, calibrate(head, head.vocabulary.size, 0.0))


SOURCES: dict[DraftSource, Callable[[WorkerSpec, Engine], Proposer]] = {  # in order of preference
    DraftSource.PREDICTION: lambda *_: PredictionLookup(),
    DraftSource.CONTEXT: lambda *_: ContextLookup(),
    DraftSource.REPLIES: lambda _, target: ReplyLookup(target.vocabulary.size),
    DraftSource.MODEL: _load_draft_model,
    DraftSource.MTP: _load_mtp_head,
}


def load_drafter(spec: WorkerSpec, target: Engine) -> Drafter:
    """Load the sources that the spec names, or log why the model cannot verify drafts."""
    for warning in choose_sources(spec.settings, spec.draft_files).warnings:
        log.warning("%s", warning)
    if spec.draft_sources and not target.capabilities.speculates:
        level = logging.WARNING if spec.drafts_with_model else logging.INFO
        log.log(level, "nothing is drafted for %s: %s", spec.path, _why_no_drafts(spec, target))
        return Drafter([])
    return Drafter([load(spec, target) for s, load in SOURCES.items() if s in spec.draft_sources])


def _why_no_drafts(spec: WorkerSpec, target: Engine) -> str:
    if spec.settings.n_rollback == 0:
        return "--spec-rollback 0 leaves its recurrent state no way back"
    if target.wanted_rollback:
        return "llama.cpp cannot take tokens back from its kind of recurrent state"
    return (
        f"copies of the recurrent state for {spec.sizes.n_slots} slots would take too much memory;"
        " lower -np, or set --spec-rollback"
    )


def _check_vocabulary(spec: WorkerSpec, target: Vocabulary, draft: Vocabulary) -> None:
    """Raise EngineError if the draft's vocabulary is larger, or a sample of its tokens differs."""
    sample = range(0, min(target.size, draft.size), 97)
    if draft.size > target.size or any(target.piece(t) != draft.piece(t) for t in sample):
        raise EngineError(f"the draft model {spec.draft_path} has another vocabulary")
