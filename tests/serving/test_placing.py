"""What the command chooses with no flags, and with those for cores and devices."""

import os
import re
from dataclasses import replace

import psutil
import pytest

from bench.hollow_model import write_hollow_model
from bench.shapes import SHAPES
from tests.dying.test_reload import reload
from tests.server import BIN, EXACT, Command, Server, eventually
from tests.simgpu.device import SimulatedGpus
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def thin(tmp_path_factory):
    return write_hollow_model(tmp_path_factory.mktemp("thin") / "thin.gguf", SHAPES["thin-8b"])


def checked(*flags, env=None, command="slotpool"):
    """The weights, cache and buffers of each device in the table, and all that was printed."""
    with Command(BIN / command, "--check", *flags, env=env) as run:
        assert run.wait() == 0, run.log
        rows = re.findall(r"(CUDA\d|CPU)((?: +[\d,]+){3})", run.log)
        return {name: [int(n.replace(",", "")) for n in own.split()] for name, own in rows}, run.log


@pytest.mark.parametrize("command", ["slotpool", "slotpool-worker"])
def test_check_prints_the_choice_of_a_model_too_large_to_load_here(tmp_path, command):
    path = write_hollow_model(tmp_path / "70b.gguf", SHAPES["llama-70b"])
    env = SimulatedGpus((23500, 23500), computes=False).environment
    rows, log = checked("-m", path, "--jinja", env=env, command=command)
    assert list(rows) == ["CUDA0", "CUDA1", "CPU"]
    assert re.search(r"model +worker +device +weights +cache +buffers +left +slots +context", log)
    assert "ready" not in log and "changing nothing here: --jinja" in log


def test_the_measure_is_what_a_load_takes(thin):
    """The cards give no byte more than they have, and this leaves them a small margin."""
    env = SimulatedGpus((3000, 2000), computes=False).environment
    flags = "-m", thin, "--gpus-per-worker", 2, "--fit-target", 80
    rows, _ = checked(*flags, env=env)
    with Server(*flags, env=env) as server:
        assert server.complete(list(range(300, 1500))).ok["tokens_predicted"] == 16
        assert "trying again" not in server.log
        used = eventually(lambda: server.metric("slotpool_worker_device_memory_used_bytes")) / 2**20
    assert 4600 < sum(rows["CUDA0"] + rows["CUDA1"]) == pytest.approx(used, abs=80)


def test_a_draft_model_and_adapters_are_counted(thin, tmp_path):
    env, flags = SimulatedGpus((4000, 4000), computes=False).environment, ("-m", thin, "-c", 4096)
    alone = checked(*flags, "--gpus", 0, env=env)[0]["CUDA0"]
    assert checked(*flags, "--gpus", 0, "-md", thin, env=env)[0]["CUDA0"][1] == 2 * alone[1]
    rows, _ = checked(*flags, "-dev", "CUDA0", "-md", thin, "-devd", "CUDA1", env=env)
    assert (rows["CUDA0"], rows["CUDA1"][:2]) == (alone, alone[:2])
    adapted, _ = checked(*flags, "--gpus", 0, *["--lora", thin] * 2, env=env)
    assert adapted["CUDA0"][0] == pytest.approx(3 * alone[0], abs=2)


def test_a_load_that_runs_out_of_memory_is_tried_again_smaller(thin):
    env = SimulatedGpus((6000, 6000), computes=False, hidden_mib=1500).environment
    with Server("-m", thin, env=env) as server:
        assert "ran out of memory as it loaded" in server.log
        assert len(server.workers) == 2
        assert 24_000 < server.get("/props").ok["default_generation_settings"]["n_ctx"] < 36_000
        assert server.complete().ok["tokens_predicted"] == 16


def test_a_load_that_the_flags_keep_from_shrinking_says_why_it_failed(thin):
    env = SimulatedGpus((6000,), computes=False, hidden_mib=3000).environment
    with Server("-m", thin, "-c", 32768, "-ngl", 99, env=env, wait=False) as server:
        assert server.wait() == 1
        assert re.search("slotpool: .*failed to allocate", server.log)


def test_unequal_cards_serve_together_with_their_own_slots(thin):
    with Server("-m", thin, env=SimulatedGpus((4000, 10000), computes=False).environment) as server:
        slots = server.get("/slots").ok
        assert [slot["id"] for slot in slots] == list(range(12))
        assert sorted(sum(slot["worker"] == n for slot in slots) for n in (0, 1)) == [4, 8]
        assert [server.complete(id_slot=n).ok["id_slot"] for n in (0, 5, 11)] == [0, 5, 11]
        assert "0 to 11" in server.complete(id_slot=12).error()["message"]


