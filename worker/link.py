"""A worker's end of the socket."""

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

IDLE_SECONDS = 0.25  # then the launcher is told that the loop still turns
_PULSE_SECONDS = 1.0
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)  # enum arithmetic is slow
_AT_ONCE = int(zmq.DONTWAIT)
_HANDSHAKE_TRIES = 3  # a pulse apart: a gateway that is going down also breaks one off
_GREETING_SECONDS = 2.0
_GREETING = b"\xff"  # what a ZeroMQ listener says first, whatever the keys


REFUSED = "refused by the gateway: "


class Refused(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(REFUSED + reason)


class GatewayLink:
    def __init__(
        self,
        route: GatewayAddress,
        on_turn: Callable[[], None],
        before_send: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_turn` is called with each frame sent or looked for, which goes on when idle.

        `before_send` raises if the frame must not leave.
        """
        self._route, self._on_turn, self._before_send = route, on_turn, before_send
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        set_options(self._socket, route)
        self._monitor: zmq.Socket[bytes] = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self.gather_seconds = 0.0
        """For which the gateway wants streams' tokens gathered."""
        self._connected = False
        self._broken_handshakes = 0
        self._warned = False
        self._next_pulse = 0.0

    def introduce(self, hello: Hello, pulse: Callable[[], Heartbeat] = Heartbeat) -> None:
        self._hello, self._pulse = replace(hello, launcher=self._route.launcher), pulse
        self._socket.connect(self._route.endpoint)
        self.send(self._hello)

    def send(self, message: ToGateway) -> None:
        self._before_send()
        try:  # noqa: SIM105 (this runs every step)
            self._socket.send(encode(message), _AT_ONCE)
        except zmq.Again:  # ZeroMQ has given the connection up; the next pulse dials again
            pass
        self._on_turn()

    def receive(self, seconds: float = IDLE_SECONDS, bell: int | None = None) -> list[Task]:
        """Wait so long for tasks, or until the file descriptor `bell` is readable."""
        self._on_turn()
        if (now := time.monotonic()) > self._next_pulse:
            self._next_pulse = now + _PULSE_SECONDS
            self._watch_connection()
            if self._connected:
                self.send(self._pulse())
        if seconds:
            sources = [(source, _READABLE) for source in (self._socket, bell) if source is not None]
            zmq.zmq_poll(sources, math.ceil(1000 * min(seconds, IDLE_SECONDS)))
        tasks: list[Task] = []
        while int(self._socket.getsockopt(_EVENTS)) & _READABLE:
            tasks += self._tasks_in(self._socket.recv())
        return tasks

    def _tasks_in(self, frame: bytes) -> tuple[Task, ...]:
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

    def _watch_connection(self) -> None:
        broken = False
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise Refused("this worker's key is not among its --allowed-keys")
            succeeded = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            broken, self._connected = not (succeeded or self._connected), succeeded
            if succeeded:
                self._broken_handshakes, self._warned = 0, False
        if broken and self._route.gateway_key:
            self._after_broken_handshake()

    def _after_broken_handshake(self) -> None:
        """A gateway with another key hangs up, and so does a proxy with no gateway behind it."""
        endpoint = self._route.endpoint
        self._broken_handshakes = self._broken_handshakes + 1 if _greets(endpoint) else 0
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


def _greets(endpoint: str) -> bool:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _GREETING_SECONDS) as probe:
            return probe.recv(1) == _GREETING
    except OSError:
        return False


def set_options(dealer: zmq.Socket[Any], route: GatewayAddress) -> None:
    options: dict[int, int | bytes] = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.LINGER: 0}
    if route.gateway_key:
        options |= {
            zmq.CURVE_SERVERKEY: route.gateway_key.encode(),
            zmq.CURVE_PUBLICKEY: route.public_key.encode(),
            zmq.CURVE_SECRETKEY: route.secret_key.encode(),
            zmq.IPV6: "[" in route.endpoint,
            zmq.CONNECT_TIMEOUT: 3000,
            # Without heartbeats, a connection across a partition would stay open for hours.
            zmq.HEARTBEAT_IVL: 1000,
            zmq.HEARTBEAT_TIMEOUT: 10_000,
        }
    for option, value in options.items():
        dealer.setsockopt(option, value)
