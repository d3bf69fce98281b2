"""The store under both shared tiers, with made-up states."""

import logging
import multiprocessing
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest

from protocol.tokens import pack
from tests.server import eventually
from worker.kv.disk import Files, disk_store, disk_tier
from worker.kv.erasing import Branches, rows_of_branches
from worker.kv.host import Arena, host_store, host_tier
from worker.kv.names import checkpoint_of, root_of, split_into_entries

ROOT = root_of("a model", [("an adapter", 0.5)], "a salt")
SIZE = 10_000


@pytest.fixture(autouse=True)
def _with_a_free_index():
    """These stores are smaller than an index. A served test covers its share of the capacity."""
    with patch.object(Files, "overhead", return_value=0):
        yield


def erase_model(store):
    store.erase(store.index.with_label("m"))


def blocks(*tokens, n_prompt=10**6):
    return split_into_entries(ROOT, pack(tokens), 4, n_prompt)


def state_of(entry, size=SIZE):
    return memoryview(Random(entry.name).randbytes(size))


def put(store, entries, seconds=1.0, model="m"):
    for entry in entries:
        store.put(entry, state_of(entry), model, seconds, needs_parent=True)
    return entries


def held(store, entries):
    """For each, whether it can be read. What is read must be right."""
    sound = set()
    for row in store.index.find(entries):
        if state := store.read(row):
            assert state == state_of(row.entry, row.n_bytes)
            sound.add(row.entry.name)
    return [entry.name in sound for entry in entries]


class Opened:
    """A store with room for five states, and the bytes that it really takes."""

    def __init__(self, kind, tier):
        self.kind, self.tier = kind, tier

    def store(self):
        return (host_store if self.kind == "host" else disk_store)(self.tier)

    def restarted(self):
        """A store, after what a start does about the bytes that killed writers have left."""
        if self.kind == "disk":
            return disk_store(disk_tier(Path(self.tier.folder).parent, self.tier.capacity))
        store = self.store()
        Arena(self.tier.descriptor).free_orphans(store)
        return store

    @property
    def n_bytes(self):
        if self.kind == "host":
            return os.fstat(self.tier.descriptor).st_blocks * 512
        return sum(path.stat().st_size for path in Path(self.tier.folder).glob("0*"))


@pytest.fixture(params=["host", "disk"])
def opened(request, tmp_path):
    if request.param == "disk":
        yield Opened("disk", disk_tier(tmp_path, 5 * SIZE))
    else:
        with host_tier(5 * SIZE) as tier:
            yield Opened("host", tier)


def test_a_shared_prefix_is_held_once_and_a_turn_replaces_the_end_of_the_last(opened):
    store = opened.store()
    first, other = put(store, blocks(1, 2, 3, -4, 5)), put(store, blocks(1, 2, 3, -4, 9))
    later = put(store, blocks(1, 2, 3, -4, 5, 6))
    assert [held(store, each) for each in (first, other, later)] == [[1, 0], [1, 1], [1, 1]]
    assert store.used == 3 * SIZE <= opened.n_bytes < 4 * SIZE


def test_eviction_takes_ends_first_and_weighs_the_time_saved_against_age(opened):
    store = opened.store()
    with patch("time.time", return_value=0):
        dear, cheap = put(store, blocks(*[1] * 8), 100), put(store, blocks(*[2] * 8), 1)
        used = put(store, blocks(3), 1)
    with patch("time.time", return_value=10):
        store.index.renew(used[0])
        put(store, blocks(4))
    assert held(store, dear + cheap + used) == [1, 1, 1, 0, 1]
    with patch("time.time", return_value=10**4):
        new = put(store, blocks(*[5] * 28))
    assert held(store, dear + new) == [0, 0] + [1] * 5 + [0, 0]
    assert store.used == 5 * SIZE <= opened.n_bytes < 7 * SIZE


def test_a_workers_checkpoints_count_against_the_capacity_while_it_lives(opened):
    fork = multiprocessing.get_context("fork")
    (ended := fork.Process(target=lambda: opened.store().set_aside(5 * SIZE))).start()
    ended.join()
    store = opened.store()
    assert held(store, entries := put(store, blocks(*range(20)))) == [1] * 5
    store.set_aside(2 * SIZE)
    assert (held(store, entries), store.used) == ([1, 1, 1, 0, 0], 5 * SIZE)


