"""Decides which web pages may call the server, and writes the CORS headers that say so.

CORS only hides a reply from a page. The page can still send the request, so the server refuses it.
"""

import re
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web

from gateway.config.settings import ServerSettings
from gateway.http.errors import ApiError

_EXPOSED = "X-Request-Id, Request-Id, Retry-After, X-Should-Retry"
_NO_OTHER_PAGE = ("localhost",)
_ADDRESS = re.compile(r"(localhost|[\d.]+|\[[\da-fA-F:]+\])(:\d+)?")
# Public DNS has no such names, so no site can point one at this machine.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".localdomain")


class PagePolicy:
    """The rules of --cors-origins. Without that flag, they depend on whether a key is needed."""

    def __init__(self, settings: ServerSettings, *, needs_key: bool) -> None:
        self._settings = settings
        self._needs_key = needs_key
        origins = settings.cors_origins
        self._listed = {origin.lower().rstrip("/") for origin in origins} - {"*"}
        self._allows_all = "*" in origins or (needs_key and not origins)
        self._allows_local = not origins

    def check(self, request: web.Request, *, changes_server: bool) -> None:
        """Raise a 403 if the request comes from a page that may not make it."""
        origin = request.headers.get("Origin")
        if origin is not None and not self._may_call(request, origin, changes_server):
            problem = f"a page from the origin {origin[:200]!a} may not call this"
            raise ApiError(403, f"{problem}; list it in --cors-origins")
        if self._needs_key or self._allows_all:
            return
        self._check_host(request)
        if origin is None and self._is_from_another_site(request):
            raise ApiError(403, "another site's page may not call this; list it in --cors-origins")

    def headers(self, request: web.Request) -> dict[str, str]:
        """Return the CORS headers of the reply to a request."""
        settings = self._settings
        origin = request.headers.get("Origin", "")
        if not origin or not (origin.isascii() and origin.isprintable()):
            return {}
        if not self._may_read(origin):
            return {"Vary": "Origin"}
        headers = {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": _EXPOSED,
            "Vary": "Origin",
        }
        sends_cookies = settings.cors_credentials
        if sends_cookies is None:
            sends_cookies = origin.lower() in self._listed
        if sends_cookies:
            headers["Access-Control-Allow-Credentials"] = "true"
        if request.method == "OPTIONS":
            headers["Access-Control-Allow-Headers"] = _allow_header(
                settings.cors_headers, request, "Access-Control-Request-Headers"
            )
            headers["Access-Control-Allow-Methods"] = _allow_header(
                settings.cors_methods, request, "Access-Control-Request-Method"
            )
            headers["Access-Control-Max-Age"] = "600"
        return headers

    def _may_read(self, origin: str) -> bool:
        if self._allows_all or origin.lower() in self._listed:
            return True
        return self._allows_local and _is_local_origin(origin)

    def _may_call(self, request: web.Request, origin: str, changes_server: bool) -> bool:
        if origin.lower() in self._listed:
            return True
        is_same_origin = origin.partition("://")[2].lower() == request.host.lower()
        if changes_server:  # any site can point a name of its own at this address
            return is_same_origin and _ADDRESS.fullmatch(request.host) is not None
        return is_same_origin or self._may_read(origin)

    def _check_host(self, request: web.Request) -> None:
        """Refuse DNS rebinding, by which a site's page passes for the server's own."""
        if not _came_by_loopback(request) or is_proxied(request):
            return
        name = _host_of(f"//{request.host}")
        if _is_private_name(name) or name in map(_host_of, self._listed):
            return
        raise ApiError(
            403,
            f"a server with no key does not answer to the Host {request.host[:200]!a}; set"
            " --api-key, list that origin in --cors-origins, or have your proxy send a Via header",
        )

    def _is_from_another_site(self, request: web.Request) -> bool:
        """Detect another site's image or script tag, whose GET has no Origin."""
        site = request.headers.get("Sec-Fetch-Site")
        if self._settings.cors_origins == _NO_OTHER_PAGE:
            return site in ("cross-site", "same-site")
        destination = request.headers.get("Sec-Fetch-Dest", "empty")
        is_tag = destination not in ("empty", "document")
        is_opaque = request.headers.get("Sec-Fetch-Mode") == "no-cors"
        return site == "cross-site" and (is_tag or is_opaque)


def is_proxied(request: web.Request) -> bool:
    """Return whether a proxy sent the request. A page can forge X-Forwarded-For, but not Via."""
    return "Via" in request.headers


def _allow_header(names: tuple[str, ...], request: web.Request, request_header: str) -> str:
    """Return the value of an Access-Control-Allow header. For `*`, echo what the browser asked.

    To a browser, `*` covers neither Authorization nor any request with credentials.
    """
    asked = request.headers.get(request_header, "*")
    return asked if "*" in names and asked.isascii() and asked.isprintable() else ", ".join(names)


def _is_local_origin(origin: str) -> bool:
    """Return whether an origin is a local page or an app. Any site can send the origin `null`."""
    scheme, separator, _ = origin.lower().partition("://")
    if not separator:
        return False
    if scheme not in ("http", "https"):
        return True
    name = _host_of(origin)
    return name in ("localhost", "0.0.0.0") or name.endswith(".localhost") or _is_loopback(name)


def _is_private_name(name: str) -> bool:
    if _is_address(name) or name == socket.gethostname().lower():
        return True
    return "." not in name or name.endswith(_PRIVATE_SUFFIXES)


def _came_by_loopback(request: web.Request) -> bool:
    match request.get_extra_info("sockname"):
        case (str(address), *_):
            return _is_loopback(address.removeprefix("::ffff:"))
    return False


def _host_of(url: str) -> str:
    """Return a URL's host in lower case. One that cannot be read counts as a public name."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return "unreadable.invalid"


def _is_loopback(name: str) -> bool:
    return _is_address(name) and ip_address(name).is_loopback


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
