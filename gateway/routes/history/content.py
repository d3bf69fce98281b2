"""What a part says: text, and attachments."""

from collections.abc import Iterable, Iterator
from typing import Any

from gateway.http.errors import invalid
from gateway.routes.history.attachments import FILE_TYPES, Attachment, file_in, media_in
from gateway.routes.history.part import HistoryPart, json_text, parts_in

Said = str | Attachment

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_COMPACTION_TYPES = ("compaction", "compaction_summary", "context_compaction")
_OUTLINED_TYPES = ("search_result", "resource_link", "browser_state")
_SILENT_TYPES = ("fallback", "mcp_tool_listing", "tool_addition", "tool_removal")
_BOOKKEEPING = {"type", "id", "call_id", "tool_use_id", "cache_control", "citations", "caller"}
_SEALED_SUMMARY = "[Earlier messages were summarised by another server, and cannot be read here.]"


def content_of(parts: Iterable[HistoryPart]) -> Iterator[Said]:
    for part in parts:
        if (said := _known(part)) is None and part.type:
            problem = f"content of the type {part.type[:40]} is not supported; send text"
            raise invalid(part.field, problem)
        yield from outline(part.data, part.field) if said is None else said


def result_of(parts: Iterable[HistoryPart]) -> Iterator[Said]:
    """A tool may return any JSON."""
    for part in parts:
        yield from _recognised(part) or [json_text(part.data)]


def outline(value: Any, field: str, name: str = "") -> Iterator[Said]:
    """What a hosted tool gave back, in any shape, as a line for each value that can be read."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from outline(item, f"{field}[{index}]", name)
    elif not isinstance(value, dict):
        if value not in (None, ""):
            yield f"{name}: {json_text(value)}" if name else json_text(value)
    elif name and (said := _recognised(HistoryPart(value, field))):
        yield from said
    else:
        for key, item in value.items():
            if key not in _BOOKKEEPING and not key.startswith("encrypted_"):
                yield from outline(item, f"{field}.{key}", key)


def is_compaction(part: HistoryPart) -> bool:
    return part.type in _COMPACTION_TYPES


def _recognised(part: HistoryPart) -> list[Said] | None:
    """In a tool's own data, `type` and `text` may mean anything."""
    match part.data:
        case {"type": "file"} if not part.get("file", "data", "base64", "url", "text"):
            return None
        case {"type": str()} if part.get("text") is None or part.type in _TEXT_TYPES:
            return _known(part)
        case {"text": str()} if part.data.keys() <= {"type", "text", "cache_control"}:
            return _known(part)
    return None


def _known(part: HistoryPart) -> list[Said] | None:
    kind = part.type
    if media := media_in(part):
        return [media]
    if kind in FILE_TYPES:
        return list(_file(part))
    if kind in _OUTLINED_TYPES:
        return list(outline(part.data, part.field))
    if kind in _SILENT_TYPES:
        return []
    if kind == "tool_reference":
        return [part.text("tool_name", "name")]
    if is_compaction(part):
        summary = part.get("content", "summary", "text")
        return list(content_of(parts_in(summary, f"{part.field}.content"))) or [_SEALED_SUMMARY]
    if kind in _TEXT_TYPES or part.get("text", "refusal") is not None:
        return [part.text("text", "refusal")]
    return None


def _file(part: HistoryPart) -> Iterator[Said]:
    file = part.within("file").within("resource")
    yield from filter(None, (file.text("title", "filename", "uri"), file.text("context")))
    source = file.within("source")
    if source.type == "content":
        yield from content_of(source.parts("content"))
    else:
        yield source.text("data") if source.type == "text" else file.text("text") or file_in(source)
