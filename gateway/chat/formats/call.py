"""One call as it is read, whatever its format."""

from gateway.chat.cursor import Cursor, Reading
from gateway.chat.output import Output


class PendingCall:
    """A call starts with its first piece of arguments. Until then it can still become text."""

    def __init__(self, cursor: Cursor, output: Output) -> None:
        self.name = ""
        self._started = False
        self._cursor = cursor
        self._output = output

    def emit(self, text: str) -> None:
        if not text:
            return
        if not self._started:
            self._output.start_call(self.name)
            self._started = True
        self._output.arguments(text)
        self._cursor.release()

    def abandon(self) -> Reading[None]:
        """After a mismatch, gives back as text what was read and went into no event."""
        unused = self._cursor.release()
        if self._started and self._cursor.ended:
            # The call was cut short, and all that is left is the beginning of its next marker.
            yield from self._cursor.rest(lambda _: None)
        else:
            self._output.text(unused)
