from dataclasses import replace

import pytest

from worker.launcher.facts import LaunchError, ModelFiles
from worker.launcher.sizing import fit, footprint
from worker.models.header import Header
from worker.settings.model import CacheType, ModelSettings, Switch

GIB = 2**30
# The shape of an 8B model with a context of 128k: 16 GiB of cache in F16.
EIGHT_B = Header("llama", 131072, 32, 4096, 32, 14336, 128256, True, 8 * GIB, 32768, 32768, "")
FILES = ModelFiles("model.gguf", EIGHT_B)


def sized(*rooms, on_gpu=True, **flags):
    return fit(ModelSettings(**flags), FILES, [room * GIB for room in rooms], on_gpu)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ({"n_ctx": 2048, "n_slots": 4}, (4, 512, 2048, True)),
        ({"n_ctx": 2048, "n_slots": 4, "kv_unified": True}, (4, 2048, 2048, True)),
        ({"n_ctx": 2048}, (4, 2048, 2048, True)),
        ({"n_ctx": 1000, "n_slots": 3}, (3, 512, 1536, True)),
        ({"n_slots": 2}, (2, 131072, 262144, True)),
        ({}, (4, 131072, 131072, True)),
    ],
)
def test_the_context_is_divided_as_in_llama_server(flags, shape):
    sizes = sized(80, **flags)
    assert (sizes.n_slots, sizes.n_ctx, sizes.n_ctx_total, sizes.unified) == shape


@pytest.mark.parametrize("on_gpu", [True, False])
def test_the_default_context_shrinks_to_fit(on_gpu):
    sizes = sized(16, on_gpu=on_gpu)
    assert 32768 < sizes.n_ctx < 65536
    assert footprint(ModelSettings(), FILES, sizes, on_gpu) <= 16 * GIB
    smaller = dict.fromkeys(("cache_type_k", "cache_type_v"), CacheType.Q8_0)
    assert sized(16, on_gpu=on_gpu, **smaller).n_ctx > sizes.n_ctx


def test_workers_share_the_size_of_the_smallest_but_not_that_of_an_occupied_gpu():
    assert sized(23, 16, 1, 0) == sized(16)


def test_layers_that_fit_no_gpu_go_to_the_cpu_with_a_warning(caplog):
    assert sized(5).n_gpu_layers == 18
    assert "14 of its 32 layers run on the CPU" in caplog.text


def test_too_little_memory_is_an_error():
    with pytest.raises(LaunchError, match=r"too little memory.*lower -c"):
        sized(4, on_gpu=False, n_ctx=131072)
    with pytest.raises(LaunchError, match="too little GPU memory"):
        sized(0)


def test_an_encoder_has_a_batch_as_long_as_its_context():
    encoder = ModelFiles("bert.gguf", replace(EIGHT_B, causal=False, n_ctx_train=8192))
    assert fit(ModelSettings(embeddings=True), encoder, [80 * GIB], True).n_ubatch == 8192


def test_sliding_window_layers_are_counted_at_their_window():
    windowed = ModelFiles("m.gguf", replace(EIGHT_B, n_window=1024, windowed_share=5 / 6))
    assert fit(ModelSettings(), windowed, [16 * GIB], True).n_ctx == 131072
    assert fit(ModelSettings(swa_full=True), windowed, [16 * GIB], True) == sized(16)


def test_what_stays_on_the_cpu_takes_no_room_on_the_gpu():
    experts = ModelFiles("m.gguf", replace(EIGHT_B, weights_bytes=60 * GIB, expert_bytes=52 * GIB))
    assert fit(ModelSettings(cpu_moe=True), experts, [16 * GIB], True) == sized(16)
    assert sized(10, kv_offload=False).n_ctx == sized(14, n_gpu_layers=16).n_ctx == 131072


@pytest.mark.parametrize(
    ("flags", "traits", "shared"),
    [
        ({}, {}, True),
        ({"kv_unified": False}, {}, False),
        ({"flash_attention": Switch.OFF}, {}, False),
        ({}, {"n_window": 1024}, True),
        ({}, {"long_rope": True}, False),
    ],
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_slots_share_a_cache_and_keep_their_limit(flags, traits, shared, on_gpu):
    files = ModelFiles("m.gguf", replace(EIGHT_B, **traits))
    sizes = fit(ModelSettings(n_ctx=2048, n_slots=4, **flags), files, [80 * GIB], on_gpu)
    assert (sizes.n_ctx, sizes.n_ctx_total, sizes.unified) == (512, 2048, shared)


def test_slots_do_not_share_a_cache_that_their_gpu_would_read_whole():
    settings = ModelSettings(n_ctx=2048, n_slots=4)
    assert not fit(settings, FILES, [80 * GIB], True, kv_rows=False).unified
    quantized = replace(settings, cache_type_k=CacheType.Q8_0)
    assert [fit(quantized, FILES, [80 * GIB], gpu).unified for gpu in (True, False)] == [
        False,
        True,
    ]


def test_slots_do_not_share_a_cache_whose_buffers_would_not_fit():
    flags = {"n_ctx": 131072, "n_slots": 16, "n_ubatch": 2048}
    assert [sized(room, on_gpu=False, **flags).unified for room in (29.5, 31)] == [False, True]