def test_a_read_from_the_host_looks_at_no_pages_but_its_own():
    with host_tier(5 * SIZE) as tier:
        store = host_store(tier)
        first, second = sorted(row.place for row in store.index.find(put(store, blocks(*range(8)))))
        assert os.lseek(tier.descriptor, first, os.SEEK_HOLE) < second


def test_a_write_after_its_host_tier_has_closed_reaches_no_other_file():
    with host_tier(5 * SIZE) as closed:
        late = Arena(closed.descriptor)
    with host_tier(5 * SIZE) as tier:  # it usually gets the same descriptor
        late.write(0, memoryview(bytes(SIZE)))
        assert Opened("host", tier).n_bytes == 0


def test_bytes_that_no_entry_has_are_freed_at_a_start(opened):
    store = opened.store()
    first, kept = store.index.find(put(store, blocks(1)) + put(store, blocks(2)))
    store.discard(first)
    before = opened.n_bytes
    store._blobs.write(first.place, state_of(first.entry))
    assert held(opened.restarted(), [kept.entry]) == [True]
    assert opened.n_bytes == before


def test_erasing_takes_all_that_begins_alike_and_nothing_else(opened):
    store, opening = opened.store(), [1] * 4
    store.capacity *= 2
    other = put(store, blocks(1, 2, 2, 2, 2))
    earlier = put(store, blocks(*opening, *[3] * 4, *[4] * 6, n_prompt=16))
    latest = put(store, blocks(*opening, *[3] * 4, 5))
    store.erase(rows_of_branches([Branches(ROOT, pack([1, 1]))], store.index, set()))
    assert [held(store, each) for each in (other, earlier, latest)] == [[1, 1], [0] * 4, [0] * 3]
    foreign = put(store, blocks(7), model="another")
    erase_model(store)
    assert (held(store, other + foreign), store.used) == ([0, 0, 1], SIZE)
    assert opened.n_bytes < 2 * SIZE


def test_what_has_been_read_stays_right_while_it_is_erased(opened):
    store = opened.store()
    [row] = store.index.find(put(store, blocks(1)))
    state = store.read(row)
    (eraser := threading.Thread(target=erase_model, args=(store,))).start()
    eraser.join(0.05)  # on the host it waits for the reader
    assert state == state_of(row.entry)
    del state
    eraser.join()
    assert (store.read(row), opened.n_bytes) == (None, 0)


def test_an_erase_fails_while_a_reader_keeps_the_tokens_in_the_log(tmp_path):
    with patch("worker.kv.store_index._BUSY_SECONDS", 0):
        store = disk_store(tier := disk_tier(tmp_path, 5 * SIZE))
        put(store, blocks(0x5EC4E7))
    with closing(sqlite3.connect(f"{tier.folder}/index")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM entries").fetchall()
        with pytest.raises(OSError, match="log still has the tokens"):
            erase_model(store)
    erase_model(store)
    assert not any(pack([0x5EC4E7]) in path.read_bytes() for path in tmp_path.glob("kv-1/*"))


def test_others_write_while_a_model_is_erased(tmp_path):
    store, free, foreign = disk_store(disk_tier(tmp_path, 5 * SIZE)), Files.free, blocks(2)
    put(store, blocks(1))

    def slowly(files, place, n_bytes):
        if files.path(place).exists():
            others.submit(put, store, foreign, model="another").result()
        free(files, place, n_bytes)

    with ThreadPoolExecutor(1) as others, patch.object(Files, "free", slowly):
        erase_model(store)
    assert held(store, blocks(1) + foreign) == [0, 1]


def write_for_ever(opened, seed, n_written):
    store = opened.store()
    for turn in count():
        put(store, blocks(*[(seed + turn) % 7] * 9))
        n_written.value += 1


def test_writers_that_are_killed_at_any_moment_leave_only_right_entries(opened):
    fork, everything = multiprocessing.get_context("fork"), [blocks(*[n] * 9) for n in range(7)]
    n_read = 0
    for round in range(15):
        n_written = fork.RawValue("i")
        writers = [
            fork.Process(target=write_for_ever, args=(opened, round + n, n_written)) for n in (0, 3)
        ]
        for writer in writers:
            writer.start()
        eventually(lambda: n_written.value)  # noqa: B023
        with closing(opened.store()) as store:
            n_read += sum(sum(held(store, entries)) for entries in everything)
            for writer in writers:
                writer.kill()
                writer.join()
                assert writer.exitcode == -9
            n_read += sum(sum(held(store, entries)) for entries in everything)
    store = opened.restarted()
    store.index.check_integrity()
    assert n_read > 15
    assert held(store, put(store, blocks(*[8] * 20))) == [1] * 5
    assert store.used == 5 * SIZE <= opened.n_bytes < 7 * SIZE


@pytest.mark.parametrize("harm", ["flipped", "cut", "missing", "swapped"])
def test_a_harmed_file_is_a_miss(tmp_path, harm):
    store = disk_store(tier := disk_tier(tmp_path, 5 * SIZE))
    entries = put(store, blocks(*range(8)))
    first, second = sorted(Path(tier.folder).glob("0*"))
    data = second.read_bytes()
    harmed = {"flipped": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:-1]}
    second.write_bytes(harmed.get(harm) or first.read_bytes())
    if harm == "missing":
        second.unlink()
    assert held(store, entries) == [1, 0]


