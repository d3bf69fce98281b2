"""The error that is raised when a model cannot be found, converted or read."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """A failure that the user can fix. The message is one line, fit to print as it is."""


class UnknownPretokenizerError(ModelError):
    """The built-in converter does not know how a tokenizer splits text. llama.cpp's knows more."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's exception, for use inside a message."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn an OSError into a ModelError that says that `path` cannot be read."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {summarize_error(error)}") from error
