"""Keeps the bytes of a resumable stream, and sends them to each client from its own offset."""

import asyncio
from collections.abc import Callable
from itertools import takewhile

from aiohttp import HttpVersion11, web

from gateway.http import limits

BLOCK_BYTES = 2**14  # memory is accounted in blocks, so that most events need no accounting


class ReplayBuffer:
    """The newest bytes of one stream. An offset counts from the stream's first byte.

    The writer never waits for a reader. A reader whose next byte has been dropped is disconnected.
    """

    def __init__(self, on_resize: Callable[[int], None]) -> None:
        """`on_resize` is given each change of `size`."""
        self.start = 0  # the offset of the oldest byte that is kept
        self.size = BLOCK_BYTES  # the memory that is accounted to it
        self.is_finished = False
        self.on_resize = on_resize
        self.readers: list[ReplayReader] = []
        self._data = bytearray()

    @property
    def end(self) -> int:
        return self.start + len(self._data)

    def append(self, data: bytes) -> None:
        """Add bytes, and pass them on to the readers."""
        if not data:  # an empty chunk would end a reader's response
            return
        self._data += data
        for reader in self.readers:
            reader.push(data)
        if len(self._data) > self.size:
            self.keep_newest(max(limits.STREAM_BYTES, len(data)))

    def keep_newest(self, n_bytes: int) -> None:
        """Drop all but the newest bytes, and account for the rest."""
        n_dropped = max(len(self._data) - n_bytes, 0)
        del self._data[:n_dropped]
        self.start += n_dropped
        previous = self.size
        self.size = (len(self._data) // BLOCK_BYTES + 1) * BLOCK_BYTES
        self.on_resize(self.size - previous)

    def read_from(self, offset: int) -> bytearray:
        return self._data[offset - self.start :]

    def finish(self) -> None:
        self.is_finished = True
        for reader in self.readers:
            reader.wake()

    def disconnect_stalled_readers(self, older_than: "ReplayReader | None" = None) -> None:
        for reader in takewhile(lambda reader: reader is not older_than, self.readers):
            if reader.is_stalled:
                reader.disconnect()


class ReplayReader:
    """Sends a buffer to one client. While the client keeps up, bytes go straight to its socket."""

    def __init__(
        self, http: web.Request, response: web.StreamResponse, buffer: ReplayBuffer, offset: int
    ) -> None:
        self._http = http
        self._protocol = http.protocol
        self._response = response
        self._buffer = buffer
        self._offset = offset  # of the next byte to send
        self._changed = asyncio.Event()
        self._writes_directly = False  # true only while it has sent all that there is

    @property
    def is_stalled(self) -> bool:
        return self._protocol.writing_paused

    async def send(self, client_timeout: float) -> None:
        """Send the stream until it ends, or the client is gone.

        The status line waits for the stream's first byte. So if the stream ends with none, the
        response is not prepared, and the caller can still answer with an error.
        """
        readers = self._buffer.readers
        if len(readers) >= limits.STREAM_READERS:
            readers.pop(0).disconnect()  # the oldest is the likeliest to be a dead connection
        readers.append(self)
        try:
            await self._send_all(client_timeout)
            # A client that came back has it all, so its old connection must not hold its request.
            self._buffer.disconnect_stalled_readers(older_than=self)
        except (ConnectionError, TimeoutError):
            self.disconnect()
        except asyncio.CancelledError:
            if self._response.prepared:
                self.disconnect()
            raise
        finally:
            if self in readers:
                readers.remove(self)

    def push(self, data: bytes) -> None:
        """Write the buffer's new bytes to the socket as one HTTP chunk, or else wake `send`."""
        transport = self._protocol.transport
        keeps_up = self._writes_directly and not self._protocol.writing_paused
        if keeps_up and transport and not transport.is_closing():
            self._offset += len(data)
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        else:
            self.wake()

    def wake(self) -> None:
        self._writes_directly = False
        self._changed.set()

    def disconnect(self) -> None:
        """Break the connection, so that the client cannot take a part for the whole stream."""
        if transport := self._protocol.transport:
            transport.abort()

    async def _send_all(self, client_timeout: float) -> None:
        buffer = self._buffer
        while not buffer.end:
            if buffer.is_finished:
                return
            await self._wait_for_change()
        await self._response.prepare(self._http)
        while self._offset < buffer.end or not buffer.is_finished:
            if self._offset < buffer.start:
                raise ConnectionResetError
            if self._offset < buffer.end:
                await self._catch_up(client_timeout)
            else:
                self._writes_directly = self._http.version == HttpVersion11  # so it takes chunks
                await self._wait_for_change()

    async def _catch_up(self, client_timeout: float) -> None:
        data = self._buffer.read_from(self._offset)
        self._offset += len(data)
        async with asyncio.timeout(client_timeout):
            await self._response.write(data)
            await self._http.writer.drain()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