def test_an_index_row_with_other_tokens_is_not_offered(tmp_path):
    store = disk_store(tier := disk_tier(tmp_path, 5 * SIZE))
    put(store, blocks(1, 2, 3))
    with closing(sqlite3.connect(f"{tier.folder}/index")) as index, index:
        index.execute("UPDATE entries SET tokens = ?", (pack([1, 2, 4]),))
    assert store.index.nearest(blocks(1, 2, 4)[0]) == []


def test_a_start_mends_a_damaged_index_and_keeps_to_a_lower_limit(tmp_path, caplog):
    with closing(disk_store(tier := disk_tier(tmp_path, 5 * SIZE))) as store:
        entries = put(store, blocks(*range(12)))
    with closing(disk_store(disk_tier(tmp_path, 2 * SIZE))) as store:
        assert held(store, entries) == [1, 1, 0]
    Path(tier.folder, "index").write_bytes(b"not a database" * 1000)
    with caplog.at_level(logging.WARNING):
        store = disk_store(disk_tier(tmp_path, 5 * SIZE))
    assert ["is damaged" in message for message in caplog.messages] == [True]
    assert [*Path(tier.folder).glob("0*")] == []
    assert held(store, put(store, entries)) == [1, 1, 1]


def test_whatever_byte_of_the_index_is_damaged_the_next_start_can_write(tmp_path):
    with closing(disk_store(tier := disk_tier(tmp_path / "sound", 5 * SIZE))) as store:
        entries = put(store, blocks(*range(12)))
    sound = Path(tier.folder, "index").read_bytes()
    for at in Random(0).sample([at for at, byte in enumerate(sound) if byte], 30):
        shutil.copytree(tier.folder, (folder := tmp_path / str(at)) / "kv-1")
        (folder / "kv-1/index").write_bytes(
            sound[:at] + bytes([sound[at] ^ 0x44]) + sound[at + 1 :]
        )
        with closing(disk_store(disk_tier(folder, 5 * SIZE))) as store:
            held(store, entries)
            assert held(store, put(store, blocks(*[7] * 8), seconds=9)) == [1, 1], at
            assert store.used <= 5 * SIZE


def test_servers_that_start_together_or_beside_a_long_transaction_all_write(tmp_path, caplog):
    with ThreadPoolExecutor(4) as servers:
        folders = [tmp_path / str(n // 4) for n in range(40)]
        tiers = [*servers.map(disk_tier, folders, [SIZE] * 40)]
    with closing(sqlite3.connect(f"{tiers[0].folder}/index")) as index:
        index.execute("BEGIN IMMEDIATE")
        with patch("worker.kv.store_index._BUSY_SECONDS", 0):
            tiers.append(disk_tier(folders[0], SIZE))
    assert ({tier.writable for tier in tiers}, caplog.messages) == ({True}, [])


def sample_entries():
    [whole] = split_into_entries(ROOT, pack([9, 8, 7]), 100)
    return [*blocks(1, 2, 3, -4, 5), whole, checkpoint_of(whole, 2)]


def test_the_sample_of_format_1_still_opens(tmp_path):
    shutil.copytree(Path(__file__).parent / "kv-1", tmp_path / "kv-1")
    store, entries = disk_store(disk_tier(tmp_path, 5 * SIZE)), sample_entries()
    assert held(store, entries) == [True] * 4
    assert [row.entry for row in store.index.checkpoints(entries[2])] == entries[3:]
