"""What release 0.1 stored, without digests, serves only files that have not changed since."""

import os
import time
from dataclasses import replace
from unittest.mock import patch

import pytest

from protocol.results import SlotRestored, SlotSaved
from protocol.tasks import SlotRestore, SlotSave
from tests.engines import GPU_COSTS, Bench, engine_of, spec_of
from tests.tiny import tiny_model, with_rows_swapped
from tests.worker.kv.test_sharing import ask, text
from worker.kv.disk import disk_tier
from worker.kv.labels import Labels
from worker.kv.slot_folder import SlotFolder
from worker.kv.stored import StoredSequences

PROMPT = text(1, 600)


def start(path):
    spec = spec_of(path, 2, 1024, cache_ram=0, slot_save_path=str(path.parent))
    spec = replace(spec, disk_tier=disk_tier(path.parent / "cache", 2**26))
    return Bench(engine_of(spec), spec, GPU_COSTS)


def by_fingerprint(tiers, _identity, old_identity, capabilities):
    return StoredSequences(tiers, old_identity, old_identity, capabilities)


@pytest.fixture(params=["llama", "lfm2"])
def path(request, tmp_path):
    """A model, beside a disk cache and a slot file with the names and labels of release 0.1."""
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=1024, architecture=request.param)
    with (
        patch("worker.slots.assembly.StoredSequences", by_fingerprint),
        patch.object(Labels, "written", Labels.fingerprint),
        patch.object(SlotFolder, "_layout_for", lambda folder, _: folder._layout),
    ):
        ask(old := start(path), PROMPT, n_predict=1)
        old.run(SlotSave(id=10**6, filename="a.slot"), until=SlotSaved)
        old.rest()
    return path


def restores_state(bench):
    results = bench.run(SlotRestore(id=10**6, slot=1, filename="a.slot"), until=SlotRestored)
    return next(result.cached for result in results if isinstance(result, SlotRestored))


def n_cached(bench):
    return ask(bench, PROMPT + text(2, 9))[0].n_cached


def test_an_unchanged_model_keeps_its_entries_and_its_slot_files(path):
    assert n_cached(start(path)) == 600
    assert restores_state(start(path))


def test_a_model_that_has_changed_since_gets_neither_whatever_its_mtime(path):
    with_rows_swapped(path, path.with_name("new"), 97, 98).replace(path)
    os.utime(path, (time.time() - 1000,) * 2)
    assert n_cached(start(path)) == 0
    assert not restores_state(start(path))


def test_an_adopted_entry_stays_with_its_bytes_and_serves_no_others(path):
    start(path)
    other = with_rows_swapped(path, path.with_name("other.gguf"), 97, 98)
    assert n_cached(start(other)) == 0
    path.touch()
    assert n_cached(start(path)) == 600
