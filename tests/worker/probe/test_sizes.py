"""Slots, contexts and batches."""

import pytest

from protocol.launch.facts import LaunchError
from protocol.launch.model import CacheType, Switch
from tests.worker.probe.made_up import GIB, arranged, cards, demand, model, workers

Q8 = dict.fromkeys(("cache_type_k", "cache_type_v"), CacheType.Q8_0)


def sized(gib=80, files=None, *, on_gpu=True, kv_rows=True, **flags):
    gpus = cards(gib, kv_rows=kv_rows) if on_gpu else []
    return workers(gpus, files, ram=256 if on_gpu else gib, **flags)[0].sizes


def shape(sizes):
    return sizes.n_slots, sizes.n_ctx, sizes.n_ctx_total, sizes.unified


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({"n_ctx": 2048, "n_slots": 4}, (4, 512, 2048, True)),
        ({"n_ctx": 2048, "n_slots": 4, "kv_unified": True}, (4, 2048, 2048, True)),
        ({"n_ctx": 2048}, (4, 2048, 2048, True)),
        ({"n_ctx": 1000, "n_slots": 3}, (3, 512, 1536, True)),
        ({"n_slots": 2}, (2, 131072, 262144, True)),
        ({"n_slots": 6, "kv_unified": True, "slot_ctx": 1024}, (6, 1024, 6144, True)),
        ({"n_ctx": 8192, "slot_ctx": 3000}, (4, 3000, 8192, True)),
    ],
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_context_is_divided_as_in_llama_server(flags, wanted, on_gpu):
    assert shape(sized(on_gpu=on_gpu, **flags)) == wanted


@pytest.mark.parametrize("flags", [{}, {"n_slots": 64, "kv_unified": True}])
def test_the_cache_fills_the_card(flags):
    arrangement = arranged(cards(80), demand(**flags))
    [[layout]] = arrangement.workers
    assert (layout.sizes.n_slots >= 32, layout.sizes.n_ctx) == (True, 131072)
    assert GIB <= dict(arrangement.left)["CUDA0"] < 1.05 * GIB


def test_the_slots_follow_the_cache():
    counts = [sized(gib).n_slots for gib in (12, 24, 40, 80)]
    assert (counts[0], counts) == (4, sorted(set(counts)))
    assert sized(n_ctx=300_000).n_slots > sized(n_ctx=30_000).n_slots == 4


def test_a_cpu_takes_one_context_and_no_more():
    assert shape(sized(on_gpu=False)) == (4, 131072, 131072, True)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_the_default_context_shrinks_to_fit(on_gpu):
    sizes = sized(16, on_gpu=on_gpu)
    assert 32768 < sizes.n_ctx < 65536
    assert sized(16, on_gpu=on_gpu, **Q8).n_ctx > sizes.n_ctx


def test_unequal_cards_give_their_slots_one_context_and_each_fills_its_own_cache():
    large, small = (layout.sizes for layout in workers(cards(80, 16)))
    assert "CUDA1 limits every worker's" in str(arranged(cards(80, 16), demand()).warnings)
    assert large.n_ctx == small.n_ctx == small.n_ctx_total
    assert (large.n_slots > small.n_slots, large.n_ctx_total > 500_000) == (True, True)


def test_the_least_context_and_the_margin_can_be_set():
    assert sized(8).n_ctx < 8192 <= 32768 <= sized(8, least_ctx=32768).n_ctx
    assert sized(16, margins=(4096,)) == sized(13)


def test_a_context_beyond_the_training_is_capped_with_a_warning():
    short = model(n_ctx_train=8192)
    arrangement = arranged([], demand(short, n_ctx=16384))
    assert arrangement.workers[0][0].sizes.n_ctx == 8192
    assert "16384 tokens, but the model was trained for 8192" in str(arrangement.warnings)
    lifted = {"metadata_overrides": (("llama.context_length", 16384),)}
    for flags in ({"n_slots": 2}, lifted):
        assert not arranged([], demand(short, n_ctx=16384, **flags)).warnings


def test_too_little_memory_is_an_error():
    with pytest.raises(LaunchError, match=r"too little memory.*It fits with -c \d+"):
        sized(12, on_gpu=False, n_ctx=131072)
    with pytest.raises(LaunchError, match=r"too little GPU memory.*-ngl 0"):
        sized(0)


def test_an_encoder_has_a_batch_as_long_as_its_context():
    assert sized(80, model(causal=False, n_ctx_train=8192), embeddings=True).n_ubatch == 8192


@pytest.mark.parametrize(
    ("flags", "traits", "shared"),
    [
        ({}, {}, True),
        ({"kv_unified": False}, {}, False),
        ({"flash_attention": Switch.OFF}, {}, False),
        ({}, {"long_rope": True}, False),
    ],
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_slots_share_a_cache_and_keep_their_limit(flags, traits, shared, on_gpu):
    sizes = sized(80, model(**traits), on_gpu=on_gpu, n_ctx=2048, n_slots=4, **flags)
    assert shape(sizes) == (4, 512, 2048, shared)


def test_slots_do_not_share_a_cache_that_their_gpu_would_read_whole():
    flags = {"n_ctx": 2048, "n_slots": 4}
    assert not sized(kv_rows=False, **flags).unified
    assert [sized(on_gpu=gpu, **Q8, **flags).unified for gpu in (True, False)] == [False, True]
    assert shape(sized(40, kv_rows=False)) == (4, 131072, 131072, True)
    assert shape(sized(150, kv_rows=False)) == (8, 131072, 8 * 131072, False)


def test_slots_do_not_share_a_cache_whose_buffers_would_not_fit():
    flags = {"n_ctx": 131072, "n_slots": 16, "n_ubatch": 2048}
    assert [sized(room, **flags).unified for room in (25.3, 26)] == [False, True]
