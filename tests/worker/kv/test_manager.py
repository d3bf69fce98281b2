"""What the manager copies and keeps. tests/worker/slots/test_any_order.py checks the replies."""

import logging
import os
from dataclasses import replace
from itertools import count
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.launch.model import CacheType, Switch
from protocol.params import Params
from protocol.results import Final, Progress
from protocol.tasks import Completion
from protocol.tokens import common_prefix, pack
from tests.engines import GPU_COSTS, Bench, engine_of, spec_of
from tests.tiny import tiny_model
from worker.kv.cells import Cells
from worker.kv.packing import gap_to_close
from worker.kv.prefix_index import SequenceIndex
from worker.scheduling.sequence import CacheKey, Sequence, token_array

BYTES_A_TOKEN = 512  # of the tiny model's cache


def text(seed, n):
    return Random(seed).choices(range(256), k=n)


class Worker:
    """It counts the bytes of the states that cross to and from the host."""

    def __init__(self, spec, costs=GPU_COSTS, **capabilities):
        engine = engine_of(spec, **capabilities)
        self.bench, self.ids, self.down, self.up = Bench(engine, spec, costs), count(1), 0, 0
        save, load = engine.cache.save, engine.cache.load

        def counted_save(*arguments, **options):
            self.down += len(state := save(*arguments, **options))
            return state

        def counted_load(id, state, **options):
            self.up += len(state)
            return load(id, state, **options)

        engine.cache.save, engine.cache.load = counted_save, counted_load

    def n_cached(self, prompt, slot=0, **fields):
        task = Completion(
            id=next(self.ids), slot=slot, tokens=pack(prompt), params=Params(n_predict=0), **fields
        )
        results = self.bench.run(task, until=Final)
        return next(result.n_cached for result in results if isinstance(result, Progress))


def test_conversations_stay_on_the_device_while_there_is_room(tiny_path):
    worker = Worker(spec_of(tiny_path, 1, 2048, gpu=True), n_spare=5)
    chats = [[*text(0, 1000), seed, *text(seed, 199)] for seed in range(1, 5)]
    assert [worker.n_cached(chat) for chat in chats] == [0, 1000, 1000, 1000]
    assert [worker.n_cached([*chat, 1]) for chat in chats] == [1200] * 4
    assert (worker.up, worker.bench.kv.n_free) == (0, 2048 - 1000 - 4 * 201)


def test_a_batchs_lines_share_a_prefix_and_neither_evict_a_chat_nor_go_to_the_host(tiny_path):
    worker = Worker(spec_of(tiny_path, 1, 2048, gpu=True), n_spare=4)
    lines = [[*text(0, 600), seed, *text(seed, 299)] for seed in range(1, 9)]
    assert [worker.n_cached(line, is_batch=True) for line in lines[:4]] == [0, 600, 600, 600]
    assert worker.down == 0
    worker.n_cached(chat := text(9, 300))
    assert [worker.n_cached(line, is_batch=True) for line in lines[4:]] == [600] * 4
    assert (worker.n_cached([*chat, 1]), worker.up) == (300, 0)


def test_a_shared_prefix_goes_to_the_host_once_and_does_not_come_back(tiny_path):
    worker = Worker(spec_of(tiny_path, 1, 2048, gpu=True))
    chats = [text(0, 1024) + text(seed, 100) for seed in range(1, 7)]
    for chat in chats:
        worker.n_cached(chat)
    assert [worker.n_cached([*chat, 1]) for chat in chats] == [1124] * 6
    assert 1024 + 6 * 100 < worker.down / BYTES_A_TOKEN < 1.05 * (1024 + 12 * 101)  # 12 ends
    assert worker.up / BYTES_A_TOKEN == pytest.approx(6 * 100, rel=0.05)


def test_nothing_is_copied_where_computing_is_cheaper(tiny_path):
    worker = Worker(spec_of(tiny_path, 1, 512), replace(GPU_COSTS, copy_byte=1e-6))
    assert [worker.n_cached(text(seed, 300)) for seed in (1, 2, 1)] == [0, 0, 0]
    assert worker.down == 0
    assert [id for frame in worker.bench.frames for id in frame.evicted] == [1, 2]


def test_a_long_cache_is_not_copied_for_a_short_prefix(tiny_path):
    costs = replace(GPU_COSTS, copy_byte=1e-8)
    spec = spec_of(tiny_path, 3, 3072, unified=False, n_ubatch=512)
    # One block from the host tier would pay, and the clock decides when it has one.
    worker = Worker(replace(spec, host_bytes=0), costs)
    worker.n_cached(text(1, 3000))
    assert (worker.n_cached(text(1, 40) + text(2, 9), slot=1), worker.up) == (0, 0)
    assert worker.n_cached(text(1, 2000) + text(2, 9), slot=2) == 2000


def test_a_state_too_large_for_the_host_is_not_copied(tiny_path):
    worker = Worker(replace(spec_of(tiny_path, 1, 512), host_bytes=100 * BYTES_A_TOKEN))
    assert [worker.n_cached(text(seed, 300)) for seed in (1, 2, 1)] == [0, 0, 0]
    assert worker.down == 0


