"""HTTP errors for prompts that do not fit, and for the errors of the chat and the pool."""

from gateway.chat.errors import ChatError
from gateway.http.errors import ApiError, invalid
from gateway.pool.errors import BadTask, Overloaded, PoolError, Unavailable

_OVERFLOW = "exceed_context_size_error"
_POOL_STATUSES = {BadTask: 400, Overloaded: 429, Unavailable: 503, PoolError: 500}


def too_long_error(what: str, n_tokens: int, n_ctx: int) -> ApiError:
    """Return the error for too many tokens. On its words, LiteLLM tries a larger model."""
    message = f"{what} ({n_tokens} tokens) exceeds the available context size ({n_ctx} tokens)"
    return overflow_error(message, what, n_ctx, n_prompt_tokens=n_tokens)


def overflow_error(message: str, field: str, n_ctx: int, **sizes: int) -> ApiError:
    """Return a context overflow error. On the words that it adds, Continue and Cline compact."""
    message += f"; this model's maximum context length is {n_ctx} tokens"
    return ApiError(400, message, field, type=_OVERFLOW, **sizes, n_ctx=n_ctx)


def is_overflow(error: ApiError) -> bool:
    return error.extra.get("type") == _OVERFLOW


def as_api_error(error: ApiError | ChatError | PoolError) -> ApiError:
    match error:
        case ChatError() if error.field in str(error):
            return ApiError(400, str(error), error.field)
        case ChatError():
            return invalid(error.field, str(error))
        case PoolError():
            return ApiError(_POOL_STATUSES[type(error)], str(error))
        case _:
            return error
