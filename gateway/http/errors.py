"""Every failure, as a status and a message that names its cause."""

from typing import Any

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class ApiError(Exception):
    retry_after = 1  # seconds, for a 429 or 503
    should_retry = False  # whether the same request may well succeed, though its status says no
    request_id = ""

    def __init__(self, status: int, message: str, param: str | None = None, **extra: Any) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.extra = status, message, param, extra

    def as_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"code": self.status, "message": self.message, "type": kind, "param": self.param}
        return {"error": error | self.extra}


def invalid(field: str, problem: str) -> ApiError:
    return ApiError(400, f"{field}: {problem}", field)
