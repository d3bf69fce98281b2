"""Reads a file that a client gives as base64, a data URL, file:// or http(s)://."""

import asyncio
import base64
import re
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from gateway.config.settings import ServerSettings
from gateway.http import limits
from gateway.http.body import run_json_work
from gateway.media.addresses import is_public
from gateway.media.fetch import fetch

_SCHEME = re.compile(r"\s*(?!data:)([a-z][a-z0-9+.-]{0,20}):", re.IGNORECASE)
_DATA_HEAD = re.compile(r"\s*data:([^,]{0,1000}),", re.IGNORECASE)
_PYTHON_BYTES = re.compile(r"b'(.*)'", re.DOTALL)  # what an f-string makes of b64encode's result
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_FORMS = "a data: URL, base64, or an http(s) address"


async def read_source(source: str, settings: ServerSettings, caller: str) -> bytes:
    """Return the bytes that a source holds or names, or raise ValueError."""
    found = _SCHEME.match(source)
    scheme = found[1].lower() if found else None
    if scheme in ("http", "https"):
        if not settings.media_urls:
            raise ValueError("this server fetches no URLs (--no-media-urls); send a data: URL")
        return await fetch(source.strip(), lambda ip: settings.media_private_urls or is_public(ip))
    if scheme == "file":
        return await asyncio.to_thread(read_local, source.strip(), settings.media_path)
    if scheme:
        raise ValueError(f"a {scheme}: address cannot be read here; give {_FORMS}")
    return await run_json_work(caller, len(source), lambda: read_inline(source))


def read_inline(source: str) -> bytes:
    """Decode base64 or a data URL. The media type is ignored, since the bytes show their format."""
    encoding = "base64"
    for _ in range(2):  # some clients put a data: prefix before what already has one
        if head := _DATA_HEAD.match(source):
            source = source[head.end() :]
            encoding = head[1].lower()
    source = source.strip()
    if wrapped := _PYTHON_BYTES.fullmatch(source):
        source = wrapped[1].replace("\\n", "")
    data = unquote_to_bytes(source) if "%" in source else source.encode()
    if not data:
        raise ValueError(f"it is empty; give {_FORMS}")
    digits = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        if "base64" not in encoding:
            return data
        raise ValueError(f"it is not valid base64; give {_FORMS}") from None


def read_local(url: str, folder: str) -> bytes:
    """Read a file:// URL in `folder`. A file outside it counts as missing, even behind a link."""
    if not folder:
        raise ValueError("file:// needs a server that was started with --media-path")
    name = url[len("file:") :].removeprefix("//")
    root = Path(folder).resolve()
    for candidate in (name, unquote(name)):
        try:
            path = (root / candidate).resolve(strict=True)
            if not (path.is_relative_to(root) and path.is_file()):
                continue
            with path.open("rb") as file:
                data = file.read(limits.MEDIA_BYTES + 1)
        except (OSError, ValueError, RuntimeError):  # the last is for a loop of links
            continue
        if len(data) > limits.MEDIA_BYTES:
            raise ValueError(f"the file is over the limit of {limits.MEDIA_BYTES >> 20} MiB")
        return data
    raise ValueError(f"--media-path has no readable file {name[:200]!r}")
