"""Slot loops that share a host tier or a folder, in the test's own process."""

import errno
import threading
from dataclasses import replace
from itertools import count
from random import Random
from unittest.mock import patch

import numpy as np
import pytest

from protocol.launch.model import CacheType
from protocol.model import Adapter
from protocol.params import Params
from protocol.results import Final, Partial, Preempted, Progress, SlotErased, Tier
from protocol.tasks import CacheErase, Completion, Resume, SlotErase
from protocol.tokens import pack, unpack
from tests.engines import GPU_COSTS, Bench, engine_of, spec_of
from tests.server import PATIENCE
from tests.tiny import tiny_lora, tiny_model
from worker.engine.plan import SpanEmbeddings
from worker.kv.disk import Files, disk_tier
from worker.kv.encodings import SharedEncodings, SpanKey
from worker.kv.host import Arena, host_tier
from worker.kv.labels import Labels
from worker.kv.shared import SharedTiers
from worker.models.digests import digests_of

KINDS = {
    "dense": ("llama", True),
    "dense, separate": ("llama", False),
    "hybrid": ("lfm2", True),
    "recurrent": ("mamba", True),
    "windowed": ("gemma2", True),
}
_ids = count(1)


def text(seed, n):
    return Random(seed).choices(range(256), k=n)


def task(prompt, n_predict=8, **fields):
    params = Params(temperature=0, n_predict=n_predict, ignore_eos=True)
    return Completion(**{"id": next(_ids), "tokens": pack(prompt), "params": params} | fields)


def outcome(results, id=None):
    own = [result for result in results if id in (None, result.id)]
    tokens = b"".join(result.tokens for result in own if isinstance(result, Partial))
    return next(result for result in own if isinstance(result, Progress)), unpack(tokens)


def results_of(bench):
    return [result for frame in bench.frames for result in frame.results]


def ask(bench, prompt, **fields):
    return outcome(bench.run(task(prompt, **fields), until=Final))


@pytest.fixture
def host():
    with host_tier(2**26) as tier:
        yield tier


@pytest.fixture
def worker(tmp_path, host):
    def start(
        kind="dense", *, seed=0, n_ctx=1024, n_cells=None, costs=GPU_COSTS, disk=None, **options
    ):
        architecture, unified = KINDS[kind]
        if not (path := tmp_path / f"{architecture}{seed}.gguf").exists():
            tiny_model(path, seed=seed, n_ctx_train=4096, architecture=architecture)
        spec = spec_of(path, 2, n_ctx, n_cells, unified=unified, **options)
        spec = replace(spec, host_tier=host, disk_tier=disk)
        return Bench(engine_of(spec), spec, costs)

    return start


@pytest.mark.parametrize("gpu", [False, True], ids=["CPU", "simulated GPU"])
@pytest.mark.parametrize("kind", KINDS)
def test_one_worker_goes_on_from_anothers_turn_and_from_its_stream(worker, kind, gpu):
    first, second, cold = (worker(kind, gpu=gpu) for _ in range(3))
    _, reply = ask(first, prompt := text(1, 600))
    first.rest()
    edited, continued = prompt[:-3] + text(2, 50), prompt + reply + text(3, 50)
    for turn in edited, continued:
        progress, warm = ask(second, turn)
        assert progress.n_cached >= 600 - 8 - 16  # a checkpoint, or a tile, may begin earlier
        assert warm == ask(cold, turn, salt="cold")[1]
    assert outcome(results_of(second))[0].tier is Tier.HOST

    stream = task(prompt := text(4, 300), 100)
    first.orders.append(stream)
    while sum(isinstance(r, Partial) and r.id == stream.id for r in results_of(first)) < 5:
        first.step()
    first.loop.hand_over(lambda: None)
    _, begun = outcome(results_of(first), stream.id)
    progress, rest = ask(second, prompt, n_predict=100, resume=Resume(pack(begun)))
    assert 0 < len(begun) < 100
    assert progress.n_cached == len(prompt + begun) - 1
    assert begun + rest == ask(cold, prompt, n_predict=100, salt="cold")[1]


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_preempted_task_is_held_until_another_worker_can_load_it(worker, kind):
    first, second = worker(kind, n_cells=1024), worker(kind)
    old, young = task(text(1, 480), 500), task(text(2, 480), 500, slot=1)
    first.orders += [old]
    _, begun = outcome(first.run(young, until=Preempted), young.id)
    while not any(young.id in frame.evicted for frame in first.frames):
        first.step()
    assert young.id in first.frames[-1].published
    progress, _ = ask(second, text(2, 480), n_predict=len(begun) + 1, resume=Resume(pack(begun)))
    assert progress.n_cached == 480 + len(begun) - 1


@pytest.mark.parametrize("kind", ["dense", "windowed"])
def test_a_running_task_is_written_behind_for_its_failover(worker, kind):
    first, second = worker(kind), worker(kind)
    first.run(task(text(1, 700), 300), until=Partial)
    first.kv.hurry()
    first.step()
    first.kv.flush(lambda: None)
    assert ask(second, text(1, 700) + text(2, 40))[0].n_cached >= 512


