"""The sampling and stopping parameters of a generation.

A parameter is declared here once. Its request field, the flags that set its default, its entry in
`/props` and its wire format all follow from the declaration.
"""

import re
from dataclasses import dataclass
from typing import Annotated

from protocol.options import INT32_MAX, Option, unescape
from protocol.stages import DEFAULT_STAGES, Stage, parse_stages

RANDOM_SEED = 0xFFFFFFFF
UNLIMITED = -1
MAX_PROBS = 256
_HUGE = 1e6  # beyond any use, and far from overflowing a float32


def _parse_bias(text: str) -> tuple[tuple[int, float]]:
    match = re.fullmatch(r"(\d+)([+-](?:\d{1,6}\.?\d*|\.\d+)|-inf)", text.strip())
    if not match:
        raise ValueError("write a token id and a signed bias, as in 15043+1")
    return ((int(match[1]), float(match[2])),)


def _parse_breaker(text: str) -> tuple[str, ...]:
    return () if text == "none" else (unescape(text),)


def _parse_stop(text: str) -> tuple[str, ...]:
    return (unescape(text),) if text else ()


def _fraction(help: str, flags: str, env: str = "") -> Option:
    return Option(help, flags, env=env, low=0, high=1, clamp=True)


def _amount(help: str, flags: str, env: str = "", low: float = -_HUGE) -> Option:
    return Option(help, flags, env=env, low=low, high=_HUGE)


def _count(help: str, flags: str = "", env: str = "", low: int = 0) -> Option:
    return Option(help, flags, env=env, low=low, high=INT32_MAX)


