"""A token is the same from a device's candidates or a whole row, alone or in any batch."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.model import NO_TOKEN
from protocol.params import Params
from protocol.tasks import Completion
from tests.vocabularies import vocabulary_of
from worker.engine.grammars import GrammarMatcher
from worker.engine.interface import N_CANDIDATES, HostRows
from worker.sampling.batch_sampler import BatchSampler
from worker.sampling.sampler import Sampler

BIAS = st.tuples(st.integers(0, 271), st.sampled_from([-math.inf, -2.0, 9.0]))
PARAMS = st.builds(
    Params,
    seed=st.integers(0, 2**31),
    temperature=st.sampled_from([0.0, 0.3, 1.0, 2.0]),
    top_k=st.sampled_from([1, 3, 40, 100, N_CANDIDATES]),
    top_p=st.sampled_from([0.0, 0.5, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    min_keep=st.sampled_from([0, 2, 50]),
    repeat_penalty=st.sampled_from([1.0, 1.3, 0.5]),
    presence_penalty=st.sampled_from([0.0, 1.5, 50.0, -8.0]),
    frequency_penalty=st.sampled_from([0.0, 0.4]),
    repeat_last_n=st.sampled_from([0, 64, -1]),
    logit_bias=st.lists(BIAS, max_size=2).map(tuple),
    ignore_eos=st.booleans(),
)
GUIDES = st.sampled_from(["", "", "start: /[0-9]+/", "start: /[^0-9]+/"])


class DeviceRows(HostRows):
    def __init__(self, rows):
        super().__init__(rows)
        ids = np.argpartition(-rows, N_CANDIDATES)[:, :N_CANDIDATES].astype(np.int32)
        self.best = ids, np.take_along_axis(rows, ids, 1)


def sampler_of(path, params, guide="", prompt=()):
    vocabulary = vocabulary_of(path)
    compiled = GrammarMatcher.compiled(guide, vocabulary) if guide else None
    return Sampler(Completion(tokens=b"", params=params), prompt, vocabulary, 512, compiled)


@given(
    st.lists(st.tuples(PARAMS, GUIDES), min_size=1, max_size=5), st.integers(0, 999), st.booleans()
)
def test_every_path_picks_the_token_that_llama_cpps_samplers_leave(tiny_path, tasks, seed, ties):
    rows = np.random.default_rng(seed).normal(0, 3, (len(tasks), 272)).astype(np.float32)
    rows[:, :128] = rows[:, :128].round() if ties else rows[:, :128]
    prompts = [np.argsort(row)[-150:].tolist() * 2 for row in rows]
    samplers = [sampler_of(tiny_path, *task, own) for task, own in zip(tasks, prompts, strict=True)]
    places = list(range(len(tasks)))
    tokens = BatchSampler(samplers, places).sample(HostRows(rows.copy()))
    for kind in (HostRows, DeviceRows)[: 2 - ties]:  # a device may cut a tie anywhere
        assert BatchSampler(samplers, places).sample(kind(rows.copy())) == tokens
        assert [
            BatchSampler([samplers[n]], [n]).sample(kind(rows.copy()))[0] for n in places
        ] == tokens
    if not ties:
        native = [
            sampler_of(tiny_path, replace(params, post_sampling_probs=True), guide, own)
            for (params, guide), own in zip(tasks, prompts, strict=True)
        ]
        assert [own.sample(row)[0] for own, row in zip(native, rows, strict=True)] == tokens


@pytest.mark.parametrize("n_rows", [1, 2])
@pytest.mark.parametrize("value", [-np.inf, np.nan, np.inf])
def test_a_row_with_no_usable_logit_gives_no_token(tiny_path, value, n_rows):
    samplers = [sampler_of(tiny_path, Params())] * n_rows
    rows = np.full((n_rows, 272), value, np.float32)
    for kind in (HostRows, DeviceRows):
        assert BatchSampler(samplers, [*range(n_rows)]).sample(kind(rows)) == [NO_TOKEN] * n_rows
