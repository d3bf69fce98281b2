"""Who may call: keys, and pages from other origins."""

import re

from aiohttp import web

from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Access
from gateway.http.keyring import Keyring
from gateway.settings import ServerSettings

_EXPOSED = "X-Request-Id, Retry-After"
_ADDRESS = re.compile(r"(localhost|[\d.]+|\[[\da-fA-F:]+\])(:\d+)?")


def check_access(
    request: web.Request, access: Access, settings: ServerSettings, keyring: Keyring
) -> Caller:
    if access is Access.OPEN:
        return ANONYMOUS
    if not _page_may_call(request, access, settings):
        raise ApiError(403, "a page from this origin may not call this; list it in --cors-origins")
    caller = keyring.find(_offered_keys(request))
    if access is Access.ADMIN and keyring.needs_admin and not (caller and caller.admin):
        raise ApiError(403 if caller else 401, "this route needs the admin key")
    if keyring.needs_key and not caller:
        raise ApiError(401, "Invalid API Key: give it as a Bearer token or in x-api-key")
    return caller or ANONYMOUS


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


def _offered_keys(request: web.Request) -> tuple[str, str]:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return bearer.strip(), request.headers.get("x-api-key", "").strip()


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
