"""Hybrid and sliding-window models: blocks with checkpoints, on the device and in the tiers."""

import threading
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import pytest

from protocol.results import Cancelled, Final, Partial, Progress, Tier
from protocol.tasks import Cancel
from tests.engines import GPU_COSTS, Bench, engine_of, spec_of
from tests.tiny import tiny_model
from tests.worker.kv.test_sharing import ask, outcome, results_of, task, text
from worker.kv.host import Arena, host_store, host_tier
from worker.kv.names import BLOCK

ARCHITECTURES = ["lfm2", "qwen35", "gemma2"]
PLACES = {"in RAM": {}, "on the device": {"n_snapshots": 6}}
_salts = map(str, count())

pytestmark = pytest.mark.parametrize("architecture", ARCHITECTURES)


@pytest.fixture
def host():
    with host_tier(2**27) as tier:
        yield tier


@pytest.fixture
def worker(tmp_path, host, architecture):
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=32768, architecture=architecture)

    def start(n_slots=2, n_ctx=4096, n_cells=None, costs=GPU_COSTS, unified=True, **capabilities):
        spec = spec_of(path, n_slots, n_ctx, n_cells, gpu=True, n_ubatch=256, unified=unified)
        engine = engine_of(spec := replace(spec, host_tier=host), **capabilities)
        bench = Bench(engine, spec, costs)
        bench.saved, save = [], engine.cache.save

        def counted_save(*arguments, **options):
            bench.saved.append(len(state := save(*arguments, **options)))
            return state

        engine.cache.save = counted_save
        return bench

    return start


def n_cached(bench, prompt, **fields):
    """Checks the reply against a cold run's, in another slot."""
    progress, warm = ask(bench, prompt, **fields)
    assert warm == ask(bench, prompt, slot=1, salt=next(_salts))[1]
    return progress.n_cached


@pytest.mark.parametrize("place", PLACES)
def test_new_questions_about_a_document_reuse_it_from_the_second_on(worker, place):
    bench, document = worker(**PLACES[place]), text(0, 2000)
    cached = [n_cached(bench, document + text(seed, 40 + seed)) for seed in (1, 2, 3)]
    assert cached[0] == 0
    assert cached[1] >= 2042 - 600
    assert cached[2] == 2000  # the second left a checkpoint where it branched


@pytest.mark.parametrize("place", PLACES)
def test_a_branch_in_the_middle_of_a_long_prompt_starts_from_a_checkpoint(worker, place):
    with patch("worker.kv.checkpoints._SPACING", 1024):
        bench, prompt = worker(**PLACES[place]), text(0, 3500)
        ask(bench, prompt)
        assert n_cached(bench, prompt[:2300] + text(1, 50)) == 2048


def test_a_checkpoint_on_the_device_copies_nothing(worker):
    bench = worker(n_snapshots=6)
    with patch("worker.kv.offloading.Offloader.write_behind"):
        ask(bench, prompt := text(0, 1500))
        assert bench.saved == []
        assert ask(bench, prompt[:-5] + text(1, 9), slot=1)[0].n_cached == 1492


def test_when_snapshots_run_out_the_one_that_saves_least_goes(worker):
    bench = worker(n_slots=3, n_snapshots=2)
    with patch("worker.kv.offloading.Offloader.write_behind"):
        for slot in (0, 1):
            ask(bench, text(slot, 2000), slot=slot)
        edited = text(0, 1995) + text(2, 9)
        assert ask(bench, edited, slot=2)[0].n_cached == 2000 - 8 - 512


@pytest.mark.parametrize("place", PLACES)
def test_branches_share_their_blocks_in_the_tiers_and_a_turn_adds_only_its_own(worker, host, place):
    bench, start = worker(**PLACES[place]), text(0, 3000)
    ask(bench, start + text(1, 40))
    bench.rest()
    one = host_store(host).used
    for seed in (2, 3, 4):
        bench.saved.clear()
        ask(bench, start + text(seed, 40))
        bench.rest()
        assert sum(bench.saved) < one / 2
    assert host_store(host).used < 2 * one
    progress, _ = ask(other := worker(), turn := start + text(5, 40))
    assert (progress.n_cached, progress.tier) == (3000, Tier.HOST)
    assert n_cached(other, turn + text(6, 9)) >= 3000