def test_weights_that_spill_give_the_same_tokens(tiny_path):
    def reply(*flags, env=None):
        with Server("-m", tiny_path, *EXACT, *flags, env=env) as server:
            return server.complete(return_tokens=True).ok["tokens"], server.log

    flags = "-c", 65536 * 8, "-np", 8, "-b", 16, "--fit-target", 0
    tokens, log = reply(*flags, env=SimulatedGpus((200,)).environment)
    assert "1 of its 2 layers run on the CPU" in log
    assert tokens == reply("-ngl", 0, "-c", 256)[0]
    env = SimulatedGpus((4096, 4096)).environment
    assert tokens == reply("-ncffn", 1, "-c", 256, "--numa", "distribute", env=env)[0]
    drafted = "-dev", "CUDA1", "-md", tiny_path, "-devd", "CUDA0"
    assert tokens == reply(*drafted, "-c", 256, env=env)[0]


@pytest.mark.parametrize(
    ("backend", "variable", "inherited"),
    [
        ("ROCm", "HIP_VISIBLE_DEVICES", {}),
        ("ROCm", "HIP_VISIBLE_DEVICES", {"CUDA_VISIBLE_DEVICES": "0,1,2"}),
        ("Vulkan", "GGML_VK_VISIBLE_DEVICES", {}),
    ],
)
def test_other_makers_cards_each_get_a_worker_that_sees_it_alone(
    tiny_path, backend, variable, inherited
):
    cards = SimulatedGpus((4096,) * (3 + bool(inherited)), backend=backend, n_integrated=1)
    with Server("-m", tiny_path, "-c", 256, env=cards.environment | inherited) as server:
        workers = server.workers
        assert [worker["device"] for worker in workers] == [f"{backend}1", f"{backend}2"]
        assert [psutil.Process(w["pid"]).environ()[variable] for w in workers] == ["1", "2"]
        assert server.complete().ok["tokens_predicted"] == 16


def test_a_mask_and_a_priority_reach_the_worker(tiny_path):
    cpu = max(os.sched_getaffinity(0))
    flags = "-C", hex(1 << cpu), "--prio", -1, "--cpu-strict", 1, "--prio-batch", 2
    with Server("-m", tiny_path, "-c", 256, "-ngl", 0, *flags) as server:
        worker = psutil.Process(server.workers[0]["pid"])
        assert (worker.cpu_affinity(), worker.nice()) == ([cpu], max(5, os.nice(0)))


def test_a_context_beyond_the_training_is_capped_with_a_warning(tmp_path):
    _, log = checked("-m", tiny_model(tmp_path / "m.gguf", n_ctx_train=8192), "-c", 16384)
    assert "the model was trained for 8192" in log


def test_a_missing_folder_for_slot_files_is_made(tiny_path, tmp_path):
    with Server("-m", tiny_path, "-c", 256, "--slot-save-path", tmp_path / "a" / "b") as server:
        server.post("/slots/0?action=save", filename="one").ok
    assert (tmp_path / "a" / "b" / "one").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            ["--gpus", 0, "-ot", "ffn=CUDA1"],
            "--override-tensor names CUDA1; choose from CUDA0, CPU",
        ),
        (["-sm", "row"], "does not support split buffers"),
        (["-sm", "tensor", "-fa", "off"], "needs flash attention"),
    ],
)
def test_check_refuses_what_could_not_load(thin, flags, words):
    env = SimulatedGpus((4000, 4000), computes=False).environment
    with Command(BIN / "slotpool", "--check", "-m", thin, *flags, env=env) as run:
        assert (run.wait(), words in run.log) == (1, True), run.log


def test_a_reload_never_moves_weights_to_the_cpu(tmp_path):
    path = write_hollow_model(tmp_path / "m.gguf", SHAPES["thin-8b"])
    with Server("-m", path, env=SimulatedGpus((3000,), computes=False).environment) as server:
        write_hollow_model(tmp_path / "new", replace(SHAPES["thin-8b"], n_ff=32768)).replace(path)
        eventually(reload(server, "does not fit the GPUs beside a context"))
        assert server.complete().ok["tokens_predicted"] == 16
