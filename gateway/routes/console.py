"""Serves the console's files. They hold no secret, so they need no key; the page asks for it."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from gateway.http.errors import ApiError
from gateway.http.exchange import Access, Route
from gateway.routes.call import Call

_FOLDER = Path(__file__).parent.parent / "console"
_ASSET_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",  # the user's own attachments
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # an upgrade must not mix old modules with new
}


class _File(NamedTuple):
    body: bytes
    type: str
    etag: str


async def page(call: Call) -> web.Response:
    """The console."""
    _require_ui(call)
    if not call.http.path.endswith("/"):
        # The page's links are relative. So is this one, for a proxy that adds a path of its own.
        return web.Response(status=307, headers={"Location": f"./{call.http.rel_url.raw_name}/"})
    return _send(call, _read(_FOLDER / "index.html", "text/html"))


async def asset(call: Call) -> web.Response:
    """One of the console's scripts, styles or images."""
    _require_ui(call)
    name = call.http.match_info["name"]
    if name not in _assets():
        raise ApiError(404, f"the console has no file {name[:200]!a}")
    return _send(call, _assets()[name])


def _require_ui(call: Call) -> None:
    if not call.settings.ui:
        raise ApiError(404, "the console is turned off by --no-ui")


@cache
def _assets() -> dict[str, _File]:
    return {
        path.relative_to(_FOLDER).as_posix(): _read(path, _ASSET_TYPES[path.suffix])
        for path in _FOLDER.rglob("*")
        if path.suffix in _ASSET_TYPES
    }


@cache
def _read(path: Path, type: str) -> _File:
    body = path.read_bytes()
    return _File(body, type, hashlib.sha256(body).hexdigest()[:16])


def _send(call: Call, file: _File) -> web.Response:
    if any(tag.value == file.etag for tag in call.http.if_none_match or ()):
        response = web.Response(status=304, headers=_HEADERS)
    else:
        response = web.Response(
            body=file.body, content_type=file.type, charset="utf-8", headers=_HEADERS
        )
    response.etag = file.etag
    return response


ROUTES = (
    Route("GET", ("/", ""), page, access=Access.OPEN),  # "" is --api-prefix without its slash
    Route("GET", ("/console/{name:.+}",), asset, access=Access.OPEN),
)
