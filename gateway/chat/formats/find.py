"""Choose a template's format: one from the table, one derived from it, or the generic one."""

import json
from dataclasses import replace

from gateway.chat.conversation import Tool
from gateway.chat.events import CallArguments
from gateway.chat.formats import derive, table
from gateway.chat.formats.format import Format, Sections
from gateway.chat.parameters import Parameters
from gateway.chat.parser import FormatParser
from gateway.chat.reasoning import ReasoningTags, ThoughtState
from gateway.chat.reply import ReplySpec
from gateway.chat.samples import CALL, FUNCTION, KEY, NAME, OTHER_KEY, SampleRenderer
from protocol.model import VocabularyInfo

_TOOLS = {NAME: Parameters(Tool(**FUNCTION))}


def find_format(samples: SampleRenderer, source: str, vocabulary: VocabularyInfo) -> Format:
    """Return the format of the template that has this `source` and renders these `samples`."""
    format = table.known_format(source)
    if format and format.sections:  # such an entry has its reasoning tags too
        return format
    token_texts = {token.text for token in vocabulary.special}
    tags = table.unusual_tags(source) or derive.derive_tags(samples)
    tags = tags or table.usual_tags(source, token_texts)
    sections = table.unusual_sections(source) or derive.derive_sections(samples, tags)
    format = format or _derive_format(samples, tags, sections) or table.fallback_format(source)
    return replace(format or table.GENERIC, tags=tags, sections=sections)


def find_stops(
    samples: SampleRenderer, format: Format, vocabulary: VocabularyInfo
) -> tuple[str, ...]:
    """Return the template's end of turn as a stop string, if the model writes it as text."""
    ending = derive.derive_ending(samples, format.sections)
    has_token = any(token.text == ending and token.ends_generation for token in vocabulary.special)
    if ending in format.markers_in(ReplySpec(ThoughtState.START, _TOOLS)):
        return ()
    return (ending,) if ending in table.TEXT_ENDINGS or not has_token else ()


def _derive_format(
    samples: SampleRenderer, tags: ReasoningTags | None, sections: Sections | None
) -> Format | None:
    ending = derive.derive_ending(samples, sections)
    calls = derive.derive_calls(samples, tags, ending)
    if calls is None:
        return None
    trailer = ending if ending in calls.opener else ""
    format = Format("derived", calls, tags, sections, trailer)
    return format if _reads_back(samples, format) else None


def _reads_back(samples: SampleRenderer, format: Format) -> bool:
    """Return whether `format` parses a sample call as the template writes it."""
    call = CALL._replace(arguments={KEY: "two words", OTHER_KEY: "more"})
    turn = samples.turn(samples.calling(call))
    start = turn.find(format.calls.opener or "{")
    reply = ReplySpec(ThoughtState.CLOSED, _TOOLS)
    parser = FormatParser(replace(format, sections=None), reply, "auto")
    events = parser.feed(turn[start:]) + parser.finish()
    try:
        found = json.loads("".join(e.text for e in events if isinstance(e, CallArguments)))
    except ValueError:
        return False
    return bool(found == call.arguments)
