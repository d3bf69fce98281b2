"""Every failure, as a status and a message that names its cause."""

import logging
from typing import Any

from aiohttp import web

from gateway.chat.errors import ChatError
from gateway.pool.errors import BadTask, Overloaded, PoolError, Unavailable

log = logging.getLogger("slotpool")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_POOL_STATUSES = {BadTask: 400, Overloaded: 429, Unavailable: 503, PoolError: 500}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, **extra: Any) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.extra = status, message, param, extra

    def as_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"code": self.status, "message": self.message, "type": kind, "param": self.param}
        return {"error": error | self.extra}


def invalid(field: str, problem: str) -> ApiError:
    return ApiError(400, f"{field}: {problem}", field)


def too_long(what: str, n_tokens: int, n_ctx: int) -> ApiError:
    """LiteLLM looks for these words to fall back on a larger model."""
    message = f"{what} ({n_tokens} tokens) exceeds the available context size ({n_ctx} tokens)"
    return ApiError(
        400, message, what, type="exceed_context_size_error", n_prompt_tokens=n_tokens, n_ctx=n_ctx
    )


def text_only(field: str, kind: str) -> ApiError:
    return invalid(field, f"{kind} input is not supported; this server reads only text")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ChatError():
            named = error.field in str(error)
            return (
                ApiError(400, str(error), error.field)
                if named
                else invalid(error.field, str(error))
            )
        case PoolError():
            return ApiError(_POOL_STATUSES[type(error)], str(error))
        case web.HTTPException():
            return ApiError(error.status, error.reason)
        case _:
            log.error("a request failed unexpectedly", exc_info=error)
            return ApiError(500, "an unexpected error; the server's log has its traceback")
