"""The socket for workers of other hosts: CURVE over TCP, with a folder of allowed keys."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

import zmq
import zmq.asyncio
from zmq.auth import load_certificate
from zmq.auth.asyncio import AsyncioAuthenticator

from gateway.pool.link import Link
from gateway.pool.pool import Pool

log = logging.getLogger("slotpool")

_HEARTBEAT_MS = 1000
_SILENCE_MS = 5000


class _AllowedKeys:
    """The public keys in a folder. It is read at each handshake, so a new key needs no restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keys(self) -> set[bytes]:
        found = set()
        for path in self._folder.glob("*.key"):
            with suppress(OSError, ValueError):
                found.add(load_certificate(path)[0])
        return found

    async def callback(self, _domain: str, key: bytes) -> bool:
        allowed = key in await asyncio.to_thread(self.keys)
        if not allowed:
            log.warning("refused a worker whose key is not in %s", self._folder)
        return allowed


class RemoteListener:
    """The socket of --listen-workers. Making one raises ValueError if it cannot be opened."""

    def __init__(self, endpoint: str, key_file: str, allowed_folder: str, pool: Pool) -> None:
        if not (key_file and allowed_folder):
            raise ValueError(
                "it needs --key and --allowed-keys; `slotpool-worker --make-keys DIR` makes both"
            )
        allowed = _AllowedKeys(Path(allowed_folder))
        if not allowed.keys():
            raise ValueError(f"--allowed-keys {allowed_folder} holds no *.key file")
        try:
            _, secret = load_certificate(key_file)
        except OSError as error:
            raise ValueError(f"--key: {error}") from None
        if not secret:
            raise ValueError(f"--key {key_file} holds no secret key; give the *.key_secret file")
        self._authenticator = AsyncioAuthenticator(
            zmq.asyncio.Context.shadow(zmq.Context.instance())
        )
        self._authenticator.configure_curve_callback("*", allowed)
        self._authenticator.start()
        options: dict[int, int | bytes] = {
            zmq.CURVE_SERVER: 1,
            zmq.CURVE_SECRETKEY: secret,
            zmq.HEARTBEAT_IVL: _HEARTBEAT_MS,
            zmq.HEARTBEAT_TIMEOUT: _SILENCE_MS,
            zmq.IPV6: "[" in endpoint,
        }
        try:
            self._link = Link(f"tcp://{endpoint.removeprefix('tcp://')}", pool.receive, options)
        except zmq.ZMQError as error:
            self._authenticator.stop()
            raise ValueError(error.strerror) from None

    def close(self) -> None:
        self._link.close()
        self._authenticator.stop()
