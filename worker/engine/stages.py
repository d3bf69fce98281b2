"""The deterministic sampler stages, which llama.cpp runs."""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import llama_cpp

from protocol.params import Params
from protocol.stages import Stage
from worker.engine.native import Pointer, c_array
from worker.engine.vocabulary import Vocabulary


class Recipe(NamedTuple):
    in_use: Callable[[Params], bool]
    make: Callable[[Params, Vocabulary], Pointer]


def _penalizes(p: Params) -> bool:
    return bool(
        p.repeat_last_n and (p.repeat_penalty != 1 or p.frequency_penalty or p.presence_penalty)
    )


def _penalties(p: Params, vocabulary: Vocabulary) -> Pointer:
    return llama_cpp.llama_sampler_init_penalties(
        vocabulary.size, p.repeat_last_n, p.repeat_penalty, p.frequency_penalty, p.presence_penalty
    )


class _Dry:
    """Finding the breakers reads the whole vocabulary, so tasks clone one that has done it."""

    def __init__(
        self, vocabulary: Vocabulary, numbers: tuple[float, ...], breakers: tuple[str, ...]
    ) -> None:
        texts = c_array(ctypes.c_char_p, [text.encode() for text in breakers])
        self.pointer = llama_cpp.llama_sampler_init_dry(
            vocabulary.pointer, *numbers, texts, len(texts)
        )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self.pointer)


_unused_dry = lru_cache(maxsize=16)(_Dry)


def _dry(p: Params, vocabulary: Vocabulary) -> Pointer:
    base = p.dry_base if p.dry_base >= 1 else Params().dry_base
    numbers = p.dry_multiplier, base, p.dry_allowed_length, p.dry_penalty_last_n
    return llama_cpp.llama_sampler_clone(
        _unused_dry(vocabulary, numbers, p.dry_sequence_breakers).pointer
    )


RECIPES = {
    Stage.PENALTIES: Recipe(_penalizes, _penalties),
    Stage.DRY: Recipe(lambda p: bool(p.dry_multiplier and p.dry_penalty_last_n), _dry),
    Stage.TOP_N_SIGMA: Recipe(
        lambda p: p.top_n_sigma > 0,
        lambda p, _: llama_cpp.llama_sampler_init_top_n_sigma(p.top_n_sigma),
    ),
    Stage.TOP_K: Recipe(
        lambda p: p.top_k > 0, lambda p, _: llama_cpp.llama_sampler_init_top_k(p.top_k)
    ),
    Stage.TYPICAL: Recipe(
        lambda p: p.typical_p < 1,
        lambda p, _: llama_cpp.llama_sampler_init_typical(p.typical_p, p.min_keep),
    ),
    Stage.TOP_P: Recipe(
        lambda p: p.top_p < 1, lambda p, _: llama_cpp.llama_sampler_init_top_p(p.top_p, p.min_keep)
    ),
    Stage.MIN_P: Recipe(
        lambda p: p.min_p > 0, lambda p, _: llama_cpp.llama_sampler_init_min_p(p.min_p, p.min_keep)
    ),
    Stage.TEMPERATURE: Recipe(
        lambda p: p.temperature != 1 or p.dynatemp_range > 0,
        lambda p, _: llama_cpp.llama_sampler_init_temp_ext(
            p.temperature, p.dynatemp_range, p.dynatemp_exponent
        ),
    ),
    Stage.INFILL: Recipe(
        lambda _: True,
        lambda _, vocabulary: llama_cpp.llama_sampler_init_infill(vocabulary.pointer),
    ),
}
REMEMBERING = {Stage.PENALTIES, Stage.DRY}  # the stages that must be told of each token


class Chain:
    """Stages that follow one another, as one of llama.cpp's samplers."""

    def __init__(self, stages: Iterable[Stage], params: Params, vocabulary: Vocabulary) -> None:
        self.pointer = llama_cpp.llama_sampler_chain_init(
            llama_cpp.llama_sampler_chain_params(no_perf=True)
        )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self.pointer)
        for stage in stages:
            llama_cpp.llama_sampler_chain_add(self.pointer, RECIPES[stage].make(params, vocabulary))

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self.pointer, token)


def chains_around_xtc(stages: list[Stage], params: Params, vocabulary: Vocabulary) -> list[Chain]:
    """XTC is random and so ours. It runs between each of these and the next."""
    runs: list[list[Stage]] = [[]]
    for stage in stages:
        if stage is Stage.XTC:
            runs.append([])
        else:
            runs[-1].append(stage)
    return [Chain(run, params, vocabulary) for run in runs]


def stages_in_use(params: Params) -> list[Stage]:
    """Those before the draw that change anything. Mirostat replaces all but the temperature."""
    listed = [stage for stage in params.samplers if stage is not Stage.ADAPTIVE_P]
    order = [Stage.TEMPERATURE] if params.mirostat else listed
    xtc = params.xtc_probability > 0 and params.xtc_threshold <= 0.5
    return [s for s in order if (xtc if s is Stage.XTC else RECIPES[s].in_use(params))]
