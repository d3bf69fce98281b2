"""The gateway's ZeroMQ socket. It reads whatever has arrived, and never waits for a worker."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import zmq

from gateway.pool.worker import Peer
from protocol.codec import BadFrame, WrongVersion, decode_to_gateway, encode
from protocol.messages import Refusal, ToGateway, ToWorker

log = logging.getLogger("slotpool")

_MAX_FRAMES = 64  # that are read in a row, before the event loop serves the clients
# These are plain integers, as arithmetic on pyzmq's enums is slow.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
_MORE = int(zmq.RCVMORE)
_MORE_FOLLOWS = int(zmq.SNDMORE)


class _Connection(NamedTuple):
    link: "Link"
    identity: bytes

    @property
    def remote(self) -> bool:
        return self.link.remote

    def send(self, message: ToWorker) -> bool:
        return self.link.send(self.identity, message)


class Link:
    """A bound ROUTER socket on the event loop. It calls `receive` with each decoded frame."""

    def __init__(
        self,
        endpoint: str,
        receive: Callable[[Peer, ToGateway], None],
        options: Mapping[int, int | bytes] | None = None,
    ) -> None:
        self.remote = endpoint.startswith("tcp:")
        self._receive = receive
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        # At a high-water mark a ROUTER drops frames in silence. Admission bounds memory instead.
        always = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.LINGER: 0, zmq.ROUTER_MANDATORY: 1}
        for option, value in (*always.items(), *(options or {}).items()):
            self._socket.setsockopt(option, value)
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError:
            self._socket.close()
            raise
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._read_is_due = False
        self._read_soon()

    def send(self, identity: bytes, message: ToWorker) -> bool:
        """Send a message to one process. Return False if its connection is gone."""
        frame = encode(message)
        try:
            self._socket.send(identity, _MORE_FOLLOWS)
            self._socket.send(frame)
        except zmq.ZMQError:
            return False
        finally:
            self._read_soon()  # the descriptor is edge-triggered, and a send can use up an edge
        return True

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _read_soon(self) -> None:
        if not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._read_is_due = False
        socket = self._socket
        for _ in range(_MAX_FRAMES):
            if socket.closed or not int(socket.getsockopt(_EVENTS)) & _READABLE:
                return
            peer = _Connection(self, socket.recv())
            frame = socket.recv()
            while socket.getsockopt(_MORE):
                socket.recv()
                frame = b""  # a worker never sends more parts, so let the decoder refuse it
            self._deliver(peer, frame)
        self._read_soon()

    def _deliver(self, peer: _Connection, frame: bytes) -> None:
        try:
            self._receive(peer, decode_to_gateway(frame))
        except WrongVersion as error:
            log.warning("refused a worker that speaks %s", error)
            peer.send(Refusal(str(error)))
        except BadFrame as error:
            log.warning("dropped a frame: %s", error)
        except Exception:
            log.exception("could not handle a worker's frame")
