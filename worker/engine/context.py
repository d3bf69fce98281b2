"""Create a llama.cpp context from the settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from protocol.launch.model import PoolingName, Switch
from protocol.launch.spec import WorkerSpec
from protocol.model import Purpose
from worker.engine import native
from worker.engine.interface import Capabilities
from worker.engine.library import constant, llama_cpp
from worker.engine.native import Pointer
from worker.engine.weights import Weights

FLASH_ATTENTION = {
    Switch.AUTO: constant("LLAMA_FLASH_ATTN_TYPE_AUTO"),
    Switch.OFF: constant("LLAMA_FLASH_ATTN_TYPE_DISABLED"),
    Switch.ON: constant("LLAMA_FLASH_ATTN_TYPE_ENABLED"),
}
_NO_CELL_LISTS = "LLAMA_KV_ROWS_DISABLE"
_SAME_NAME = (  # settings that llama.cpp has under the same name
    "swa_full",
    "op_offload",
    "rope_freq_base",
    "yarn_orig_ctx",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
)


def create_context(
    weights: Weights, spec: WorkerSpec, capabilities: Capabilities, head_of: Pointer = None
) -> Pointer:
    """Create a model's context, or that of the MTP head of the context `head_of`."""
    settings, sizes = spec.settings, spec.sizes
    params = llama_cpp.llama_context_default_params()
    for name in _SAME_NAME:
        setattr(params, name, getattr(settings, name))
    params.n_ctx = sizes.n_ctx_total
    params.kv_unified = sizes.unified
    params.n_seq_max = capabilities.n_sequences
    params.n_rs_seq = capabilities.n_rollback
    if head_of:
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        params.ctx_other = head_of
        params.kv_unified = True
    params.n_batch = sizes.n_batch
    params.n_ubatch = sizes.n_ubatch
    if settings.generates:
        params.n_outputs_max = capabilities.n_outputs
        params.n_outputs_max_per_seq = capabilities.n_outputs_each
    else:
        params.n_outputs_max = params.n_outputs_max_per_seq = sizes.n_batch
    # Where the host only looks up embeddings, further threads would be woken and spin for nothing.
    host_is_idle = capabilities.asynchronous and settings.threads <= 0
    params.n_threads = params.n_threads_batch = 1 if host_is_idle else spec.placement.threads
    if settings.threads_batch > 0:
        params.n_threads_batch = settings.threads_batch
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attention]
    params.type_k = constant(f"GGML_TYPE_{settings.cache_type_k.name}")
    params.type_v = constant(f"GGML_TYPE_{settings.cache_type_v.name}")
    params.offload_kqv = settings.kv_offload
    params.no_perf = True
    params.moe_cache_size = 0 if head_of else settings.moe_cache_mib * 2**20
    params.rope_freq_scale = (
        1 / settings.rope_scale if settings.rope_scale else settings.rope_freq_scale
    )
    if settings.rope_scaling:
        params.rope_scaling_type = constant(f"LLAMA_ROPE_SCALING_TYPE_{settings.rope_scaling.name}")
    params.embeddings = not settings.generates
    pooling = PoolingName.RANK if settings.purpose is Purpose.RERANK else settings.pooling
    if pooling:
        params.pooling_type = constant(f"LLAMA_POOLING_TYPE_{pooling.name}")
    with native.captured_errors() as errors, _cell_lists(wanted=capabilities.reads_own_cells):
        context = llama_cpp.llama_init_from_model(weights.pointer, params)
    if not context:
        raise native.explain_failure(f"cannot make a context of {sizes.n_ctx_total} tokens", errors)
    return context


@contextmanager
def _cell_lists(*, wanted: bool) -> Iterator[None]:
    """Choose cell lists for a new context. llama.cpp takes that only from the environment."""
    turns_off = not wanted and _NO_CELL_LISTS not in os.environ
    if turns_off:
        os.environ[_NO_CELL_LISTS] = "1"
    try:
        yield
    finally:
        if turns_off:
            del os.environ[_NO_CELL_LISTS]


def with_granted_rollback(capabilities: Capabilities, context: Pointer) -> Capabilities:
    """Correct `n_rollback`, as only a context knows whether its recurrent state can roll back."""
    return replace(capabilities, n_rollback=llama_cpp.llama_n_rs_seq(context))
