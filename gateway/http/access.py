"""Decides who may call a route, from the request's API key and origin."""

from aiohttp import web

from gateway.config.settings import ServerSettings
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Access
from gateway.http.keyring import Keyring
from gateway.http.origins import PagePolicy

NEEDS_ADMIN = "this route needs the admin key: one of --admin-key, or a key with admin = true"


def identify_caller(request: web.Request, access: Access, keyring: Keyring) -> Caller:
    """Return whom a request is counted and logged under, even if `check_access` refuses it."""
    if access is Access.OPEN:
        return ANONYMOUS
    return keyring.find(_keys_in_headers(request)) or ANONYMOUS


def check_access(
    request: web.Request, access: Access, settings: ServerSettings, keyring: Keyring
) -> Caller:
    """Return the caller, or raise a 401 or 403."""
    if access is Access.OPEN:
        return ANONYMOUS
    pages = PagePolicy(settings, needs_key=keyring.needs_key)
    pages.check(request, changes_server=access is Access.ADMIN)
    caller = keyring.find(_keys_in_headers(request))
    if access is Access.ADMIN and keyring.needs_admin and not (caller and caller.admin):
        raise ApiError(403 if caller else 401, NEEDS_ADMIN)
    if keyring.needs_key and not caller:
        raise ApiError(401, "Invalid API Key: give it as a Bearer token or in x-api-key")
    return caller or ANONYMOUS


def _keys_in_headers(request: web.Request) -> tuple[str, str]:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return bearer.strip(), request.headers.get("x-api-key", "").strip()
