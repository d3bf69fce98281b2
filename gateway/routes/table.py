"""The table of all routes."""

from gateway.routes import (
    cache,
    console,
    embeddings,
    models,
    openapi,
    readiness,
    recent,
    rerank,
    status,
    usage,
)
from gateway.routes.anthropic import batches as message_batches
from gateway.routes.anthropic import messages
from gateway.routes.llamacpp import (
    adapters,
    completion,
    infill,
    model_events,
    router,
    slots,
    streams,
    tokens,
)
from gateway.routes.openai import batches, chat, completions, transcriptions
from gateway.routes.openai.responses import background, responses, stored
from gateway.routes.vllm import classify, score

_API = (
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *stored.ROUTES,
    *background.ROUTES,
    *batches.ROUTES,
    *message_batches.ROUTES,
    *streams.ROUTES,
    *transcriptions.ROUTES,
    *messages.ROUTES,
    *completion.ROUTES,
    *infill.ROUTES,
    *embeddings.ROUTES,
    *rerank.ROUTES,
    *score.ROUTES,
    *classify.ROUTES,
    *tokens.ROUTES,
    *slots.ROUTES,
    *cache.ROUTES,
    *adapters.ROUTES,
    *status.ROUTES,
    *readiness.ROUTES,
    *usage.ROUTES,
    *recent.ROUTES,
    *models.ROUTES,
    *model_events.ROUTES,
    *router.ROUTES,
)
ROUTES = (*_API, openapi.make_route(_API), *console.ROUTES)
