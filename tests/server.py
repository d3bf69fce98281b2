"""A real slotpool in its own processes, and a small client for it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.patches import with_costs

BIN = Path(sys.executable).parent
PATIENCE = 180  # seconds; only a failing test waits this long
# For a test that needs unsure drafts to pay, whatever a busy machine makes of the timings at load.
CHEAP_DRAFTS = with_costs([(1, 0.005), (512, 0.05)])
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")  # rounding stays far below any real fault


def eventually(condition, patience=PATIENCE):
    """Wait for a truthy value, and return it."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def literal(text):
    """A GBNF grammar that forces exactly this output."""
    return "root ::= " + json.dumps(text, ensure_ascii=False)


def user(content):
    return {"role": "user", "content": content}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def ok(self):
        assert self.status == 200, self.raw[:500]
        return json.loads(self.raw)

    @property
    def events(self):
        assert self.status == 200, self.raw[:500]
        return list(_events(self.raw.split(b"\n")))

    def error(self, status=400):
        assert self.status == status, self.raw[:500]
        return json.loads(self.raw)["error"]


class Stream:
    """A request whose reply is read piece by piece, or never."""

    def __init__(self, connection):
        self._connection = connection
        self._events = None

    def __iter__(self):
        return self

    def __next__(self):
        if self._events is None:
            response = self._connection.getresponse()
            assert response.status == 200, response.read()
            self._events = _events(response)
        return next(self._events)

    def reply(self):
        response = self._connection.getresponse()
        return Reply(response.status, response.headers, response.read())

    def close(self):
        if self._connection.sock:
            with suppress(OSError):
                self._connection.sock.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def _events(lines):
    for line in lines:
        if line.startswith(b"data: ") and line.strip() != b"data: [DONE]":
            yield json.loads(line[6:])


class Command:
    """One of our commands, with its output in `log`."""

    def __init__(self, *command, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
        self._state = tempfile.TemporaryDirectory()  # so that each has a store of its own
        inherited["XDG_STATE_HOME"] = self._state.name
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=self._log,
            env=inherited | (env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def children(self):
        return [child.pid for child in psutil.Process(self.process.pid).children()]

    def wait(self):
        return self.process.wait(PATIENCE)

    def stop(self):
        while self.process.poll() is None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)


class Server(Command):
    """Each worker gets one thread, so that tests keep their pace on a busy machine."""

    def __init__(self, *flags, port=None, wait=True, headers=None, within=(), **options):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = headers or {}
        command = *within, BIN / "slotpool", "--port", self.port, "-t", 1
        super().__init__(*command, *flags, **options)
        try:
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def wait_until_ready(self):
        def announced():
            assert self.process.poll() is None, self.log
            return "slotpool is ready" in self.log

        eventually(announced, 600)  # the first start downloads and converts
        if re.search(f"ready at {self.url}\\.", self.log):
            eventually(lambda: all(worker["state"] == "ready" for worker in self.workers))

    def begin(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, body, self.headers if headers is None else headers)
        return Stream(connection)

    def send(self, method, path, body=None, headers=None):
        stream = self.begin(method, path, body, headers)
        try:
            return stream.reply()
        finally:
            stream.close()

    def get(self, path):
        return self.send("GET", path)

    def post(self, path, **fields):
        return self.send("POST", path, json.dumps(fields))

    def open(self, path, **fields):
        """Send a request, and leave its reply to be read."""
        return self.begin("POST", path, json.dumps(fields))

    def complete(self, prompt="The river", **fields):
        return self.post(
            "/completion", **{"prompt": prompt, "n_predict": 16, "temperature": 0} | fields
        )

    def chat(self, content="Name a fruit.", **fields):
        base = {"messages": [user(content)], "max_tokens": 16, "temperature": 0}
        return self.post("/v1/chat/completions", **base | fields)

    @property
    def workers(self):
        return self.get("/workers").ok

    @property
    def busy_slots(self):
        return [slot for slot in self.get("/slots").ok if slot["is_processing"]]

    def samples(self, name):
        families = text_string_to_metric_families(self.get("/metrics").raw.decode())
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(s.value for s in self.samples(name) if labels.items() <= s.labels.items())
