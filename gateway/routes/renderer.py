"""`Renderer`, which each dialect implements to write a generation's choices in its own JSON."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gateway.generation.choices import Choice, Delta
from gateway.generation.generate import Generation
from gateway.generation.use import ModelUse
from gateway.http.errors import ApiError
from gateway.http.sse import KEEP_ALIVE, event


class Renderer(ABC):
    """Writes the reply to one request, either whole or as server-sent events.

    A stream is its `opening`, each `delta`, and then its `closing` or its `failure`.
    """

    # The dialect's names for fields that errors name as in chat completions. See `rename_fields`.
    field_names: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Any:
        """Return the whole reply: JSON data, or a string to send as plain text."""

    @abstractmethod
    def delta(self, choice: Choice, delta: Delta) -> bytes:
        """Return the events for a choice's new output."""

    async def prepare(self, use: ModelUse, generation: Generation) -> None:  # noqa: B027
        """Fetch what the other methods will need, since they cannot wait for anything."""

    def progress(self, choice: Choice, fields: dict[str, Any]) -> bytes:
        """Return an event with llama-server's progress fields, if the dialect has one for them."""
        return b""

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def failure(self, error: ApiError) -> bytes:
        return event(error.as_openai())
