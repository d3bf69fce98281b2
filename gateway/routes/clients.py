"""Recognises the clients that need special replies."""

from aiohttp import web


def is_codex(http: web.Request) -> bool:
    """Return whether Codex sent a request. An editor that embeds it may be the `originator`."""
    named = "codex" in http.headers.get("originator", "").lower()
    return named or any(name.lower().startswith("x-codex-") for name in http.headers)
