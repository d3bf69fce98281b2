"""Writes and reads the CURVE keys of the link between hosts, as ZeroMQ certificates."""

import os
import uuid
from pathlib import Path

from zmq.auth import create_certificates, load_certificate

from gateway.config.flags import SettingsError
from protocol.launch.spec import GatewayAddress

_METADATA = {"slotpool-format": "1"}


def make_keys(folder: Path) -> str:
    """Write keys for a gateway and a worker, and return how to use them. Never overwrite keys."""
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


def read_gateway_address(endpoint: str, key_file: str, gateway_key_file: str) -> GatewayAddress:
    """Build the gateway's address from --connect, --key and --gateway-key."""
    if not (endpoint and key_file and gateway_key_file):
        raise SettingsError(
            "give --connect, --key and --gateway-key; --make-keys DIR makes the keys"
        )
    address = endpoint.strip().removeprefix("tcp://").rstrip("/")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()) or "/" in host:
        raise SettingsError(f"--connect {endpoint}: write tcp://HOST:PORT")
    try:
        public, secret = load_certificate(key_file)
        gateway, _ = load_certificate(gateway_key_file)
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read a key: {error}") from None
    if not secret:
        raise SettingsError(f"--key {key_file} holds no secret key; give the *.key_secret file")
    return GatewayAddress(
        f"tcp://{address}", gateway.decode(), public.decode(), secret.decode(), uuid.uuid4().hex
    )
