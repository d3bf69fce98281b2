"""Clients that need replies of their own."""

from aiohttp import web


def is_codex(http: web.Request) -> bool:
    """Whether Codex sent it. An editor that embeds Codex gives its own name as the originator."""
    named = "codex" in http.headers.get("originator", "").lower()
    return named or any(name.lower().startswith("x-codex-") for name in http.headers)
