"""The one place that tells a GPU from a CPU, and one kind of cache from another."""

from dataclasses import replace

from protocol.launch.model import MAX_SLOTS, SplitMode, Switch
from protocol.launch.spec import ALWAYS_SEPARATE, Spec
from worker.engine.interface import Capabilities
from worker.engine.weights import Weights

_SPARE_OUTPUTS = 64  # rows of logits beyond one a slot, for drafts and for scoring prompts
_SEQUENCES_A_SLOT = 4
_CPU_TILE, _CPU_ROWS = 64, 4  # of llama.cpp's fast attention, and of its matrix kernels
_CPU_UNTILED = 6.0  # how much slower its flash attention is for a draft than for a prompt
# With top-k on the device, every new graph calls into Python once for each output that a slot may
# have. This bounds those calls, and so a draft's length where there are many slots.
_SAMPLER_CALLS, _LEAST_OUTPUTS_EACH = 384, 4
# Each token that a recurrent state can give back takes a copy of that state, for every slot.
_ROLLBACK_SHARE, _ROLLBACK_BYTES = 1 / 6, 2**28  # they get so much of the weights' size, or this
_MOST_ROLLBACK, _ASKED_ROLLBACK = 15, 3  # the latter at least, with a draft model or an MTP head
# Architectures whose tokens enter a graph in one tensor. Some others also read them on the host.
_ONE_TOKEN_INPUT = """
    llama mistral3 phi3 qwen2 qwen2moe qwen3 qwen3moe qwen3next qwen35 qwen35moe gemma2 gemma3
    gpt-oss glm4 glm4moe deepseek2 lfm2
"""
# Hybrids whose indexer mirrors the layout of their cells. They are saved only as whole states.
_INDEXED = ("qwen4exp", "kimi-k31", "glm5-next")


def picks_on_device(spec: Spec) -> bool:
    on_device = spec.placement.devices and spec.placement.offload.n_layers
    allowed = spec.settings.backend_sampling and spec.settings.split_mode is not SplitMode.TENSOR
    return bool(on_device) and allowed


def uses_cell_lists(spec: Spec) -> bool:
    """Whether attention in a unified cache is to read each sequence's cells through a list.

    With lists, a GPU converts a quantized cache whole in every step. One slot has no need of them.
    """
    lone_and_converted = spec.sizes.n_slots == 1 and _is_converted(spec)
    has_kernel = spec.placement.kv_rows and spec.settings.flash_attention is not Switch.OFF
    return has_kernel and not lone_and_converted


def _is_converted(spec: Spec) -> bool:
    settings = spec.settings
    on_gpu = bool(spec.placement.devices) and settings.kv_offload
    return on_gpu and settings.quantizes_cache and settings.flash_attention is not Switch.OFF


def decodes_ahead(spec: Spec, weights: Weights) -> bool:
    """Several GPUs wait for each other before a decode, and other makers' split their buffers."""
    one_nvidia = [name[:4] for name in spec.placement.devices] == ["CUDA"]
    return one_nvidia and weights.architecture in _ONE_TOKEN_INPUT.split()


def capabilities_of(spec: Spec, weights: Weights, *, picks: bool, keeps: bool) -> Capabilities:
    """`picks` is for top-k on the device, and `keeps` for caches that outlive their slot."""
    settings, sizes, placement = spec.settings, spec.sizes, spec.placement
    n_slots, window = sizes.n_slots, weights.window
    n_batch = min(sizes.n_batch, sizes.n_ctx_total)
    n_ubatch = min(sizes.n_ubatch, n_batch)
    n_outputs = min(n_slots + _SPARE_OUTPUTS, n_batch)
    reads_own_cells = uses_cell_lists(spec)
    # llama.cpp keeps some kinds of cache apart by sequence, whatever it is asked.
    apart = not weights.attends or weights.architecture.startswith(ALWAYS_SEPARATE)
    unified = sizes.unified and not apart
    # Windows are never shared. Where they may fill the cache, no cell can count as shared.
    n_windows = (sizes.n_ctx_total - n_ubatch) // window if window else MAX_SLOTS
    shares_cells = unified and n_windows >= n_slots
    n_further = max(min(n_outputs, n_ubatch, MAX_SLOTS) - n_slots, 0)  # sequences that may be added
    n_spare = n_snapshots = 0
    if keeps and unified and not (weights.recurrent or window):
        n_spare = min((_SEQUENCES_A_SLOT - 1) * n_slots if reads_own_cells else 1, n_further)
    elif keeps and shares_cells and n_further and weights.architecture not in _INDEXED:
        # Each further sequence takes a window or a state of its own, so one is the scratch and
        # placement has said how many more there is room for.
        n_spare = 1
        n_snapshots = min(sizes.n_snapshots, n_further - 1, n_windows - n_slots)
    most_each = max(_SAMPLER_CALLS // n_slots, _LEAST_OUTPUTS_EACH) if picks else n_outputs
    weights_on_cpu = settings.places_tensors or placement.offload.spills
    on_cpu = weights_on_cpu or not settings.kv_offload
    return Capabilities(
        n_slots=n_slots,
        n_ctx=min(sizes.n_ctx, weights.n_ctx_train or sizes.n_ctx),
        n_cells=sizes.n_ctx_total if unified else n_slots * sizes.n_ctx,
        n_spare=n_spare,
        n_snapshots=n_snapshots,
        n_ubatch=n_ubatch,
        # In a unified cache, planning a second pass purges a window that the first still needs.
        n_batch=n_ubatch if unified and window else n_batch,
        n_outputs=n_outputs,
        n_outputs_each=min(most_each, n_outputs),
        unified=unified,
        shares_cells=shares_cells,
        reads_own_cells=reads_own_cells,
        converts_cache=unified and _is_converted(spec),
        recurrent=weights.recurrent or apart,
        window=window,
        asynchronous=bool(placement.devices) and not on_cpu,
        pipelined=len(placement.devices) > 1,
        uploads_weights=bool(placement.devices) and weights_on_cpu and settings.op_offload,
        tile=1 if placement.devices else _CPU_TILE,
        untiled=_CPU_UNTILED if reads_own_cells and not placement.devices else 1.0,
        row_group=1 if placement.devices else _CPU_ROWS,
        n_rollback=max(min(_rollback(spec, weights), n_ubatch - 2), 0) if keeps else 0,
    )


def head_capabilities(model: Capabilities) -> Capabilities:
    """An MTP head has only attention, and one cache for all slots."""
    return replace(model, unified=True, recurrent=False, n_rollback=0, n_spare=0, n_snapshots=0)


def _rollback(spec: Spec, weights: Weights) -> int:
    if not (weights.recurrent and spec.draft_sources):
        return 0
    if weights.architecture.startswith(ALWAYS_SEPARATE):
        return 0
    if spec.settings.n_rollback >= 0:
        return spec.settings.n_rollback
    room = max(weights.n_bytes * _ROLLBACK_SHARE, _ROLLBACK_BYTES)
    n = min(int(room / (spec.sizes.n_slots * weights.state_bytes)), _MOST_ROLLBACK)
    return max(n, _ASKED_ROLLBACK * spec.runs_ahead)
