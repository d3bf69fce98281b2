"""The committed deployment files, and the programs that read them."""

import socket
import subprocess
from pathlib import Path

import yaml

from tests.server import PATIENCE, eventually

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "slotpool"


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def localised(name, folder, replacements=None):
    """A copy of a file of deploy/, with this machine's addresses and paths in it."""
    text = (DEPLOY / name).read_text()
    for old, new in (replacements or {}).items():
        assert old in text, f"{name} no longer has {old!r}"
        text = text.replace(old, str(new))
    copy = folder / Path(name).name
    copy.write_text(text)
    return copy


def wait_for_port(command, port):
    def listens():
        assert command.process.poll() is None, command.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens)


def rendered_chart(*options):
    text = output_of("helm", "template", "slotpool", CHART, *options)
    return list(filter(None, yaml.safe_load_all(text)))


def container_of(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container
