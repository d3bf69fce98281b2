"""GET /readyz, on a router whose /health is 200 from the start."""

import shutil
import signal

from tests.server import Server, eventually

CONFIG = """
models-max = 2
ctx-size = 256

[[models]]
model = "{folder}/first.gguf"
load-on-startup = true
"""
LATER = """
[[models]]
model = "{folder}/later.gguf"
pin = true
"""


def test_a_router_is_ready_after_its_first_loads_and_stays_so(tiny_path, tmp_path):
    (config := tmp_path / "slotpool.toml").write_text(CONFIG.format(folder=tmp_path))
    for name in ("first", "later"):
        (tmp_path / f"{name}.gguf").write_text("not a model")
    with Server("--config", config) as server:
        assert server.get("/v1/models/first.gguf").ok["status"]["failed"]
        assert (server.get("/health").status, server.get("/readyz").status) == (200, 503)

        shutil.copy(tiny_path, tmp_path / "draft").rename(tmp_path / "first.gguf")
        eventually(lambda: server.get("/readyz").status == 200)  # with no request for the model
        assert server.get("/v1/models/first.gguf").ok["status"]["value"] == "loaded"

        config.write_text((CONFIG + LATER).format(folder=tmp_path))
        server.process.send_signal(signal.SIGUSR1)
        eventually(lambda: "later.gguf failed" in server.log)
        assert server.get("/readyz").status == 200
