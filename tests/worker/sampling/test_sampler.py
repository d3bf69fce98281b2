import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.params import Params
from protocol.stages import Stage
from protocol.tasks import Completion, Resume
from tests.vocabularies import vocabulary_of
from worker.engine.candidates import Candidates
from worker.engine.grammars import Gbnf
from worker.engine.library import llama_cpp
from worker.sampling.sampler import Sampler
from worker.sampling.shortlist import shortlist

ODDS = {10: 0.5, 11: 0.25, 12: 0.15, 13: 0.07, 14: 0.03}
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 1}
ADAPTIVE = {"samplers": (Stage.ADAPTIVE_P,), "adaptive_target": 0.2, "adaptive_decay": 0.5}


@pytest.fixture(scope="module")
def make(tiny_path):
    vocabulary = vocabulary_of(tiny_path)

    def make(prompt=(1,), choice=0, resume=None, **params):
        task = Completion(
            tokens=b"",
            params=Params(**OFF | params),
            choice=choice,
            score_output=True,
            resume=resume or Resume(),
        )
        gbnf_checker = Gbnf(params["grammar"], vocabulary) if "grammar" in params else None
        return Sampler(task, list(prompt), vocabulary, 512, gbnf_checker=gbnf_checker)

    return make


def logits(odds=ODDS):
    row = np.full(272, -np.inf, np.float32)
    row[list(odds)] = np.log(list(odds.values()))
    return row


def draws(sampler, n, row=None):
    tokens = []
    for _ in range(n):
        tokens.append(sampler.sample(logits() if row is None else row.copy())[0])
        sampler.accept(tokens[-1])
    return tokens


def left(make, **params):
    _, scorer = make(post_sampling_probs=True, n_probs=10, **params).sample(logits())
    return {each.token: math.exp(each.logprob) for each in scorer().top}


def weights(*values):
    return {10 + place: value / sum(values) for place, value in enumerate(values) if value}


@pytest.mark.parametrize(
    ("params", "odds"),
    [
        ({}, ODDS),
        ({"top_k": 2}, weights(0.5, 0.25)),
        ({"top_p": 0.8}, weights(0.5, 0.25, 0.15)),
        ({"top_p": 0.1, "min_keep": 2}, weights(0.5, 0.25)),
        ({"min_p": 0.2}, weights(0.5, 0.25, 0.15)),
        ({"typical_p": 0.2}, weights(0, 1)),
        ({"top_n_sigma": 1.0}, weights(0.5, 0.25)),
        ({"temperature": 0.5}, weights(*(p**2 for p in ODDS.values()))),
        ({"temperature": 1e-30}, weights(1)),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.2}, weights(0, 0.25, 0.15, 0.07, 0.03)),
        (
            {"xtc_probability": 1.0, "xtc_threshold": 0.2, "top_k": 3, "temperature": 0.5},
            weights(0, 0.25**2, 0.15**2),
        ),
        ({"logit_bias": ((10, -math.inf), (11, math.log(2)))}, weights(0, 0.5, 0.15, 0.07, 0.03)),
        (
            {"prompt": (10, 10), "presence_penalty": math.log(2)},
            weights(0.25, 0.25, 0.15, 0.07, 0.03),
        ),
        (
            {"prompt": (10, 10), "frequency_penalty": math.log(2)},
            weights(0.125, 0.25, 0.15, 0.07, 0.03),
        ),
        (
            {"prompt": (11,), "repeat_penalty": 2.0, "repeat_last_n": -1},
            weights(0.5, 0.0625, 0.15, 0.07, 0.03),
        ),
        ({"prompt": (11, 1), "repeat_penalty": 2.0, "repeat_last_n": 1}, ODDS),
        (
            {"prompt": (65, 66, 11, 65, 66), "dry_multiplier": math.log(5)},
            weights(0.5, 0.05, 0.15, 0.07, 0.03),
        ),
        ({"mirostat": 2, "mirostat_tau": 1.2, "top_k": 1}, weights(0.5, 0.25)),
        ({"adaptive_target": 0.2}, ODDS),
        (ADAPTIVE | {"adaptive_target": -1.0}, ODDS),
        (
            ADAPTIVE | {"samplers": (Stage.ADAPTIVE_P, Stage.TEMPERATURE), "temperature": 0.0},
            weights(1),
        ),
        ({"samplers": (Stage.TOP_P,), "top_k": 1, "temperature": 0.0}, ODDS),
        (
            {"samplers": (Stage.TEMPERATURE, Stage.TOP_P), "temperature": 0.25, "top_p": 0.8},
            weights(1),
        ),
    ],
)
def test_each_stage_leaves_the_probabilities_that_it_should(make, params, odds):
    assert left(make, **params) == pytest.approx(odds, abs=1e-4)


