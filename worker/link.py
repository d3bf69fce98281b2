"""A worker's end of the ZeroMQ connection to the gateway."""

import logging
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from protocol.codec import BadFrame, WrongVersion, decode_to_worker, encode
from protocol.launch.spec import GatewayAddress
from protocol.messages import (
    Draining,
    Heartbeat,
    Hello,
    Refusal,
    SetStreamInterval,
    TaskList,
    ToGateway,
    UnknownWorker,
)
from protocol.tasks import EVERY_TASK, Cancel, Task

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.25  # the longest wait for tasks, after which the launcher must hear from us
_HEARTBEAT_SECONDS = 1.0
_EVENTS = int(zmq.EVENTS)  # plain integers, as arithmetic on enums is slow
_READABLE = int(zmq.POLLIN)
_DONTWAIT = int(zmq.DONTWAIT)
_HANDSHAKE_TRIES = 3  # a heartbeat apart: a gateway that is going down also breaks one off
_GREETING_SECONDS = 2.0
_GREETING = b"\xff"  # what a ZeroMQ listener says first, whatever the keys


REFUSED = "refused by the gateway: "


class Refused(Exception):
    """The gateway will not take this worker, so trying again is useless."""

    def __init__(self, reason: str) -> None:
        super().__init__(REFUSED + reason)


class GatewayLink:
    """Sends results and heartbeats, receives tasks, and dials again after a lost connection.

    `on_alive` is called with every send and every poll, so also while the worker is idle.
    `before_send` raises if a frame must not leave.
    """

    def __init__(
        self,
        address: GatewayAddress,
        on_alive: Callable[[], None],
        before_send: Callable[[], None] = lambda: None,
    ) -> None:
        self._address = address
        self._on_alive = on_alive
        self._before_send = before_send
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        set_options(self._socket, address)
        self._monitor: zmq.Socket[bytes] = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self.gather_seconds = 0.0  # how long the gateway wants streams' tokens held for one frame
        self._connected = False
        self._broken_handshakes = 0
        self._warned = False
        self._next_heartbeat = 0.0

    def introduce(self, hello: Hello, make_heartbeat: Callable[[], Heartbeat] = Heartbeat) -> None:
        """Connect and send the `Hello`, which is sent again if the gateway forgets this worker."""
        self._hello = replace(hello, launcher=self._address.launcher)
        self._make_heartbeat = make_heartbeat
        self._socket.connect(self._address.endpoint)
        self.send(self._hello)

    def send(self, message: ToGateway) -> None:
        self._before_send()
        try:  # noqa: SIM105 (this runs every step)
            self._socket.send(encode(message), _DONTWAIT)
        except zmq.Again:  # ZeroMQ has given the connection up; the next heartbeat dials again
            pass
        self._on_alive()

    def receive(self, seconds: float = IDLE_SECONDS, wakeup_fd: int | None = None) -> list[Task]:
        """Return new tasks, waiting up to `seconds` or until the given descriptor is readable."""
        self._on_alive()
        now = time.monotonic()
        if now > self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            self._check_connection()
            if self._connected:
                self.send(self._make_heartbeat())
        if seconds:
            sources = [
                (source, _READABLE) for source in (self._socket, wakeup_fd) if source is not None
            ]
            zmq.zmq_poll(sources, math.ceil(1000 * min(seconds, IDLE_SECONDS)))
        tasks: list[Task] = []
        while int(self._socket.getsockopt(_EVENTS)) & _READABLE:
            tasks += self._handle_frame(self._socket.recv())
        return tasks

    def _handle_frame(self, frame: bytes) -> tuple[Task, ...]:
        """Act on a frame, and return the tasks that it brings."""
        try:
            message = decode_to_worker(frame)
        except WrongVersion as error:
            raise Refused(f"it speaks {error}") from None
        except BadFrame as error:
            log.warning("dropped a frame: %s", error)
            return ()
        match message:
            case TaskList():
                return message.tasks
            case SetStreamInterval():
                self.gather_seconds = message.seconds
                return ()
            case UnknownWorker():
                self.gather_seconds = 0.0
                self.send(self._hello)
                return (Cancel(EVERY_TASK),)
            case Draining():  # only launchers ask for it
                return ()
            case Refusal():
                raise Refused(message.reason)

    def _check_connection(self) -> None:
        broken = False
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise Refused("this worker's key is not among its --allowed-keys")
            succeeded = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            broken = not (succeeded or self._connected)
            self._connected = succeeded
            if succeeded:
                self._broken_handshakes = 0
                self._warned = False
        if broken and self._address.gateway_key:
            self._handle_broken_handshake()

    def _handle_broken_handshake(self) -> None:
        """Give up if the key is wrong, and otherwise dial again.

        A gateway with another key hangs up, and so does a proxy with no gateway behind it.
        """
        endpoint = self._address.endpoint
        self._broken_handshakes = self._broken_handshakes + 1 if _is_zmq_listener(endpoint) else 0
        if self._broken_handshakes >= _HANDSHAKE_TRIES:
            raise Refused("it breaks off the handshake, so --gateway-key is not its key")
        if not (self._broken_handshakes or self._warned):
            self._warned = True
            log.warning("no gateway's --listen-workers answers at %s; still trying", endpoint)
        # ZeroMQ never dials again after a reply in another protocol, such as a proxy's error page.
        if not self._monitor.poll(0):
            with suppress(zmq.ZMQError):
                self._socket.disconnect(endpoint)
            self._socket.connect(endpoint)


def _is_zmq_listener(endpoint: str) -> bool:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _GREETING_SECONDS) as probe:
            return probe.recv(1) == _GREETING
    except OSError:
        return False


def set_options(dealer: zmq.Socket[Any], address: GatewayAddress) -> None:
    """Set up a socket for the gateway: unbounded queues, and CURVE if it has a key."""
    options: dict[int, int | bytes] = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.LINGER: 0}
    if address.gateway_key:
        options |= {
            zmq.CURVE_SERVERKEY: address.gateway_key.encode(),
            zmq.CURVE_PUBLICKEY: address.public_key.encode(),
            zmq.CURVE_SECRETKEY: address.secret_key.encode(),
            zmq.IPV6: "[" in address.endpoint,
            zmq.CONNECT_TIMEOUT: 3000,
            # Without heartbeats, a connection across a partition would stay open for hours.
            zmq.HEARTBEAT_IVL: 1000,
            zmq.HEARTBEAT_TIMEOUT: 10_000,
        }
    for option, value in options.items():
        dealer.setsockopt(option, value)
