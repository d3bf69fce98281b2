"""Rotary position embeddings, and the ways in which checkpoints stretch them."""

import numpy as np

from worker.models.convert.config import Config
from worker.models.convert.weights import Floats, Tensor
from worker.models.convert.writer import Metadata


def describe_rope(config: Config, head: int) -> tuple[Metadata, dict[str, Tensor]]:
    # transformers 5 gathers under rope_parameters what was rope_theta and rope_scaling.
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    config.require("partial_rotary_factor", 1)
    rope.require("partial_rotary_factor", 1)
    base = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    metadata: Metadata = {"llama.rope.dimension_count": head, "llama.rope.freq_base": base}
    type_key = "type" if "rope_type" not in rope.values else "rope_type"
    match rope.get(type_key, "default"):
        case "default":
            return metadata, {}
        case "linear":
            return metadata | _scaling("linear", rope), {}
        case "yarn":
            return metadata | _scaling("yarn", rope) | _yarn(config, rope), {}
        case "llama3":
            divisors = _llama3_divisors(rope, base, head)
            return metadata, {"rope_freqs.weight": Tensor(divisors.shape, lambda: [divisors])}
        case _:
            raise rope.refuse(type_key, "default, linear, yarn or llama3")


def _scaling(kind: str, rope: Config) -> Metadata:
    return {"llama.rope.scaling.type": kind, "llama.rope.scaling.factor": rope.number("factor")}


def _yarn(config: Config, rope: Config) -> Metadata:
    # For this architecture, llama.cpp takes none of YaRN's finer settings from the file.
    rope.require("beta_fast", 32)
    rope.require("beta_slow", 1)
    rope.require("truncate", True)
    for key in ("attention_factor", "mscale", "mscale_all_dim"):
        rope.require(key)
    n_ctx = rope.count("original_max_position_embeddings", config.count("max_position_embeddings"))
    return {"llama.rope.scaling.original_context_length": n_ctx}


def _llama3_divisors(rope: Config, base: float, head: int) -> Floats:
    """What to divide each frequency by: 1 for fast ones, `factor` for slow ones, a ramp between."""
    factor = rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.refuse("high_freq_factor", f"at least low_freq_factor, {low}")
    frequencies = base ** (-np.arange(0, head, 2) / head)
    turns = rope.count("original_max_position_embeddings") * frequencies / (2 * np.pi)
    return (1 / np.interp(turns, [low, high], [1 / factor, 1])).astype(np.float32)
