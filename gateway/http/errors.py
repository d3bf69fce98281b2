"""The exception that becomes an HTTP error reply."""

from typing import Any, TypeVar

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}

E = TypeVar("E", bound=BaseException)


class ApiError(Exception):
    """A failure to report to the client: a status, and a message that names the cause.

    `param` is the request's field at fault, and `extra` holds more fields for the error object.
    """

    retry_after = 1  # seconds, for a 429 or 503
    should_retry = False  # whether the same request may well succeed, though its status says no
    request_id = ""

    def __init__(self, status: int, message: str, param: str | None = None, **extra: Any) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.extra = extra

    def as_openai(self) -> dict[str, Any]:
        """Return the error's JSON body in OpenAI's format."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"code": self.status, "message": self.message, "type": kind, "param": self.param}
        return {"error": error | self.extra}


def invalid(field: str, problem: str) -> ApiError:
    """Return a 400 that names a field of the request."""
    return ApiError(400, f"{field}: {problem}", field)


def without_tracebacks(error: E) -> E:
    """Remove the tracebacks of an error and of those that led to it, and return the error.

    A traceback's frames hold the request, which may hold the error. That cycle would keep the
    request's body in memory until the next garbage collection.
    """
    earlier: BaseException | None = error
    while earlier:
        earlier.__traceback__ = None
        earlier = earlier.__context__
    return error