def test_a_block_holds_no_window_and_no_recurrent_state(worker):
    bench = worker(n_snapshots=6)
    ask(bench, text(0, 4 * BLOCK + 100))
    bench.rest()
    whole_blocks = [size for size in bench.saved if size > 0.9 * max(bench.saved)]
    if len(whole_blocks) != 4:  # a delta net's state is larger than its blocks
        whole_blocks = [size for size in bench.saved if bench.saved.count(size) == 4]
    engine = bench.loop._engine
    cells = engine.cache.size(0) - engine.cache.size(0, partial=True)
    assert len(whole_blocks) == 4
    assert whole_blocks[0] == pytest.approx(cells * BLOCK / engine.cache.length(0), abs=200)


def test_a_whole_state_of_the_last_release_still_serves(worker):
    ask(old := worker(n_spare=0), prompt := text(0, 900))
    old.rest()
    assert n_cached(worker(), prompt[:-3] + text(1, 40)) == 892


def test_a_state_that_swamps_the_tier_keeps_its_checkpoints(worker):
    with patch.multiple("worker.kv.shared", _MAX_BACKLOG_BYTES=1000):
        gate, write = threading.Event(), Arena.write
        with patch.object(Arena, "write", lambda *given: gate.wait() and write(*given)):
            first = worker(unified=False)
            first.kv.hurry()
            with patch("worker.kv.offloading.Offloader.write_behind"):
                ask(first, prompt := text(0, 900))
            first.step()
            gate.set()
            first.rest()
    assert n_cached(worker(unified=False), prompt[:-3] + text(1, 40)) == 892


@pytest.mark.parametrize("fault", ["cancel", "lost block"])
def test_a_load_that_stops_before_its_checkpoint_leaves_no_cache_behind(worker, fault):
    ask(first := worker(), prompt := text(0, 1500))
    first.rest()
    second, gate, reads, read = worker(), threading.Event(), count(), Arena.read

    def read_a_few(*arguments):
        if next(reads) >= 4 and gate.wait() and fault == "lost block":
            raise OSError("it was evicted")
        return read(*arguments)

    with patch.object(Arena, "read", read_a_few), patch("worker.kv.shared._READERS", 1):
        second = worker()
        second.orders.append(loading := task(prompt))
        while second.kv.n_free > 2 * 4096 - 2 * BLOCK:
            second.step()
        if fault == "cancel":
            second.run(Cancel(loading.id), until=Cancelled)
            assert second.kv.n_free == 2 * 4096
        gate.set()
        while fault != "cancel" and not any(isinstance(r, Final) for r in results_of(second)):
            second.step()
    if fault != "cancel":
        progress, warm = outcome(results_of(second))
        assert (progress.n_cached, warm) == (0, ask(second, prompt, salt="cold")[1])


def test_a_long_cache_leaves_the_device_between_the_steps_of_a_stream(worker):
    slow = replace(GPU_COSTS, copy_byte=5e-8, token_bytes=256)
    bench = worker(n_slots=3, n_ctx=4096, n_cells=5120, costs=slow, n_snapshots=6)
    with patch("worker.kv.offloading.Offloader.write_behind"):
        ask(bench, old := text(0, 4000))
        bench.kv.slots[0].wanted = True
        bench.run(task(text(1, 9), 900, slot=1), until=Partial)
        bench.saved.clear()
        bench.orders.append(new := task(text(2, 4000), slot=2))
        each_step = []
        while not any(isinstance(r, Progress) and r.id == new.id for r in results_of(bench)):
            bench.step()
            each_step.append(sum(bench.saved))
            bench.saved.clear()
    assert slow.copy_seconds(max(each_step)) < 12 * slow.step(1)
    assert sum(map(bool, each_step)) > 1
    bench.kv.flush(lambda: None)
    assert ask(worker(), old)[0].n_cached == 3992


def test_checkpoints_in_ram_and_the_host_tier_share_one_limit(worker, host):
    bench = worker()
    for seed in range(3):
        ask(bench, text(seed, 1500), slot=seed % 2)
    bench.rest()
    store = host_store(host)
    [[stored]] = store.index._db.execute("SELECT total(n_bytes) FROM entries")
    assert store.used - stored == bench.kv._checkpoints._used > 0
