"""Who may call: keys, and pages from other origins."""

import hmac
import re

from aiohttp import web

from gateway.http.errors import ApiError
from gateway.http.exchange import Access
from gateway.settings import ServerSettings

_EXPOSED = "X-Request-Id, Retry-After"
_ADDRESS = re.compile(r"(localhost|[\d.]+|\[[\da-fA-F:]+\])(:\d+)?")


def check_access(request: web.Request, access: Access, settings: ServerSettings) -> None:
    if access is Access.OPEN:
        return
    if not _page_may_call(request, access, settings):
        raise ApiError(403, "a page from this origin may not call this; list it in --cors-origins")
    api_keys = settings.api_keys + settings.file_keys
    if access is Access.ADMIN and settings.admin_keys:
        if not _gives(request, settings.admin_keys):
            raise ApiError(
                403 if _gives(request, api_keys) else 401, "this route needs the admin key"
            )
    elif api_keys and not _gives(request, api_keys + settings.admin_keys):
        raise ApiError(401, "Invalid API Key: give it as a Bearer token or in x-api-key")


def cors_headers(request: web.Request, settings: ServerSettings) -> dict[str, str]:
    origin = request.headers.get("Origin", "")
    if not origin or not (origin.isascii() and origin.isprintable()):
        return {}
    listed = _is_listed(origin, settings)
    if not listed and "*" not in settings.cors_origins:
        return {"Vary": "Origin"}
    headers = {
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": _EXPOSED,
        "Vary": "Origin",
    }
    if listed:
        headers["Access-Control-Allow-Credentials"] = "true"
    if request.method == "OPTIONS":
        asked = request.headers.get("Access-Control-Request-Headers", "*")
        headers["Access-Control-Allow-Headers"] = (
            asked if asked.isascii() and asked.isprintable() else "*"
        )
        headers["Access-Control-Allow-Methods"] = "GET, POST, OPTIONS"
        headers["Access-Control-Max-Age"] = "600"
    return headers


def _gives(request: web.Request, keys: tuple[str, ...]) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    matches = [
        hmac.compare_digest(_bytes(text.strip()), _bytes(key)) for text in offered for key in keys
    ]
    return any(matches)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _is_listed(origin: str, settings: ServerSettings) -> bool:
    return origin.lower() in (
        listed.lower().rstrip("/") for listed in settings.cors_origins if listed != "*"
    )


def _page_may_call(request: web.Request, access: Access, settings: ServerSettings) -> bool:
    """CORS only hides a reply. A page can still send a request, unless it is refused here."""
    origin = request.headers.get("Origin")
    if origin is None or _is_listed(origin, settings):
        return True
    own = origin.partition("://")[2].lower() == request.host.lower()
    if access is Access.ADMIN:  # any site can point a name of its own at this address
        return own and _ADDRESS.fullmatch(request.host) is not None
    return own or "*" in settings.cors_origins
