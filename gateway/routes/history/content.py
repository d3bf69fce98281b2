"""Reads the content of a message's parts, as texts and attachments."""

from collections.abc import Iterable, Iterator
from typing import Any

from gateway.http.errors import invalid
from gateway.routes.history.attachments import FILE_TYPES, Attachment, read_file, read_media
from gateway.routes.history.part import HistoryPart, json_text, parts_in
from gateway.routes.history.signature import thought_in

ContentItem = str | Attachment

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_COMPACTION_TYPES = ("compaction", "compaction_summary", "context_compaction")
_OUTLINED_TYPES = ("search_result", "resource_link", "browser_state")
_IGNORED_TYPES = ("fallback", "mcp_tool_listing", "tool_addition", "tool_removal")
_BOOKKEEPING = {"type", "id", "call_id", "tool_use_id", "cache_control", "citations", "caller"}
_ENCRYPTED_SUMMARY = (
    "[Earlier messages were summarised by another server, and cannot be read here.]"
)


def read_content(parts: Iterable[HistoryPart]) -> Iterator[ContentItem]:
    """Yield the content of a message's parts. A part of an unknown type is refused."""
    for part in parts:
        items = _read_known_part(part)
        if items is not None:
            yield from items
        elif part.type:
            problem = f"content of the type {part.type[:40]} is not supported; send text"
            raise invalid(part.field, problem)
        else:
            yield from outline(part.data, part.field)


def read_result(parts: Iterable[HistoryPart]) -> Iterator[ContentItem]:
    """Yield the content of a tool's result. A part that is not recognised stays JSON text."""
    for part in parts:
        yield from _read_tool_part(part) or [json_text(part.data)]


def outline(value: Any, field: str, name: str = "") -> Iterator[ContentItem]:
    """Yield a line for each readable value in JSON of any shape, such as a hosted tool's result."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from outline(item, f"{field}[{index}]", name)
    elif not isinstance(value, dict):
        if value not in (None, ""):
            yield f"{name}: {json_text(value)}" if name else json_text(value)
    elif name and (items := _read_tool_part(HistoryPart(value, field))):
        yield from items
    else:
        for key, item in value.items():
            if key not in _BOOKKEEPING and not key.startswith("encrypted_"):
                yield from outline(item, f"{field}.{key}", key)


def is_compaction(part: HistoryPart) -> bool:
    return part.type in _COMPACTION_TYPES


def _read_tool_part(part: HistoryPart) -> list[ContentItem] | None:
    """Read a part of a tool's data if it is clearly content.

    `type` and `text` may mean anything.
    """
    match part.data:
        case {"type": "file"} if not part.get("file", "data", "base64", "url", "text"):
            return None
        case {"type": str()} if part.get("text") is None or part.type in _TEXT_TYPES:
            return _read_known_part(part)
        case {"text": str()} if part.data.keys() <= {"type", "text", "cache_control"}:
            return _read_known_part(part)
    return None


def _read_known_part(part: HistoryPart) -> list[ContentItem] | None:
    """Return the content of a part, or None if its type is unknown."""
    kind = part.type
    if media := read_media(part):
        return [media]
    if kind in FILE_TYPES:
        return list(_read_file_part(part))
    if kind in _OUTLINED_TYPES:
        return list(outline(part.data, part.field))
    if kind in _IGNORED_TYPES:
        return []
    if kind == "tool_reference":
        return [part.text("tool_name", "name")]
    if is_compaction(part):
        summary = part.get("content", "summary", "text")
        if summary is None:
            summary = thought_in(part.text("encrypted_content")) or None
        items = list(read_content(parts_in(summary, f"{part.field}.content")))
        return items or [_ENCRYPTED_SUMMARY]
    if kind in _TEXT_TYPES or part.get("text", "refusal") is not None:
        return [part.text("text", "refusal")]
    return None


def _read_file_part(part: HistoryPart) -> Iterator[ContentItem]:
    file = part.within("file").within("resource")
    yield from filter(None, (file.text("title", "filename", "uri"), file.text("context")))
    source = file.within("source")
    if source.type == "content":
        yield from read_content(source.parts("content"))
    elif source.type == "text":
        yield source.text("data")
    else:
        yield file.text("text") or read_file(source)
