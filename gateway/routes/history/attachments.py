"""Images, audio, video and files."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from gateway.routes.history.part import HistoryPart

_MEDIA = ("image", "audio", "video")
_KINDS = {"computer_screenshot": "image", "input_video_reference": "video"} | {
    type: kind for kind in _MEDIA for type in (kind, f"{kind}_url", f"input_{kind}")
}
_SIGNS = {  # for a file whose media type says nothing
    "image": re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL),
    "audio": re.compile(rb"RIFF....WAVE|ID3|fLaC|OggS", re.DOTALL),
}
FILE_TYPES = ("file", "input_file", "document", "container_upload", "text-plain", "resource")


@dataclass(frozen=True, slots=True)
class Attachment:
    """What is not text."""

    kind: str  # image, audio, video or file
    field: str
    source: str  # a URL or bare base64; empty for an id at another service


def media_in(part: HistoryPart) -> Attachment | None:
    key = next((key for key in _KINDS if part.data.get(key)), "")
    if not (kind := _KINDS.get(part.type if part.type not in ("", "text") else key)):
        return None
    value = part.data.get(key)
    source = value if isinstance(value, str) else _source(part.within(key or "source"))
    return Attachment(kind, part.field, source)


def file_in(part: HistoryPart) -> str | Attachment:
    """A file's text, if it came with the request and is text."""
    source = _source(part)
    media_type = part.text("media_type", "mime_type", "mimeType")
    if source.startswith("data:"):
        media_type = source[len("data:") : 100]
    kind = next((kind for kind in _MEDIA if media_type.startswith(f"{kind}/")), "file")
    data = _decoded(source) if kind == "file" and "/pdf" not in media_type else b""
    with suppress(UnicodeDecodeError):
        if (text := data.decode("utf-8-sig")) and "\0" not in text and not text.startswith("%PDF-"):
            return text
    kind = next((own for own, signs in _SIGNS.items() if signs.match(data)), kind)
    return Attachment(kind, part.field, source)


def _source(part: HistoryPart) -> str:
    return part.text("url", "file_data", "file_url", "data", "base64", "blob")


def _decoded(source: str) -> bytes:
    header, _, data = (
        source.partition(",") if source.startswith("data:") else (";base64", "", source)
    )
    try:
        if header.endswith(";base64"):
            return base64.b64decode("".join(data.split()), validate=True)
        return unquote_to_bytes(data)
    except ValueError:
        return b""
