"""Which format a template has: one from the table, one derived from it, or the generic one."""

import json
from dataclasses import replace

from gateway.chat.conversation import Tool
from gateway.chat.events import CallArguments
from gateway.chat.formats import derive, table
from gateway.chat.formats.format import Format
from gateway.chat.parameters import Parameters
from gateway.chat.parser import FormatParser
from gateway.chat.reasoning import ThoughtState
from gateway.chat.reply import Reply
from gateway.chat.samples import CALL, FUNCTION, KEY, NAME, OTHER_KEY, Samples
from protocol.model import VocabularyInfo

_TOOLS = {NAME: Parameters(Tool(**FUNCTION))}


def find_format(samples: Samples, source: str, vocabulary: VocabularyInfo) -> Format:
    spellings = {token.text for token in vocabulary.special}
    format = table.known_format(source)
    if format is None or not format.sections:
        tags = table.unusual_tags(source) or derive.derive_tags(samples)
        tags = tags or table.usual_tags(source, spellings)
        sections = table.unusual_sections(source) or derive.derive_sections(samples, tags)
        around = Format("derived", table.GENERIC.calls, tags, sections)
        format = format or _derived(samples, around) or table.unwritten_format(source)
        format = replace(format or table.GENERIC, tags=tags, sections=sections)
    return format


def find_stops(samples: Samples, format: Format, vocabulary: VocabularyInfo) -> tuple[str, ...]:
    """A model that has no token for its template's end of turn will spell it out."""
    ending = derive.derive_ending(samples, format.sections)
    has_token = any(token.text == ending and token.ends_generation for token in vocabulary.special)
    if ending in format.markers_in(Reply(ThoughtState.START, _TOOLS)):
        return ()
    return (ending,) if ending in table.SPELLED_ENDINGS or not has_token else ()


def _derived(samples: Samples, around: Format) -> Format | None:
    ending = derive.derive_ending(samples, around.sections)
    if not (calls := derive.derive_calls(samples, around.tags, ending)):
        return None
    format = replace(around, calls=calls, trailer=ending if ending in calls.opener else "")
    return format if _reads_back(samples, format) else None


def _reads_back(samples: Samples, format: Format) -> bool:
    call = CALL._replace(arguments={KEY: "two words", OTHER_KEY: "more"})
    turn = samples.turn(samples.asking(call))
    start = turn.find(format.calls.opener or "{")
    reply = Reply(ThoughtState.CLOSED, _TOOLS)
    parser = FormatParser(replace(format, sections=None), reply, "auto")
    events = parser.feed(turn[start:]) + parser.finish()
    try:
        found = json.loads("".join(e.text for e in events if isinstance(e, CallArguments)))
    except ValueError:
        return False
    return bool(found == call.arguments)
