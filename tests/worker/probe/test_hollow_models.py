"""Real models' shapes on simulated cards, as llama.cpp measures them. Nothing is loaded."""

import os
from functools import cache
from unittest.mock import patch

import pytest

from bench.hollow_model import write_hollow_model
from bench.shapes import SHAPES
from gateway.control.launcher.probes import arrange_models
from protocol.launch.facts import Gpu, LaunchError, ModelFiles
from protocol.launch.layout import HOST, MIB, Demand, Machine
from protocol.launch.model import LoadMode, ModelSettings, SplitMode
from tests.simgpu.device import CARDS, SimulatedGpus
from worker.models.header import read_header

RAM = 128 * 2**30
# Each worker's number of GPUs. With + it spills to the CPU, and - is a refusal.
WANTED = """
                  8    24   2x24   4x24      24+12  80   8x80
    llama-8b      1+   1    1,1    1,1,1,1   1,1    1    1,1,1,1,1,1,1,1
    llama-70b     1+   1+   2      2,2       2+     1    1,1,1,1,1,1,1,1
    gpt-oss-120b  1+   1+   2+     3         2+     1    1,1,1,1,1,1,1,1
    gemma3-27b    1+   1    1,1    1,1,1,1   1      1    1,1,1,1,1,1,1,1
    qwen3.5-27b   1+   1    1,1    1,1,1,1   1      1    1,1,1,1,1,1,1,1
    deepseek-v3   -    -    -      -         -      -    5
"""
_HEADS, *_ROWS = map(str.split, WANTED.strip().splitlines())
CASES = [(row[0], *case) for row in _ROWS for case in zip(_HEADS, row[1:], strict=True)]


@pytest.fixture(scope="module")
def files_of(tmp_path_factory):
    @cache
    def written(name):
        path = write_hollow_model(tmp_path_factory.mktemp(name) / "model.gguf", SHAPES[name])
        return ModelFiles(str(path), read_header(path))

    return written


async def workers_of(files, mib, **flags):
    """Checks that each holds the whole model, and leaves its margin on every card."""
    gpus = [Gpu(f"CUDA{n}", free=own * MIB, selector=str(n)) for n, own in enumerate(mib)]
    demand = Demand(ModelSettings(model=files.path, **flags), files)
    with patch.dict(os.environ, SimulatedGpus(mib, computes=False).environment):
        [layouts] = (await arrange_models([demand], Machine(tuple(gpus), RAM), ())).workers
    for layout in layouts:
        assert sum(used.weights for used in layout.measured) >= files.header.weights_bytes
        assert all(layout.usage[gpu.name].own <= gpu.free - 1024 * MIB for gpu in layout.gpus)
    return layouts


@pytest.mark.parametrize(("name", "cards", "wanted"), CASES)
async def test_each_model_fits_each_set_of_cards_or_is_refused(files_of, name, cards, wanted):
    if wanted == "-":
        with pytest.raises(LaunchError, match=r"needs [\d,]+ MiB of RAM.*131,072 MiB are free"):
            await workers_of(files_of(name), CARDS[cards])
        return
    layouts = await workers_of(files_of(name), CARDS[cards])
    assert ",".join(f"{len(each.gpus)}{'+' * each.offload.spills}" for each in layouts) == wanted
    for layout in layouts:
        if layout.offload.spills:
            assert all(gpu.free - layout.usage[gpu.name].own < 1700 * MIB for gpu in layout.gpus)
            assert (layout.usage[HOST].cache == 0) == (name == "gpt-oss-120b")
        else:
            assert layout.sizes.n_ctx >= 16384


async def test_recurrent_states_are_counted(files_of):
    [layout] = await workers_of(files_of("qwen3.5-27b"), CARDS["24"], n_slots=16)
    states = layout.usage["CUDA0"].cache - 64 * 1024 * layout.sizes.n_ctx_total
    n_states = 16 + 1  # the scratch sequence has one too
    assert (layout.offload.spills, round(states / n_states / MIB)) == (False, 150)


async def test_unequal_layers_are_dealt_by_their_bytes(files_of):
    [layout] = await workers_of(files_of("deepseek-v3"), (80500,) * 5)
    assert (layout.offload.spills, layout.offload.shares[0]) == (False, 14)


async def test_an_8b_uses_an_80_gb_card(files_of):
    [layout] = await workers_of(files_of("llama-8b"), CARDS["80"])
    assert layout.sizes.n_slots >= 32
    assert layout.usage["CUDA0"].own > 79_000 * MIB


@pytest.mark.parametrize("name", ["qwen3.5-27b", "gemma3-27b"])
async def test_checkpoints_get_room_on_a_large_card_and_take_none_from_a_small_one(files_of, name):
    [large] = await workers_of(files_of(name), CARDS["80"])
    assert large.sizes.n_snapshots == 2 * large.sizes.n_slots >= 32
    [small] = await workers_of(files_of(name), CARDS["24"])
    assert small.sizes.n_snapshots == 0


async def test_experts_on_the_cpu_get_long_passes_and_pinned_memory_if_the_ram_allows(files_of):
    files = files_of("gpt-oss-120b")
    for flags in ({}, {"cpu_moe": True}):
        [layout] = await workers_of(files, CARDS["24"], **flags)
        assert layout.sizes.n_batch >= layout.sizes.n_ubatch >= 2048
        assert (layout.offload.pinned, layout.usage[HOST].mapped) == (True, 0)
    [told] = await workers_of(files, CARDS["24"], n_ubatch=256, load_mode=LoadMode.MMAP)
    assert (told.sizes.n_ubatch, told.offload.pinned) == (256, False)


async def test_split_tensors_take_all_cards_unless_llama_cpp_refuses_the_model(files_of):
    [layout] = await workers_of(files_of("llama-8b"), CARDS["2x24"], split_mode=SplitMode.TENSOR)
    assert len(layout.gpus) == 2
    with pytest.raises(LaunchError, match="not implemented for architecture 'deepseek2'"):
        await workers_of(files_of("deepseek-v3"), CARDS["8x80"], split_mode=SplitMode.TENSOR)
