"""Gives a status to work that ends with no HTTP reply, such as a line of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.chat.errors import ChatError
from gateway.generation.errors import as_api_error
from gateway.http.errors import ApiError
from gateway.http.request_log import CLIENT_LEFT, RequestRecord
from gateway.pool.errors import PoolError


@contextmanager
def recording_end(record: RequestRecord) -> Iterator[None]:
    """Mark a request as ended when the block ends, with the status of the block's error."""
    status = CLIENT_LEFT  # if the block is cancelled
    try:
        yield
        status = 200
    except ConnectionError:  # a WebSocket's client has left
        raise
    except Exception as cause:
        if isinstance(cause, ApiError | ChatError | PoolError):
            error = as_api_error(cause)
        else:
            error = ApiError(500, f"an unexpected {type(cause).__name__}")
        status = error.status
        if status != CLIENT_LEFT:
            record.keep_error(error)
        raise
    finally:
        record.mark_ended(status)
