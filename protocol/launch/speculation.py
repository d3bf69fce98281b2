"""From --spec-type and the files at hand to the draft sources that will run."""

from dataclasses import dataclass
from itertools import takewhile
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
    """What the headers say."""

    has_head: bool = False  # whether the model has an MTP head,
    draft_has_head: bool = False  # or the file of -md has,
    draft_is_model: bool = False  # and whether that can run alone,
    draft_is_recurrent: bool = False  # though not take tokens back


class SourceChoice(NamedTuple):
    sources: frozenset[DraftSource]
    warnings: list[str]


def named_sources(settings: ModelSettings) -> set[DraftSource]:
    """Kinds add up, and `none` takes back those before it."""
    kinds = (SpecType.NGRAM,) * (settings.keeps_lookups or not settings.speculation)
    standing = takewhile(_SOURCES.__contains__, reversed(kinds + settings.speculation))
    return {source for kind in standing for source in _SOURCES[kind]}


def choose_sources(settings: ModelSettings, files: DraftFiles) -> SourceChoice:
    """The lookups stand in for a source that cannot work."""
    named, draft = named_sources(settings), settings.draft_model or settings.draft_hf_repo
    if not (named and settings.generates):
        cause = "--spec-type is none" if settings.generates else "this model generates no text"
        return SourceChoice(frozenset(), [f"{draft} drafts nothing: {cause}"] if draft else [])
    sources, fault = named - {DraftSource.MODEL, DraftSource.MTP}, ""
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
