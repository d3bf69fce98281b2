"""The MTP head, in the real loop, against llama-server's drafts on the same generated file."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from protocol.costs import Costs
from protocol.launch.values import SpecType
from protocol.params import Params
from protocol.results import Final, Partial
from protocol.tasks import Completion
from protocol.tokens import pack, unpack
from tests.engines import Bench, engine_of, spec_of
from tests.reference.mtp import N_DRAFTED, N_TOKENS, PROMPTS, headed_model
from worker.drafting.proposer import DraftedStream

PEER = json.loads((Path(__file__).parents[2] / "reference/mtp.json").read_text())
FLAT = Costs(((1, 1.0), (512, 1.0)))  # so every draft is checked
PARAMS = Params(
    temperature=0, n_predict=N_TOKENS, speculative_n_min=N_DRAFTED, speculative_n_max=N_DRAFTED
)


def bench_of(path, **settings):
    spec = spec_of(path, 4, 256, speculation=(SpecType.DRAFT_MTP,), **settings)
    return Bench(engine_of(spec), spec, FLAT)


def task(n, id=0):
    return Completion(id=id or n + 1, slot=n % 4, tokens=pack(PROMPTS[n]), params=PARAMS)


@pytest.fixture
def outcomes(monkeypatch):
    """Each task's tokens, all that was drafted for it, and how much of that was right."""
    drafted, record_result = defaultdict(list), DraftedStream.record_result

    def noting(stream, n_drafted, n_accepted):
        drafted[stream.task.id] += stream.sequence.draft.tokens[:n_drafted]
        record_result(stream, n_drafted, n_accepted)

    def run(bench, *tasks):
        results = bench.run(*tasks, until=Final)
        accepted = {r.id: r.n_accepted for r in results if isinstance(r, Final)}
        tokens = defaultdict(list)
        for partial in (r for r in results if isinstance(r, Partial)):
            tokens[partial.id] += unpack(partial.tokens)
        return [(tokens[own.id], drafted[own.id], accepted[own.id]) for own in tasks]

    monkeypatch.setattr(DraftedStream, "record_result", noting)
    return run


def assert_as_the_peer(outcome, peer):
    """It goes on drafting where a whole draft no longer fits the reply, which is twice at most."""
    tokens, drafted, n_accepted = outcome
    assert tokens == peer["tokens"]
    assert drafted == peer["drafted"][: len(drafted)]
    assert len(drafted) >= len(peer["drafted"]) - 2 * N_DRAFTED
    assert 0 < n_accepted < len(drafted)


@pytest.mark.parametrize("gpu", [False, True], ids=["CPU", "simulated GPU"])
@pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file of its own"])
def test_it_drafts_as_llama_server_does(tmp_path, outcomes, apart, gpu):
    path = headed_model(tmp_path / "m.gguf", only="trunk" * apart)
    head = str(headed_model(tmp_path / "head.gguf", only="head")) if apart else ""
    bench = bench_of(path, gpu=gpu, draft_model=head)
    for n, peer in enumerate(PEER):
        assert_as_the_peer(*outcomes(bench, task(n)), peer)


def test_streams_side_by_side_get_the_drafts_that_they_get_alone(tmp_path, outcomes):
    together = outcomes(bench_of(headed_model(tmp_path / "m.gguf")), *map(task, range(4)))
    for outcome, peer in zip(together, PEER, strict=False):
        assert_as_the_peer(outcome, peer)


def test_it_goes_on_from_a_cached_prompt_that_it_has_not_seen(tmp_path, outcomes):
    bench, longest = bench_of(headed_model(tmp_path / "m.gguf")), len(PROMPTS) - 1
    [(_, _, n_cold)] = outcomes(bench, task(longest))
    for id, slot in enumerate((1, 0), 10):
        [(tokens, _, n_accepted)] = outcomes(bench, replace(task(longest, id), slot=slot))
        assert bench.kv.slots[slot].n_cached > 100
        assert tokens == PEER[longest]["tokens"]
        assert n_accepted > n_cold / 2


def test_a_least_length_that_the_cache_cannot_take_back_is_lowered_to_what_it_can(tmp_path):
    bench = bench_of(headed_model(tmp_path / "m.gguf"), n_rollback=3)
    params = replace(PARAMS, speculative_n_min=5, speculative_n_max=16)
    end = bench.run(replace(task(1), params=params), until=Final)[-1]
    assert end.n_drafted == 3 * end.n_drafts > 0