def test_nothing_crosses_between_salts_scales_adapters_weights_or_layouts(worker, tmp_path):
    one, other = (Adapter(str(tiny_lora(tmp_path / f"l{n}.gguf", seed=n)), 1.0) for n in (1, 2))
    prompt, own = text(1, 300), {"salt": "a", "scales": (1.0,)}
    ask(first := worker(adapters=(one,)), prompt, **own)
    first.rest()
    strangers = [
        (worker(adapters=(one,)), own | {"salt": "b"}),
        (worker(adapters=(one,)), own | {"salt": ""}),
        (worker(adapters=(one,)), own | {"scales": (0.5,)}),
        (worker(adapters=(one,)), own | {"scales": (0.0,)}),
        (worker(adapters=(other,)), own),
        (worker(adapters=(one,), seed=1), own),
        (worker(adapters=(one,), cache_type_k=CacheType.F16), own),
        (worker(adapters=(one,), rope_freq_base=5000.0), own),
    ]
    assert [ask(bench, prompt, **fields)[0].n_cached for bench, fields in strangers] == [0] * 8
    reordered = worker(adapters=(other, one))
    assert ask(reordered, prompt, salt="a", scales=(0.0, 1.0))[0].n_cached == 299


def test_a_worker_with_smaller_slots_leaves_a_longer_state_alone(worker):
    ask(first := worker("dense, separate"), prompt := text(1, 600))
    first.rest()
    ask(small := worker("dense, separate", n_ctx=256), prompt[:200] + text(2, 9))
    small.rest()
    assert ask(worker("dense, separate"), prompt)[0].n_cached == 599


def test_a_hybrid_state_serves_whether_or_not_its_worker_drafts(worker):
    drafting, plain = worker("hybrid", n_rollback=4), worker("hybrid", n_rollback=0)
    for seed, (writer, reader) in enumerate([(drafting, plain), (plain, drafting)]):
        _, reply = ask(writer, prompt := text(seed, 20) * 15, n_predict=40)
        writer.rest()
        progress, warm = ask(reader, turn := prompt + reply + text(3, 9))
        assert progress.n_cached == len(prompt + reply) - 1
        assert warm == ask(reader, turn, salt="cold")[1]


def test_an_encoded_image_that_a_prompt_holds_can_be_evicted(tiny_path, host):
    spec = replace(spec_of(tiny_path, 1, 256), host_tier=host)
    tiers = SharedTiers(spec, Labels("m", "m", digests_of(spec)), lambda: None)
    kept, key, grid = SharedEncodings(tiers, "p"), SpanKey("", b"", 0), np.zeros((2, 4), "<i4")
    kept.put(key, SpanEmbeddings(np.ones((2, 8), "<f4"), grid, grid, 2, True), 1.0)
    held = kept.get(key)
    tiers.erase(None)
    tiers.when_published().result(PATIENCE)
    assert (kept.get(key), held.rows.sum()) == (None, 16)


def test_a_slow_read_holds_up_no_stream(worker):
    ask(first := worker(), text(1, 600))
    first.rest()
    second, gate, read = worker(), threading.Event(), Arena.read
    with patch.object(Arena, "read", lambda *arguments: gate.wait() and read(*arguments)):
        second.orders.append(loading := task(text(1, 600), slot=1))
        results = second.run(task(text(2, 9), 50), until=Final)
        assert loading.id not in {result.id for result in results}
        gate.set()
        while not any(isinstance(r, Final) and r.id == loading.id for r in results):
            results += second.step()
    assert outcome(results, loading.id)[0].n_cached == 599


def test_beside_streams_a_prompt_that_may_never_return_takes_little_time_to_store(worker):
    with patch(
        "worker.kv.offloading.time", monotonic=int, thread_time=int
    ):  # so that none is earned
        bench = worker(costs=replace(GPU_COSTS, copy_byte=8e-8), gpu=True)  # 10 ms a block
        bench.orders.append(task([1], 1000, slot=1))
        for seed in range(12):
            ask(bench, text(seed, 1000), n_predict=1)
    assert 0 < len([id for frame in bench.frames for id in frame.published]) <= 3


def test_a_full_disk_gets_one_warning_and_is_still_read(worker, tmp_path, caplog):
    disk = disk_tier(tmp_path / "cache", 2**26)
    workers = [worker(disk=disk, cache_ram=0) for _ in range(2)]
    ask(workers[0], text(0, 300))
    workers[0].rest()
    with patch.object(Files, "write", side_effect=OSError(errno.ENOSPC, "No space left")):
        for seed, bench in enumerate(2 * workers, 1):
            ask(bench, text(seed, 300))
            bench.rest()
    assert ["No space left" in message for message in caplog.messages] == [True]
    assert [bench.kv.use()[1].writable for bench in workers] == [False, False]
    progress, _ = ask(workers[1], text(0, 300))
    assert (progress.n_cached, progress.tier) == (299, Tier.DISK)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_erasing_a_slot_reaches_every_tier_and_spares_other_conversations(worker, tmp_path, kind):
    bench = worker(kind, disk=(disk := disk_tier(tmp_path / "cache", 2**26)))
    for slot, prompt in (0, text(1, 300)), (0, text(1, 300) + text(3, 300)), (1, text(2, 300)):
        ask(bench, prompt, slot=slot, n_predict=40)
        bench.rest()
    [emptied] = bench.run(SlotErase(id=next(_ids), slot=0), until=SlotErased)
    bench.run(CacheErase(id=next(_ids), only=(emptied.conversation,)), until=SlotErased)
    index = b"".join(path.read_bytes() for path in (tmp_path / "cache").glob("*/index*"))
    assert (pack(text(1, 30)) in index, pack(text(2, 30)) in index) == (False, True)
    fresh = worker(kind, disk=disk)
    assert [ask(fresh, text(seed, 300))[0].n_cached > 0 for seed in (1, 2)] == [False, True]