@dataclass(frozen=True, slots=True)
class Params:
    """The parameters of one completion. Fields are sent by position, so a new one goes last."""

    seed: Annotated[
        int,
        Option(
            "seed; by default, or with -1, a new one each time",
            "-s --seed",
            low=-(2**63),
            high=2**63 - 1,
        ),
    ] = RANDOM_SEED
    samplers: Annotated[
        tuple[Stage, ...],
        Option("sampler order", "--samplers --sampler-seq --sampling-seq", parse=parse_stages),
    ] = DEFAULT_STAGES
    temperature: Annotated[
        float,
        Option(
            "randomness; 0 is greedy",
            "--temp --temperature",
            env="LLAMA_ARG_TEMPERATURE",
            low=0,
            high=_HUGE,
            clamp=True,
        ),
    ] = 0.8
    dynatemp_range: Annotated[
        float, _amount("how far entropy may move the temperature", "--dynatemp-range")
    ] = 0.0
    dynatemp_exponent: Annotated[
        float, _amount("exponent of the dynamic temperature", "--dynatemp-exp")
    ] = 1.0
    top_k: Annotated[
        int,
        Option(
            "keep this many tokens; 0 keeps all",
            "--top-k",
            env="LLAMA_ARG_TOP_K",
            low=0,
            high=INT32_MAX,
            clamp=True,
        ),
    ] = 40
    top_p: Annotated[
        float, _fraction("keep this much probability", "--top-p", "LLAMA_ARG_TOP_P")
    ] = 0.95
    min_p: Annotated[
        float, _fraction("drop tokens below this share of the best", "--min-p", "LLAMA_ARG_MIN_P")
    ] = 0.05
    top_n_sigma: Annotated[
        float,
        _amount("keep logits within so many deviations of the best", "--top-nsigma --top-n-sigma"),
    ] = -1.0
    xtc_probability: Annotated[
        float, _fraction("chance of excluding the top choices", "--xtc-probability")
    ] = 0.0
    xtc_threshold: Annotated[
        float, _fraction("probability that makes a top choice", "--xtc-threshold")
    ] = 0.1
    typical_p: Annotated[
        float, _fraction("locally typical sampling; 1 is off", "--typical --typical-p")
    ] = 1.0
    min_keep: Annotated[int, _count("fewest tokens that a sampler may leave")] = 0
    repeat_last_n: Annotated[
        int, _count("tokens that penalties look back on; -1 is all", "--repeat-last-n", low=-1)
    ] = 64
    repeat_penalty: Annotated[
        float,
        _amount(
            "penalty for repeats; 1 is off",
            "--repeat-penalty",
            "LLAMA_ARG_REPEAT_PENALTY",
            low=1e-6,
        ),
    ] = 1.0
    presence_penalty: Annotated[
        float,
        _amount("cost of a token seen before", "--presence-penalty", "LLAMA_ARG_PRESENCE_PENALTY"),
    ] = 0.0
    frequency_penalty: Annotated[
        float,
        _amount("cost for each time seen", "--frequency-penalty", "LLAMA_ARG_FREQUENCY_PENALTY"),
    ] = 0.0
    dry_multiplier: Annotated[float, _amount("DRY penalty; 0 is off", "--dry-multiplier")] = 0.0
    dry_base: Annotated[float, _amount("growth of the DRY penalty with length", "--dry-base")] = (
        1.75
    )
    dry_allowed_length: Annotated[
        int, _count("repeat that DRY lets pass", "--dry-allowed-length")
    ] = 2
    dry_penalty_last_n: Annotated[
        int, _count("tokens that DRY looks back on; -1 is all", "--dry-penalty-last-n", low=-1)
    ] = 64
    dry_sequence_breakers: Annotated[
        tuple[str, ...],
        Option(
            "text that ends a repeat, or none",
            "--dry-sequence-breaker",
            parse=_parse_breaker,
            repeats=True,
        ),
    ] = ("\n", ":", '"', "*")
    mirostat: Annotated[
        int, Option("Mirostat version; 0 is off", "--mirostat", low=0, high=2, clamp=True)
    ] = 0
    mirostat_tau: Annotated[float, _amount("Mirostat's target surprise", "--mirostat-ent")] = 5.0
    mirostat_eta: Annotated[float, _amount("Mirostat's learning rate", "--mirostat-lr")] = 0.1
    logit_bias: Annotated[
        tuple[tuple[int, float], ...],
        Option(
            "change a token's logit, as in 15043+1",
            "-l --logit-bias",
            parse=_parse_bias,
            repeats=True,
        ),
    ] = ()
    ignore_eos: Annotated[bool, Option("never pick a token that ends the text", "--ignore-eos")] = (
        False
    )
    grammar: Annotated[
        str, Option("GBNF that the output must match", "--grammar", file_flags="--grammar-file")
    ] = ""

    n_predict: Annotated[
        int,
        Option(
            "most tokens to generate; -1 runs to the end of the context",
            "-n --predict --n-predict",
            env="LLAMA_ARG_N_PREDICT",
            low=-2,
            high=2**63 - 1,
        ),
    ] = UNLIMITED
    stop: Annotated[
        tuple[str, ...],
        Option(
            "text that ends a generation", "-r --reverse-prompt", parse=_parse_stop, repeats=True
        ),
    ] = ()
    n_indent: Annotated[int, _count("stop at a line that is indented less")] = 0
    t_max_predict_ms: Annotated[
        int, _count("after this long, stop at the end of a line", low=-1)
    ] = 0
    n_keep: Annotated[
        int, _count("prompt tokens that a context shift keeps; -1 is all", "--keep", low=-1)
    ] = 0
    n_discard: Annotated[int, _count("tokens that a context shift drops; 0 is half")] = 0

    speculative_n_max: Annotated[
        int,
        _count(
            "most tokens in a draft; 0 is none",
            "--spec-draft-n-max --draft-max --draft --draft-n",
            "LLAMA_ARG_SPEC_DRAFT_N_MAX",
        ),
    ] = 16
    speculative_n_min: Annotated[
        int,
        _count(
            "shortest draft worth checking",
            "--spec-draft-n-min --draft-min --draft-n-min",
            "LLAMA_ARG_SPEC_DRAFT_N_MIN",
        ),
    ] = 0
    speculative_p_min: Annotated[
        float,
        _fraction(
            "how sure a draft model must be",
            "--spec-draft-p-min --draft-p-min",
            "LLAMA_ARG_SPEC_DRAFT_P_MIN",
        ),
    ] = 0.75

    n_probs: Annotated[
        int, Option("likeliest tokens to report for each", low=0, high=MAX_PROBS)
    ] = 0
    post_sampling_probs: Annotated[bool, Option("report what the samplers left")] = False
    cache_prompt: Annotated[
        bool,
        Option(
            "reuse the cached start of a prompt",
            "--cache-prompt",
            negations="--no-cache-prompt",
            env="LLAMA_ARG_CACHE_PROMPT",
        ),
    ] = True

    adaptive_target: Annotated[
        float,
        Option(
            "probability that the adaptive_p sampler aims for; negative is off",
            "--adaptive-target",
            low=-_HUGE,
            high=1,
            clamp=True,
        ),
    ] = -1.0
    adaptive_decay: Annotated[
        float, Option("how slowly it forgets its last picks", "--adaptive-decay", low=0, high=0.99)
    ] = 0.9

    @property
    def adapts(self) -> bool:
        """Whether adaptive-p has any effect."""
        return self.adaptive_target >= 0 and Stage.ADAPTIVE_P in self.samplers and not self.mirostat