@pytest.mark.parametrize(("host_bytes", "n_cached"), [(2**20, 192), (200, 0)])
def test_checkpoints_count_against_the_hosts_budget(tmp_path, host_bytes, n_cached):
    spec = spec_of(tiny_model(tmp_path / "m.gguf", architecture="lfm2"), 1, 256)
    worker = Worker(replace(spec, host_bytes=host_bytes))
    worker.n_cached(text(1, 200))
    assert worker.n_cached(text(1, 197) + text(2, 9)) == n_cached


def test_the_integrity_check_finds_cells_that_went_behind_its_back(tiny_path):
    engine = engine_of(spec := spec_of(tiny_path, 1, 256))
    bench = Bench(engine, spec, GPU_COSTS)
    bench.run(Completion(id=1, tokens=pack([1] * 9), params=Params(n_predict=0)), until=Final)
    engine.cache.truncate(0, 5)
    with pytest.raises(AssertionError, match="has 5 cells: 9 counted"):
        bench.kv.check_integrity()


@given(st.lists(st.tuples(st.sampled_from("gst"), *[st.integers(0, 3)] * 2, st.integers(0, 9))))
def test_cells_are_counted_as_if_each_had_a_name(operations):
    cells, named, names = Cells(10**6), [[] for _ in range(4)], count()
    for operation, id, other, n in operations:
        if operation == "g":
            cells.grow(id, n)
            named[id] += [next(names) for _ in range(n)]
        elif operation == "t":
            cells.truncate(id, n)
            del named[id][n:]
        elif other != id:
            cells.truncate(id, 0)
            named[id] = named[other][:n]
            cells.share(other, id, len(named[id]))
        assert cells.capacity - cells.free == len({name for own in named for name in own})
        assert cells.held_by({id: len(named[id][:n])}) == len(named[id][:n])
        others = {name for place, own in enumerate(named) if place != id for name in own}
        assert cells.shared_until(id) == len(others.intersection(named[id]))


TOKENS = st.lists(st.sampled_from([0, 1, 256]), max_size=6)


@given(st.lists(st.tuples(TOKENS, st.sampled_from("ab")), max_size=20), TOKENS)
def test_the_index_gives_sequences_by_how_much_they_share(entries, prompt):
    index = SequenceIndex()
    for task, (tokens, salt) in enumerate(entries):
        index.put(Sequence(task, 0, token_array(pack(tokens)), CacheKey(salt=salt)))
    shared = [common_prefix(pack(own), pack(prompt)) for own, salt in entries if salt == "a"]
    found = [n for n, _ in index.nearest(CacheKey(salt="a"), pack(prompt))]
    assert found == sorted(filter(None, shared), reverse=True)


@given(st.sets(st.integers(0, 7)))
def test_closing_gaps_ends_with_consecutive_ids(running):
    n = len(running)
    for _ in range(n):
        if pair := gap_to_close(running, dict.fromkeys(range(8), 1)):
            running = running - {pair[0]} | {pair[1]}
    assert len(running) == n
    assert not running or max(running) - min(running) == n - 1


QUANTIZED = {
    "cache_type_k": CacheType.Q8_0,
    "cache_type_v": CacheType.Q8_0,
    "flash_attention": Switch.ON,
}


def test_idle_conversations_leave_a_shared_cache_that_a_gpu_converts_and_come_back(tiny_path):
    worker = Worker(spec_of(tiny_path, 3, 1024, gpu=True, **QUANTIZED))
    assert [worker.n_cached(text(slot, 600), slot) for slot in range(3)] == [0, 0, 0]
    assert worker.bench.kv.n_free == 3 * 1024 - 600
    assert worker.n_cached([*text(0, 600), 1]) == 600


@pytest.mark.parametrize(("n_slots", "has_lists"), [(1, False), (2, True)])
def test_a_lone_slot_reads_its_quantized_cache_without_cell_lists(
    tiny_path, caplog, n_slots, has_lists
):
    with caplog.at_level(logging.DEBUG, "llama.cpp"):
        engine = engine_of(spec_of(tiny_path, n_slots, 256, gpu=True, **QUANTIZED))
    assert engine.capabilities.reads_own_cells == has_lists
    assert ("disabling kv_rows" in caplog.text) != has_lists
    assert "LLAMA_KV_ROWS_DISABLE" not in os.environ


def test_a_large_whole_state_is_written_again_only_when_it_has_grown_by_a_quarter(tiny_path):
    costs = replace(GPU_COSTS, copy_byte=7e-8)
    worker = Worker(spec_of(tiny_path, 2, 4096, unified=False, n_ubatch=512), costs)

    def tokens_written(n_prompt):
        before = worker.down
        worker.n_cached(text(0, n_prompt))
        while worker.bench.kv.is_busy:
            worker.bench.step()
        return round((worker.down - before) / BYTES_A_TOKEN, -3)

    assert tokens_written(2000) >= 2000
    assert [tokens_written(n) for n in (2300, 2900, 3000)] == [0, 3000, 0]
