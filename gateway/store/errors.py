"""Why the store cannot be used."""

from gateway.http.errors import ApiError


class StoreError(ApiError):
    """The store is off, or cannot be reached. Only what needs it fails."""


class StoreOff(StoreError):
    """The server was started with --store off."""

    def __init__(self) -> None:
        super().__init__(501, "this needs the store, which is turned off by --store off")


class StoreUnavailable(StoreError):
    """The database is down, full or too slow. The log has the details, which may name its host."""

    def __init__(self, cause: str) -> None:
        super().__init__(503, f"this needs the store, which is unavailable: {cause}")
