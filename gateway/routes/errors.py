"""Rewrites errors with the field names, words and codes that a dialect's clients expect."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gateway.chat.errors import ChatError
from gateway.generation.errors import as_api_error, is_overflow
from gateway.http.errors import ApiError

_OPENAI_CODES = {
    401: "invalid_api_key",
    429: "rate_limit_exceeded",
    500: "server_error",
    503: "server_error",
}


@contextmanager
def rename_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rename the field in an error of the block. Shared code uses chat completions' names."""
    try:
        yield
    except (ApiError, ChatError) as cause:
        error = as_api_error(cause)
        shared = (error.param or "").partition("[")[0]
        if not error.param or shared not in names:
            raise
        error.message = error.message.replace(shared, names[shared], 1)
        error.param = error.param.replace(shared, names[shared], 1)
        raise error from None


def reword_overflow(error: ApiError) -> ApiError:
    """Give an overflow error the words on which Claude Code and LangChain shorten a chat."""
    extra = error.extra
    if not is_overflow(error):
        return error
    n_tokens = extra.get("n_prompt_tokens")  # a huge text is refused without being counted
    sizes = f"{n_tokens} tokens > {extra['n_ctx']} maximum; " if n_tokens else ""
    message = f"prompt is too long: {sizes}{error.message}"
    return ApiError(error.status, message, error.param, **extra)


def as_openai_chat(error: ApiError) -> dict[str, Any]:
    return reword_overflow(error).as_openai()


def as_responses_error(error: ApiError) -> dict[str, Any]:
    """Write an error with OpenAI's `code`, a string or null. llama-server's is the status."""
    shaped = as_openai_chat(error)
    shaped["error"]["code"] = _openai_code(error)
    return shaped


def _openai_code(error: ApiError) -> str | None:
    if is_overflow(error):
        return "context_length_exceeded"
    if error.status == 404 and error.param == "model":
        return "model_not_found"
    if error.status == 404 and error.param == "previous_response_id":
        return "previous_response_not_found"
    return _OPENAI_CODES.get(error.status)
