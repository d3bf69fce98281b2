"""Converts a checkpoint's RoPE settings, with linear, YaRN or Llama 3 scaling."""

import numpy as np

from worker.models.convert.config import Config
from worker.models.convert.weights import Floats, Tensor
from worker.models.convert.writer import Metadata


def describe_rope(config: Config, head_dim: int) -> tuple[Metadata, dict[str, Tensor]]:
    """Return the RoPE metadata, and the tensor that Llama 3's scaling needs."""
    # transformers 5 gathers under rope_parameters what was rope_theta and rope_scaling.
    section = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    rope = config.section(section)
    config.require("partial_rotary_factor", 1)
    rope.require("partial_rotary_factor", 1)
    base = rope.positive_float("rope_theta", config.positive_float("rope_theta", 10_000.0))
    metadata: Metadata = {"llama.rope.dimension_count": head_dim, "llama.rope.freq_base": base}
    type_key = "type" if "rope_type" not in rope.values else "rope_type"
    match rope.get(type_key, "default"):
        case "default":
            return metadata, {}
        case "linear":
            return metadata | _scaling("linear", rope), {}
        case "yarn":
            return metadata | _scaling("yarn", rope) | _yarn(config, rope), {}
        case "llama3":
            divisors = _llama3_divisors(rope, base, head_dim)
            return metadata, {"rope_freqs.weight": Tensor(divisors.shape, lambda: [divisors])}
        case _:
            raise rope.error(type_key, "default, linear, yarn or llama3")


def _scaling(kind: str, rope: Config) -> Metadata:
    return {
        "llama.rope.scaling.type": kind,
        "llama.rope.scaling.factor": rope.positive_float("factor"),
    }


def _yarn(config: Config, rope: Config) -> Metadata:
    # For this architecture, llama.cpp takes none of YaRN's finer settings from the file.
    rope.require("beta_fast", 32)
    rope.require("beta_slow", 1)
    rope.require("truncate", True)
    for key in ("attention_factor", "mscale", "mscale_all_dim"):
        rope.require(key)
    default = config.positive_int("max_position_embeddings")
    n_ctx = rope.positive_int("original_max_position_embeddings", default)
    return {"llama.rope.scaling.original_context_length": n_ctx}


def _llama3_divisors(rope: Config, base: float, head_dim: int) -> Floats:
    """Return each frequency's divisor: 1 for fast ones, `factor` for slow ones, a ramp between."""
    factor = rope.positive_float("factor")
    low = rope.positive_float("low_freq_factor")
    high = rope.positive_float("high_freq_factor")
    if high < low:
        raise rope.error("high_freq_factor", f"at least low_freq_factor, {low}")
    frequencies = base ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = rope.positive_int("original_max_position_embeddings") * frequencies / (2 * np.pi)
    return (1 / np.interp(turns, [low, high], [1 / factor, 1])).astype(np.float32)
