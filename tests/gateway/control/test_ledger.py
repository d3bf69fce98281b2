"""The account of a host's memory. Sizes are in MiB: two cards hold 100, and the RAM 1,000."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from gateway.config.policy import HostPolicy
from gateway.control.launcher import discovery, probes
from gateway.control.launcher.allocation import print_places
from gateway.control.launcher.ledger import NO_LIMIT, Assignment, MemoryLedger
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.probes import FetchedFiles
from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import HOST, MIB, Demand, Footprint, Layout
from protocol.launch.model import ModelSettings
from worker.probe import host

GPUS = [Gpu("A", free=100 * MIB), Gpu("B", free=100 * MIB)]


def reserve(ledger, name, size, pinned):
    """A model with a place on each card, a margin of 10, and a tokenizer of 5."""
    settings = ModelSettings(aliases=(name,), margins=(10,))
    demand = Demand(settings, SimpleNamespace(tokenizer_bytes=5 * MIB))
    used = Footprint(size * MIB), Footprint(weights=20 * MIB, mapped=20 * MIB)
    assignments = [Assignment(0, None, Layout((gpu,), (), None, None, used), 0) for gpu in GPUS]
    return [in_mib(place) for place in ledger.reserve(demand, assignments, pinned)]


def in_mib(n_bytes):
    return {device: n // MIB for device, n in n_bytes.items()}


def test_models_are_placed_in_what_the_margin_the_host_tier_and_pinned_places_leave():
    ledger = MemoryLedger(1000 * MIB, GPUS, gpu_margin=MIB)
    ledger.reserve_host_tier([ModelSettings()])
    assert reserve(ledger, "m", 30, {}) == [{"A": 40, HOST: 25}, {"B": 40, HOST: 25}]
    assert in_mib(ledger.left_by({}).free) == {"A": 99, "B": 99, HOST: 750}
    assert in_mib(ledger.left_by({"m": [1]}).free) == {"A": 99, "B": 59, HOST: 725}


@pytest.mark.parametrize(
    ("flag", "size", "left"),
    [(None, 250 * MIB, 750), (0, 0, 1000), (900, 900 * MIB, 750), (-1, NO_LIMIT, 750)],
)
def test_the_host_tier_reserves_at_most_its_default(flag, size, left):
    ledger = MemoryLedger(1000 * MIB)
    assert ledger.reserve_host_tier([ModelSettings(cache_ram=flag)]) == size
    assert in_mib(ledger.capacity) == {HOST: left}


def test_pinned_models_that_overcommit_are_granted_no_more_than_there_is():
    ledger = MemoryLedger(1000 * MIB, GPUS)
    reserve(ledger, "first", 60, {})
    assert reserve(ledger, "second", 60, {"first": [0, 1]})[0]["A"] == 30


def test_the_use_of_a_gpu_counts_only_running_workers_and_no_margins():
    ledger = MemoryLedger(1000 * MIB, GPUS)
    reserve(ledger, "m", 30, {})
    assert [in_mib(gpu.models) for gpu in ledger.gpu_use({"m": [1]})] == [{}, {"m": 30}]


def test_a_routers_check_places_a_model_in_the_room_that_its_start_would_have(monkeypatch):
    files = FetchedFiles(SimpleNamespace(tokenizer_bytes=0), ())
    arrange = AsyncMock(side_effect=LaunchError("no room"))
    monkeypatch.setattr(host, "available_memory", lambda: 1000 * MIB)
    monkeypatch.setattr(discovery, "discover", AsyncMock(return_value=GPUS))
    monkeypatch.setattr(probes, "fetch_files", AsyncMock(return_value=files))
    monkeypatch.setattr(probes, "arrange_models", arrange)
    asyncio.run(print_places([ListedModel(ModelSettings())], HostPolicy(gpu_margin=MIB)))
    assert in_mib(arrange.call_args.args[1].free) == {"A": 99, "B": 99, HOST: 750}
