"""Finds the images, audio, video and files in a message's parts."""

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
_MAGIC_BYTES = {  # for a file whose media type says nothing
    "image": re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL),
    "audio": re.compile(rb"RIFF....WAVE|ID3|fLaC|OggS", re.DOTALL),
}
FILE_TYPES = ("file", "input_file", "document", "container_upload", "text-plain", "resource")


@dataclass(frozen=True, slots=True)
class Attachment:
    """Content that is not text."""

    kind: str  # image, audio, video or file
    field: str
    source: str  # a URL or bare base64; empty for an id at another service


def read_media(part: HistoryPart) -> Attachment | None:
    """Return the image, sound or video that a part holds, if it holds one."""
    key = next((key for key in _KINDS if part.data.get(key)), "")
    kind = _KINDS.get(key if part.type in ("", "text") else part.type)
    if kind is None:
        return None
    value = part.data.get(key)
    source = value if isinstance(value, str) else _source(part.within(key or "source"))
    return Attachment(kind, part.field, source)


def read_file(part: HistoryPart) -> str | Attachment:
    """Return a file's text if the request holds it and it is text, or else an attachment."""
    source = _source(part)
    media_type = part.text("media_type", "mime_type", "mimeType")
    if source.startswith("data:"):
        media_type = source[len("data:") : 100]
    kind = next((kind for kind in _MEDIA if media_type.startswith(f"{kind}/")), "file")
    data = _decode(source) if kind == "file" and "/pdf" not in media_type else b""
    with suppress(UnicodeDecodeError):
        if (text := data.decode("utf-8-sig")) and "\0" not in text and not text.startswith("%PDF-"):
            return text
    kind = next((name for name, magic in _MAGIC_BYTES.items() if magic.match(data)), kind)
    return Attachment(kind, part.field, source)


def _source(part: HistoryPart) -> str:
    return part.text("url", "file_data", "file_url", "data", "base64", "blob")


def _decode(source: str) -> bytes:
    """Return the bytes of a data URL or of bare base64, or none if it is neither."""
    if source.startswith("data:"):
        header, _, data = source.partition(",")
    else:
        header = ";base64"
        data = source
    try:
        if header.endswith(";base64"):
            return base64.b64decode("".join(data.split()), validate=True)
        return unquote_to_bytes(data)
    except ValueError:
        return b""
