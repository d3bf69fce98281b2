"""Who may call: keys, and pages from other origins."""

import re
from ipaddress import ip_address

from aiohttp import web

from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Access
from gateway.http.keyring import Keyring
from gateway.settings import ServerSettings

_EXPOSED = "X-Request-Id, Retry-After"
_NO_OTHER_PAGE = ("localhost",)
_ADDRESS = re.compile(r"(localhost|[\d.]+|\[[\da-fA-F:]+\])(:\d+)?")


def check_access(
    request: web.Request, access: Access, settings: ServerSettings, keyring: Keyring
) -> Caller:
    if access is Access.OPEN:
        return ANONYMOUS
    if not _page_may_call(request, access, settings):
        raise ApiError(403, "a page from this origin may not call this; list it in --cors-origins")
    if settings.cors_origins == _NO_OTHER_PAGE and not keyring.needs_key:
        _check_page_without_origin(request)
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
    if listed if settings.cors_credentials is None else settings.cors_credentials:
        headers["Access-Control-Allow-Credentials"] = "true"
    if request.method == "OPTIONS":
        headers["Access-Control-Allow-Headers"] = _allowed(
            settings.cors_headers, request, "Access-Control-Request-Headers"
        )
        headers["Access-Control-Allow-Methods"] = _allowed(
            settings.cors_methods, request, "Access-Control-Request-Method"
        )
        headers["Access-Control-Max-Age"] = "600"
    return headers


def _allowed(names: tuple[str, ...], request: web.Request, question: str) -> str:
    """To a browser, `*` covers neither Authorization nor anything that goes with credentials."""
    asked = request.headers.get(question, "*")
    return asked if "*" in names and asked.isascii() and asked.isprintable() else ", ".join(names)


def _check_page_without_origin(request: web.Request) -> None:
    """A page's plain GET has no Origin, and a name rebound to loopback passes for our own."""
    if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        raise ApiError(403, "--cors-origins localhost lets no other site's page call this")
    match request.get_extra_info("sockname"):
        case (str(address), *_) if _is_loopback(address) and not _ADDRESS.fullmatch(request.host):
            problem = "with --cors-origins localhost and no --api-key, Host must be an address"
            raise ApiError(403, f"{problem} or localhost; behind a proxy, list its origin instead")


def _is_loopback(address: str) -> bool:
    return ip_address(address.removeprefix("::ffff:")).is_loopback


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
