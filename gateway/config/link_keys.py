"""Key files for the link between hosts, in ZeroMQ's certificate format."""

import os
import uuid
from pathlib import Path

from zmq.auth import create_certificates, load_certificate

from gateway.config.flags import SettingsError
from protocol.launch.spec import GatewayAddress

_METADATA = {"slotpool-format": "1"}


def make_keys(folder: Path) -> str:
    """Returns how to use them. Keys that are already there are never overwritten."""
    allowed = folder / "allowed"
    if existing := [*folder.glob("*.key*"), *allowed.glob("*.key")]:
        raise SettingsError(f"--make-keys: {existing[0]} already exists; choose another folder")
    mask = os.umask(0o077)
    try:
        allowed.mkdir(parents=True, exist_ok=True)
        for name in ("gateway", "worker"):
            create_certificates(folder, name, _METADATA)
        (folder / "worker.key").rename(allowed / "worker.key")
    except OSError as error:
        raise SettingsError(f"--make-keys {folder}: {error.strerror}") from None
    finally:
        os.umask(mask)
    return (
        f"The gateway takes:  --key {folder / 'gateway.key_secret'} --allowed-keys {allowed}\n"
        f"Each worker takes:  --key {folder / 'worker.key_secret'}"
        f" --gateway-key {folder / 'gateway.key'}"
    )


def read_route(endpoint: str, key_file: str, gateway_key_file: str) -> GatewayAddress:
    if not (endpoint and key_file and gateway_key_file):
        raise SettingsError(
            "give --connect, --key and --gateway-key; --make-keys DIR makes the keys"
        )
    address = endpoint.strip().removeprefix("tcp://").rstrip("/")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()) or "/" in host:
        raise SettingsError(f"--connect {endpoint}: write tcp://HOST:PORT")
    try:
        (public, secret), (gateway, _) = (
            load_certificate(key_file),
            load_certificate(gateway_key_file),
        )
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read a key: {error}") from None
    if not secret:
        raise SettingsError(f"--key {key_file} holds no secret key; give the *.key_secret file")
    return GatewayAddress(
        f"tcp://{address}", gateway.decode(), public.decode(), secret.decode(), uuid.uuid4().hex
    )
