"""The ways in which a client names a file: base64, a data URL, file:// and http(s)://."""

import asyncio
import base64
import re
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from gateway.config.settings import ServerSettings
from gateway.http import limits
from gateway.http.body import json_work
from gateway.media.addresses import is_public
from gateway.media.fetch import fetch

_SCHEME = re.compile(r"\s*(?!data:)([a-z][a-z0-9+.-]{0,20}):", re.IGNORECASE)
_DATA_HEAD = re.compile(r"\s*data:([^,]{0,1000}),", re.IGNORECASE)
_PYTHON_BYTES = re.compile(r"b'(.*)'", re.DOTALL)  # what an f-string makes of b64encode's result
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_FORMS = "a data: URL, base64, or an http(s) address"


async def read_source(source: str, settings: ServerSettings, caller: str) -> bytes:
    """Raises ValueError."""
    scheme = found[1].lower() if (found := _SCHEME.match(source)) else ""
    if scheme in ("http", "https"):
        if not settings.media_urls:
            raise ValueError("this server fetches no URLs (--no-media-urls); send a data: URL")
        return await fetch(source.strip(), _any if settings.media_private_urls else is_public)
    if scheme == "file":
        return await asyncio.to_thread(read_local, source.strip(), settings.media_path)
    if scheme:
        raise ValueError(f"a {scheme}: address cannot be read here; give {_FORMS}")
    return await json_work(caller, len(source), lambda: read_inline(source))


def read_inline(source: str) -> bytes:
    """A data URL's media type counts for nothing, as the bytes say what they are."""
    encoding = "base64"
    for _ in range(2):  # some clients put a head before what already has one
        if head := _DATA_HEAD.match(source):
            source, encoding = source[head.end() :], head[1].lower()
    if wrapped := _PYTHON_BYTES.fullmatch(source := source.strip()):
        source = wrapped[1].replace("\\n", "")
    if not (data := unquote_to_bytes(source) if "%" in source else source.encode()):
        raise ValueError(f"it is empty; give {_FORMS}")
    digits = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        if "base64" not in encoding:
            return data
        raise ValueError(f"it is not valid base64; give {_FORMS}") from None


def read_local(url: str, folder: str) -> bytes:
    """Whatever is outside the folder is as good as missing, also behind a link."""
    if not folder:
        raise ValueError("file:// needs a server that was started with --media-path")
    name, root = url[len("file:") :].removeprefix("//"), Path(folder).resolve()
    for spelling in (name, unquote(name)):
        try:
            path = (root / spelling).resolve(strict=True)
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


def _any(_: str) -> bool:
    return True