def test_a_dynamic_temperature_follows_the_entropy(make):
    entropy = -sum(p * math.log(p) for p in ODDS.values()) / math.log(len(ODDS))
    wanted = weights(*(p ** (1 / (0.5 + entropy)) for p in ODDS.values()))
    assert left(make, top_k=5, dynatemp_range=0.5) == pytest.approx(wanted, abs=1e-4)


def test_tokens_are_drawn_as_often_as_their_probabilities_say(make):
    counts = Counter(draws(make(), 3000))
    assert {token: n / 3000 for token, n in counts.items()} == pytest.approx(ODDS, abs=0.025)


def test_a_grammar_does_not_skew_the_tokens_that_it_allows(make):
    counts = Counter(draws(make(grammar=r"root ::= [\x0b\x0c]*"), 2000))
    assert {token: n / 2000 for token, n in counts.items()} == pytest.approx(
        weights(0, 0.25, 0.15), abs=0.03
    )


def test_adaptive_p_weighs_tokens_as_llama_cpp_does_after_the_same_picks(make):
    theirs, candidates = llama_cpp.llama_sampler_init_adaptive_p(0.2, 0.5, 1), Candidates(272)
    ours = make(**ADAPTIVE, post_sampling_probs=True, n_probs=5)
    for _ in range(12):
        token, scorer = ours.sample(logits())
        ours.accept(token)
        for _ in range(10_000):  # until theirs happens to pick the same
            candidates.set(logits())
            candidates.apply(theirs)
            if candidates._array.selected == token:
                break
        llama_cpp.llama_sampler_accept(theirs, token)
        odds = {each.token: math.exp(each.logprob) for each in scorer().top}
        assert odds == pytest.approx({t: candidates.probabilities()[t] for t in ODDS}, abs=1e-4)
    llama_cpp.llama_sampler_free(theirs)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_steers_towards_its_target_surprise(make, version):
    zipf = logits({token: 1 / (token + 1) ** 1.2 for token in range(256)})
    calm, wild = (
        np.mean(draws(make(mirostat=version, mirostat_tau=tau), 300, zipf)[100:])
        for tau in (1.5, 4.5)
    )
    assert calm < 2 < 8 < wild


@pytest.mark.parametrize(
    "params", [{}, {"xtc_probability": 0.5}, {"mirostat": 2}, ADAPTIVE, {"frequency_penalty": 0.3}]
)
def test_a_replayed_sampler_goes_on_as_the_first_would_have(make, params):
    first = make(**params)
    begun = draws(first, 20)
    second = make(resume=Resume(mu=first.mu), **params)
    for token in begun:
        second.accept(token)
    assert draws(second, 30) == draws(first, 30)


def test_seeds_and_choices_each_have_their_own_numbers(make):
    samplers = [make(), make(seed=0), make(choice=1)]
    assert len({tuple(draws(sampler, 30)) for sampler in samplers}) == 3


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_ruling_out_every_token_is_an_error_and_not_a_crash(make, temperature):
    with pytest.raises(ValueError, match="no token is left"):
        make(grammar='root ::= "z"', temperature=temperature).sample(logits())


@pytest.mark.parametrize("n_vocab", [600, 49_152, 50_257, 151_936, 151_665])
@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.integers(1, 200), st.sampled_from([0, 0.5, 0.999, 1]))
def test_the_shortlist_holds_the_k_best_and_no_banned_token(n_vocab, seed, k, banned):
    random = np.random.default_rng(seed)
    row = random.normal(size=n_vocab).astype(np.float32).round(2)
    row[-1] = 9  # in no group
    row[random.random(n_vocab) < banned] = -np.inf
    best = np.sort(row[np.isfinite(row)])[-k:]
    assert np.sort(row[shortlist(row, k)])[-k:].tolist() == best.tolist()


def test_a_bias_does_not_reach_the_reported_probabilities(make):
    _, scorer = make(logit_bias=((10, -math.inf),), n_probs=1).sample(logits())
    [best] = scorer().top
    assert (best.token, math.exp(best.logprob)) == (10, pytest.approx(0.5))
