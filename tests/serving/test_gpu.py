"""What is particular to GPUs, on simulated ones. Other files run there through `device`."""

import pytest

from tests.server import BIN, EXACT, Command, Server, eventually
from tests.serving.test_shortcuts import run, text
from tests.simgpu.device import SimulatedGpus

SAMPLED = [
    {"temperature": 0},
    {"temperature": 1.2, "seed": 1},
    {"temperature": 1.2, "seed": 2, "presence_penalty": 1.5, "ignore_eos": True},
    {"temperature": 1.2, "seed": 3, "presence_penalty": 30, "repeat_last_n": -1, "top_k": 100},
    {"temperature": 1.2, "seed": 4, "logit_bias": [[7, 12.0], [9, False]]},
    {"temperature": 1.2, "seed": 5, "top_k": 0},
    {"temperature": 1.2, "seed": 6, "xtc_probability": 0.5, "typical_p": 0.9},
    {"temperature": 1.2, "seed": 7, "json_schema": {"type": "string", "minLength": 200}},
]


def test_seeded_replies_are_the_same_on_a_cpu_a_gpu_and_a_pair_of_them(tiny_path):
    def replies(*flags, env=None):
        with Server("-m", tiny_path, "-np", 8, "-c", 4096, *EXACT, *flags, env=env) as server:
            body = {"prompt": "Go", "n_predict": 80, "return_tokens": True}
            streams = [server.open("/completion", **body | fields) for fields in SAMPLED]
            return server.workers[0]["device"], [stream.reply().ok["tokens"] for stream in streams]

    _, wanted = replies("-ngl", 0)
    pair = SimulatedGpus(mib=(4096, 4096)).environment
    assert replies("--gpus", 1, "-kvu", env=pair) == ("CUDA1", wanted)
    assert replies("--gpus-per-worker", 2, env=pair) == ("CUDA0,CUDA1", wanted)
    assert replies("--gpus", 0, "-ngl", 1, env=pair) == ("CUDA0", wanted)


@pytest.mark.parametrize("kv_rows", [True, False], ids=["a recent card", "one before Turing"])
def test_displaced_conversations_stay_on_a_card_that_can_pass_over_them(tiny_path, kv_rows):
    env = SimulatedGpus(kv_rows=kv_rows).environment
    with Server("-m", tiny_path, "-np", 2, "-c", 4096, env=env) as server:
        chats = [[*text(0, 500), n, *text(n, 299)] for n in range(1, 6)]
        for chat in chats:
            run(server, chat, n_predict=1, n_probs=0)
        again = [run(server, [*chat, 1], n_predict=1, n_probs=0) for chat in chats]
        assert [reply["timings"]["cache_n"] for reply in again] == [800] * 5
        assert (server.metric("slotpool_cache_tier_hits_total", tier="host") == 0) == kv_rows
        assert (
            eventually(lambda: server.metric("slotpool_worker_device_memory_limit_bytes")) == 2**32
        )
        assert server.metric("slotpool_worker_kv_free_cells") == 4096 - (
            500 + 5 * 301 if kv_rows else 2 * 801
        )


def test_a_back_end_that_does_not_load_is_named(tiny_path, tmp_path):
    env = {"GGML_BACKEND_PATH": str(tmp_path / "absent.so")}
    with Command(BIN / "slotpool", "-m", tiny_path, "--port", 0, env=env) as command:
        assert command.wait() == 1
        assert f"GGML_BACKEND_PATH names {tmp_path}/absent.so" in command.log
        assert "Traceback" not in command.log
