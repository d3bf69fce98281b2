"""A real server whose workers can be given the faults in hooks/sitecustomize.py."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.server import Server, eventually, literal

TEXT = "Größe: 🦩 鷲, and the end of the tale. 0123456789"
FORCED = {"prompt": "Go", "grammar": literal(TEXT), "stream": True}


def with_faults(folder):
    """The environment of a command whose workers look for their faults in this folder."""
    paths = [str(Path(__file__).parent / "hooks"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "TEST_FAULTS": str(folder)}


class FaultyServer(Server):
    def __init__(self, *flags, faults=None, env=None, **options):
        self._folder = tempfile.TemporaryDirectory()
        for name, value in (faults or {}).items():
            self.arm(name, value)
        super().__init__(*flags, env=with_faults(self._folder.name) | (env or {}), **options)

    def arm(self, name, value=""):
        draft = Path(self._folder.name, "draft")
        draft.write_text(str(value))
        draft.rename(draft.with_name(name))

    @property
    def armed(self):
        return {path.name for path in Path(self._folder.name).iterdir()}

    def disarm(self, name):
        Path(self._folder.name, name).unlink(missing_ok=True)

    @contextmanager
    def fault(self, name, value=""):
        self.arm(name, value)
        try:
            yield
        finally:
            self.disarm(name)

    def begun(self, route="/completion", **fields):
        """A stream of TEXT, with its first event. Hold it with the fault `hold-at`."""
        stream = self.open(route, **FORCED | fields)
        return next(stream), stream

    def wait_for_workers(self):
        eventually(lambda: all(worker["state"] == "ready" for worker in self.workers))

    def signal_busy_worker(self, number):
        [slot] = self.busy_slots
        os.kill(self.workers[slot["worker"]]["pid"], number)
        return slot["worker"]


def assert_whole(first, rest):
    *partials, final = first, *rest
    assert "".join(partial["content"] for partial in partials) == TEXT
    assert (final["stop_type"], final["tokens_predicted"]) == (
        "eos",
        sum(len(p["tokens"]) for p in partials),
    )
