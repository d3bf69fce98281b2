"""The MTP head, in the real loop, against llama-server's drafts on the same generated file."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.params import Params
from protocol.results import Final, Partial
from protocol.tasks import Completion
from protocol.tokens import pack, unpack
from tests.engines import Bench, engine_of, spec_of
from tests.reference.mtp import N_DRAFTED, N_TOKENS, PROMPTS, headed_model

PEER = json.loads((Path(__file__).parents[2] / "reference/mtp.json").read_text())
FLAT = Costs(((1, 1.0), (512, 1.0)))  # so every draft is checked
PARAMS = Params(
    temperature=0, n_predict=N_TOKENS, speculative_n_min=N_DRAFTED, speculative_n_max=N_DRAFTED
)


def bench_of(path, n_cells=1024, **settings):
    spec = spec_of(path, 4, 256, n_cells, speculation=(DraftSource.MTP,), **settings)
    return Bench(engine_of(spec), spec, FLAT)


def task(n, id=0):
    return Completion(id=id or n + 1, slot=n % 4, tokens=pack(PROMPTS[n]), params=PARAMS)


def outcomes(bench, *tasks):
    results = bench.run(*tasks, until=Final)
    finals = {r.id: r for r in results if isinstance(r, Final)}
    partials = [r for r in results if isinstance(r, Partial)]
    return [
        {
            "tokens": unpack(b"".join(r.tokens for r in partials if r.id == own.id)),
            "draft_n": finals[own.id].n_drafted,
            "draft_n_accepted": finals[own.id].n_accepted,
        }
        for own in tasks
    ]


@pytest.mark.parametrize("gpu", [False, True], ids=["CPU", "simulated GPU"])
@pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file of its own"])
def test_it_drafts_as_llama_server_does(tmp_path, apart, gpu):
    path = headed_model(tmp_path / "m.gguf", only="trunk" * apart)
    head = str(headed_model(tmp_path / "head.gguf", only="head")) if apart else ""
    bench = bench_of(path, gpu=gpu, draft_model=head)
    assert [outcomes(bench, task(n))[0] for n in range(len(PROMPTS))] == PEER
    assert all(0 < each["draft_n_accepted"] < each["draft_n"] for each in PEER)


def test_streams_side_by_side_get_the_drafts_that_they_get_alone(tmp_path):
    together = outcomes(bench_of(headed_model(tmp_path / "m.gguf")), *map(task, range(4)))
    for ours, peer in zip(together, PEER, strict=False):
        assert ours["tokens"] == peer["tokens"]
        assert ours["draft_n_accepted"] == pytest.approx(peer["draft_n_accepted"], abs=4)


def test_it_goes_on_from_a_cached_prompt_that_it_has_not_seen(tmp_path):
    bench = bench_of(headed_model(tmp_path / "m.gguf"))
    longest = len(PROMPTS) - 1
    for id, slot in enumerate((0, 0, 1), 1):
        [ours] = outcomes(bench, replace(task(longest, id), slot=slot))
        assert bench.kv.slots[slot].n_cached > 100 or id == 1
        assert ours["tokens"] == PEER[longest]["tokens"]
        assert ours["draft_n_accepted"] > PEER[longest]["draft_n_accepted"] / 2
