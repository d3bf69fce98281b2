"""The stages of a sampler chain, and the parsing of their names."""

import re
from collections.abc import Iterable
from enum import StrEnum


class Stage(StrEnum):
    """One sampler in a chain, as --samplers names it."""

    PENALTIES = "penalties"
    DRY = "dry"
    TOP_N_SIGMA = "top_n_sigma"
    TOP_K = "top_k"
    TYPICAL = "typ_p"
    TOP_P = "top_p"
    MIN_P = "min_p"
    XTC = "xtc"
    TEMPERATURE = "temperature"
    INFILL = "infill"
    ADAPTIVE_P = "adaptive_p"  # last, wherever it is listed


# Nearly every task holds these, and an older worker refuses a stage that it does not know.
DEFAULT_STAGES = (
    Stage.PENALTIES,
    Stage.DRY,
    Stage.TOP_N_SIGMA,
    Stage.TOP_K,
    Stage.TYPICAL,
    Stage.TOP_P,
    Stage.MIN_P,
    Stage.XTC,
    Stage.TEMPERATURE,
)
MAX_STAGES = 32

_LETTERS = {
    "e": Stage.PENALTIES,
    "d": Stage.DRY,
    "s": Stage.TOP_N_SIGMA,
    "k": Stage.TOP_K,
    "y": Stage.TYPICAL,
    "p": Stage.TOP_P,
    "m": Stage.MIN_P,
    "x": Stage.XTC,
    "t": Stage.TEMPERATURE,
    "i": Stage.INFILL,
    "a": Stage.ADAPTIVE_P,
}
_NAMES = {stage.value.replace("_", ""): stage for stage in Stage} | {
    "nucleus": Stage.TOP_P,
    "temp": Stage.TEMPERATURE,
    "typ": Stage.TYPICAL,
    "typical": Stage.TYPICAL,
    "typicalp": Stage.TYPICAL,
}
# Frontends list these even when they do not use them. Without their parameters they do nothing.
_IGNORED_NAMES = {"tfs", "tfsz"}


def stages_named(names: Iterable[str]) -> tuple[Stage, ...]:
    """Return the stages with these names or aliases, whatever their case and punctuation."""
    stages = []
    for name in names:
        key = re.sub(r"[-_\s]", "", name.lower())
        if key in _NAMES:
            stages.append(_NAMES[key])
        elif key and key not in _IGNORED_NAMES:
            raise ValueError(f"{name!r} is no sampler; use {', '.join(Stage)}")
    if len(stages) > MAX_STAGES:
        raise ValueError(f"the limit is {MAX_STAGES} samplers")
    return tuple(stages)


def parse_stages(text: str) -> tuple[Stage, ...]:
    """Parse a list of samplers such as `top_k;temperature`, or its short form `kt`."""
    if set(text) <= _LETTERS.keys() and text not in _NAMES:
        return stages_named(_LETTERS[letter] for letter in text)
    return stages_named(re.split("[;,]", text))
