"""The one way in which finding, converting or reading a model fails."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """A failure that the user can mend. The message is one line, fit to print as it is."""


def reason(error: BaseException) -> str:
    """The gist of a library's exception, on one line."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Report the operating system's refusals as a failure to read `path`."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {reason(error)}") from error
