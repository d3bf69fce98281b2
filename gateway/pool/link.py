"""The gateway's end of the socket. It reads whatever has arrived, and never waits for anyone."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import zmq

from gateway.pool.members import Peer
from protocol.codec import BadFrame, WrongVersion, decode_to_gateway, encode
from protocol.messages import Refusal, ToGateway, ToWorker

log = logging.getLogger("slotpool")

_FRAMES_A_TURN = 64  # then the clients get theirs
_EVENTS, _READABLE, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_MORE_FOLLOWS = int(zmq.SNDMORE)  # plain integers, as enum arithmetic is slow


class _Connection(NamedTuple):
    link: "Link"
    identity: bytes

    @property
    def remote(self) -> bool:
        return self.link.remote

    def send(self, message: ToWorker) -> bool:
        return self.link.send(self.identity, message)


class Link:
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
        frame = encode(message)
        try:
            self._socket.send(identity, _MORE_FOLLOWS)
            self._socket.send(frame)
        except zmq.ZMQError:
            return False
        finally:
            self._read_soon()  # the descriptor signals edges, and sending may have taken one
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
        for _ in range(_FRAMES_A_TURN):
            if socket.closed or not int(socket.getsockopt(_EVENTS)) & _READABLE:
                return
            peer, frame = _Connection(self, socket.recv()), socket.recv()
            while socket.getsockopt(_MORE):
                frame = socket.recv()[:0]  # we never send more parts, so this is malformed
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
