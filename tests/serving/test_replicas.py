"""Replicas that follow the load, on simulated cards that each hold one worker."""

from tests.server import Server, eventually
from tests.simgpu.cards import Card
from tests.simgpu.device import SimulatedGpus


def test_a_busy_model_spreads_and_gives_a_card_back_with_no_stream_cut(tiny_path, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.gguf").symlink_to(tiny_path)
    env = SimulatedGpus((1500, 1500), card=Card(graph_us=20_000)).environment | {
        "LLAMA_CACHE": str(tmp_path)
    }
    with Server("--models-dir", tmp_path, "-np", 1, "-c", 8192, env=env) as server:

        def placed():
            return sorted(
                (w["model"], w["device"]) for w in server.workers if w["state"] == "ready"
            )

        endless = {"model": "a", "prompt": "Go", "ignore_eos": True, "stream": True}
        streams = [server.open("/completion", **endless) for _ in range(2)]
        eventually(lambda: placed() == [("a", "CUDA0"), ("a", "CUDA1")])
        assert all(map(next, streams))
        assert server.complete(model="b").ok["tokens_predicted"] == 16
        assert server.metric("slotpool_pauses_total", model="a") == 1
        assert server.metric("slotpool_failovers_total", model="a") == 0
        assert server.metric("slotpool_requests_total", model="a") == 0
        assert server.metric("slotpool_model_loads_total", model="a") == 1
        for stream in streams:
            stream.close()


def test_models_that_are_kept_to_one_worker_take_whichever_card_is_free(tiny_path, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.gguf").symlink_to(tiny_path)
    env = SimulatedGpus((1500, 1500)).environment | {"LLAMA_CACHE": str(tmp_path)}
    flags = "--workers", 1, "-c", 8192, "--load-on-startup"
    with Server("--models-dir", tmp_path, *flags, env=env) as server:
        assert sorted(worker["device"] for worker in server.workers) == ["CUDA0", "CUDA1"]
