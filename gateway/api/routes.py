"""Every route. A new dialect is one module, and one entry here."""

from gateway.api import (
    adapters,
    console,
    embeddings,
    infill,
    native,
    openapi,
    rerank,
    slots,
    status,
    tokens,
)
from gateway.api.anthropic import messages
from gateway.api.openai import chat, completions
from gateway.api.openai.responses import responses

_API = (
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *messages.ROUTES,
    *native.ROUTES,
    *infill.ROUTES,
    *embeddings.ROUTES,
    *rerank.ROUTES,
    *tokens.ROUTES,
    *slots.ROUTES,
    *adapters.ROUTES,
    *status.ROUTES,
)
ROUTES = (*_API, openapi.describing(_API), *console.ROUTES)
