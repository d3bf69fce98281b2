"""The deterministic sampler stages, which llama.cpp runs."""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from protocol.params import Params
from protocol.stages import Stage
from worker.engine.library import llama_cpp
from worker.engine.native import Pointer, c_array
from worker.engine.vocabulary import Vocabulary


class NativeStage(NamedTuple):
    """A stage of llama.cpp's: whether some parameters turn it on, and how to create it."""

    in_use: Callable[[Params], bool]
    create: Callable[[Params, Vocabulary], Pointer]


def _penalizes(p: Params) -> bool:
    return bool(
        p.repeat_last_n and (p.repeat_penalty != 1 or p.frequency_penalty or p.presence_penalty)
    )


def _create_penalties(p: Params, vocabulary: Vocabulary) -> Pointer:
    return llama_cpp.llama_sampler_init_penalties(
        vocabulary.size, p.repeat_last_n, p.repeat_penalty, p.frequency_penalty, p.presence_penalty
    )


class _DryTemplate:
    """An unused DRY sampler for tasks to clone, as finding its breakers reads the vocabulary."""

    def __init__(
        self, vocabulary: Vocabulary, numbers: tuple[float, ...], breakers: tuple[str, ...]
    ) -> None:
        texts = c_array(ctypes.c_char_p, [text.encode() for text in breakers])
        self.pointer = llama_cpp.llama_sampler_init_dry(
            vocabulary.pointer, *numbers, texts, len(texts)
        )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self.pointer)


_dry_template = lru_cache(maxsize=16)(_DryTemplate)


def _create_dry(p: Params, vocabulary: Vocabulary) -> Pointer:
    base = p.dry_base if p.dry_base >= 1 else Params().dry_base
    numbers = p.dry_multiplier, base, p.dry_allowed_length, p.dry_penalty_last_n
    template = _dry_template(vocabulary, numbers, p.dry_sequence_breakers)
    return llama_cpp.llama_sampler_clone(template.pointer)


NATIVE_STAGES = {
    Stage.PENALTIES: NativeStage(_penalizes, _create_penalties),
    Stage.DRY: NativeStage(lambda p: bool(p.dry_multiplier and p.dry_penalty_last_n), _create_dry),
    Stage.TOP_N_SIGMA: NativeStage(
        lambda p: p.top_n_sigma > 0,
        lambda p, _: llama_cpp.llama_sampler_init_top_n_sigma(p.top_n_sigma),
    ),
    Stage.TOP_K: NativeStage(
        lambda p: p.top_k > 0, lambda p, _: llama_cpp.llama_sampler_init_top_k(p.top_k)
    ),
    Stage.TYPICAL: NativeStage(
        lambda p: p.typical_p < 1,
        lambda p, _: llama_cpp.llama_sampler_init_typical(p.typical_p, p.min_keep),
    ),
    Stage.TOP_P: NativeStage(
        lambda p: p.top_p < 1, lambda p, _: llama_cpp.llama_sampler_init_top_p(p.top_p, p.min_keep)
    ),
    Stage.MIN_P: NativeStage(
        lambda p: p.min_p > 0, lambda p, _: llama_cpp.llama_sampler_init_min_p(p.min_p, p.min_keep)
    ),
    Stage.TEMPERATURE: NativeStage(
        lambda p: p.temperature != 1 or p.dynatemp_range > 0,
        lambda p, _: llama_cpp.llama_sampler_init_temp_ext(
            p.temperature, p.dynatemp_range, p.dynatemp_exponent
        ),
    ),
    Stage.INFILL: NativeStage(
        lambda _: True,
        lambda _, vocabulary: llama_cpp.llama_sampler_init_infill(vocabulary.pointer),
    ),
}
STATEFUL_STAGES = {Stage.PENALTIES, Stage.DRY}  # the stages that must be told of each token


class NativeChain:
    """Consecutive stages, as one of llama.cpp's sampler chains."""

    def __init__(self, stages: Iterable[Stage], params: Params, vocabulary: Vocabulary) -> None:
        chain_params = llama_cpp.llama_sampler_chain_params(no_perf=True)
        self.pointer = llama_cpp.llama_sampler_chain_init(chain_params)
        weakref.finalize(self, llama_cpp.llama_sampler_free, self.pointer)
        for stage in stages:
            sampler = NATIVE_STAGES[stage].create(params, vocabulary)
            llama_cpp.llama_sampler_chain_add(self.pointer, sampler)

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self.pointer, token)


def chains_around_xtc(
    stages: list[Stage], params: Params, vocabulary: Vocabulary
) -> list[NativeChain]:
    """Split the stages into chains at each XTC, which is random and so runs in our code."""
    runs: list[list[Stage]] = [[]]
    for stage in stages:
        if stage is Stage.XTC:
            runs.append([])
        else:
            runs[-1].append(stage)
    return [NativeChain(run, params, vocabulary) for run in runs]


def stages_in_use(params: Params) -> list[Stage]:
    """Return the stages before the draw that have an effect. Mirostat leaves only temperature."""

    def in_use(stage: Stage) -> bool:
        if stage is Stage.XTC:
            return params.xtc_probability > 0 and params.xtc_threshold <= 0.5
        return stage is not Stage.ADAPTIVE_P and NATIVE_STAGES[stage].in_use(params)

    order = (Stage.TEMPERATURE,) if params.mirostat else params.samplers
    return [stage for stage in order if in_use(stage)]
