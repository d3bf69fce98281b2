"""Chooses the draft sources that a worker runs, from --spec-type and the model's files."""

from dataclasses import dataclass
from typing import NamedTuple

from protocol.drafts import DraftSource
from protocol.launch.model import ModelSettings
from protocol.launch.values import SpecType

_LOOKUPS = {DraftSource.CONTEXT, DraftSource.REPLIES}
_SOURCES = {
    SpecType.NGRAM: _LOOKUPS,
    SpecType.NGRAM_SIMPLE: {DraftSource.CONTEXT},
    SpecType.DRAFT_SIMPLE: {DraftSource.MODEL},
    SpecType.DRAFT_MTP: {DraftSource.MTP},
}


@dataclass(frozen=True, slots=True)
class DraftFiles:
    """What the GGUF headers say about the files that could draft."""

    has_head: bool = False  # whether the model has an MTP head
    draft_has_head: bool = False  # whether the file of -md has one
    draft_is_model: bool = False  # whether that file can run alone
    draft_is_recurrent: bool = False  # if so, it cannot take rejected tokens back


class SourceChoice(NamedTuple):
    """The draft sources that will run, and warnings about those that cannot."""

    sources: frozenset[DraftSource]
    warnings: list[str]


def named_sources(settings: ModelSettings) -> set[DraftSource]:
    """Return the sources that the flags ask for. Types add up, and `none` cancels earlier ones."""
    sources: set[DraftSource] = set()
    if settings.keeps_lookups or not settings.speculation:
        sources |= _LOOKUPS
    for kind in settings.speculation:
        if kind is SpecType.NONE:
            sources.clear()
        else:
            sources |= _SOURCES[kind]
    return sources


def choose_sources(settings: ModelSettings, files: DraftFiles) -> SourceChoice:
    """Choose the sources that the files can serve. If there is none, the n-gram lookups run."""
    named = named_sources(settings)
    draft = settings.draft_model or settings.draft_hf_repo
    if not (named and settings.generates):
        cause = "--spec-type is none" if settings.generates else "this model generates no text"
        return SourceChoice(frozenset(), [f"{draft} drafts nothing: {cause}"] if draft else [])
    sources = named - {DraftSource.MODEL, DraftSource.MTP}
    fault = None
    if files.draft_has_head and (DraftSource.MTP in named or not files.draft_is_model):
        sources.add(DraftSource.MTP)
    elif draft and not files.draft_is_model:
        fault = f"{draft} drafts nothing: it is neither a whole model nor an MTP head that we run"
    elif draft and files.draft_is_recurrent:
        fault = f"{draft} drafts nothing: a draft model must take tokens back, and it is recurrent"
    elif draft:
        sources.add(DraftSource.MODEL)
    elif DraftSource.MODEL in named:
        fault = "--spec-type draft-simple has no draft model: give one with -md"
    warnings = [fault] if fault else []
    if DraftSource.MTP in named and files.has_head:
        sources.add(DraftSource.MTP)
    elif DraftSource.MTP in named - sources:
        warnings.append(
            "--spec-type draft-mtp has no head: the model's file has no nextn tensors;"
            " if the head is in a file of its own, give that with -md"
        )
    return SourceChoice(frozenset({DraftSource.PREDICTION, *(sources or _LOOKUPS)}), warnings)
