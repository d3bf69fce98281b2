"""Work out a model's `Capabilities`. Only this tells a GPU from a CPU, or kinds of cache apart."""

from dataclasses import replace

from protocol.launch.model import MAX_SLOTS, SplitMode, Switch
from protocol.launch.spec import ALWAYS_SEPARATE, WorkerSpec
from worker.engine.interface import Capabilities
from worker.engine.weights import Weights

_SPARE_OUTPUTS = 64  # rows of logits beyond one a slot, for drafts and for scoring prompts
_SPARE_SEQUENCES_A_SLOT = 3
_CPU_TILE = 64  # the tokens that llama.cpp's fast attention takes at once
_CPU_ROWS = 4  # the rows that its matrix kernels take at once
_CPU_UNTILED = 6.0  # how much slower its flash attention is for a draft than for a prompt
# With top-k on the device, every new graph gets nodes for each output that a slot may have.
# This bounds their number, and so a draft's length where there are many slots.
_MAX_SAMPLED_OUTPUTS = 384
_MIN_OUTPUTS_EACH = 4
# Each token that a recurrent state can roll back takes a copy of that state, for every slot.
_ROLLBACK_SHARE = 1 / 6  # of the weights' size, which those copies may take
_MIN_ROLLBACK_BYTES = 2**28
_MAX_ROLLBACK = 15
_MIN_ROLLBACK_WITH_DRAFT_MODEL = 3  # or with an MTP head
# Architectures whose tokens enter a graph in one tensor. Some others also read them on the host.
_ONE_TOKEN_INPUT = """
    llama mistral3 phi3 qwen2 qwen2moe qwen3 qwen3moe qwen3next qwen35 qwen35moe gemma2 gemma3
    gpt-oss glm4 glm4moe deepseek2 lfm2
"""
# Hybrids whose indexer mirrors the layout of their cells. They are saved only as whole states.
_INDEXED = ("qwen4exp", "kimi-k31", "glm5-next")


def uses_device_top_k(spec: WorkerSpec) -> bool:
    on_device = spec.placement.devices and spec.placement.offload.n_layers
    allowed = spec.settings.backend_sampling and spec.settings.split_mode is not SplitMode.TENSOR
    return bool(on_device) and allowed


def can_decode_ahead(spec: WorkerSpec, weights: Weights) -> bool:
    """Return whether llama.cpp can prepare a step while the last runs, as on one NVIDIA GPU.

    Several GPUs wait for each other before a decode, and other makers' split their buffers.
    """
    devices = spec.placement.devices
    one_nvidia = len(devices) == 1 and devices[0].startswith("CUDA")
    return one_nvidia and weights.architecture in _ONE_TOKEN_INPUT.split()


def capabilities_of(spec: WorkerSpec, weights: Weights, *, serves: bool) -> Capabilities:
    """Return what these weights can do as the spec places them.

    A model that `serves` generates for clients, unlike a draft model or an encoder. Only it may
    have top-k on the device, a rollback, and caches that outlive their slot.
    """
    settings, sizes, placement = spec.settings, spec.sizes, spec.placement
    n_slots = sizes.n_slots
    window = weights.window
    n_batch = min(sizes.n_batch, sizes.n_ctx_total)
    n_ubatch = min(sizes.n_ubatch, n_batch)
    n_outputs = n_outputs_each = min(n_slots + _SPARE_OUTPUTS, n_batch)
    if serves and uses_device_top_k(spec):
        n_outputs_each = min(max(_MAX_SAMPLED_OUTPUTS // n_slots, _MIN_OUTPUTS_EACH), n_outputs)

    reads_own_cells = _uses_cell_lists(spec)
    # llama.cpp keeps some kinds of cache separate by sequence, whatever it is asked.
    separate = not weights.has_attention or weights.architecture.startswith(ALWAYS_SEPARATE)
    unified = sizes.unified and not separate
    # Windows are never shared. Where they may fill the cache, no cell can count as shared.
    n_windows = (sizes.n_ctx_total - n_ubatch) // window if window else MAX_SLOTS
    shares_cells = unified and n_windows >= n_slots

    n_extra = max(min(n_outputs, n_ubatch, MAX_SLOTS) - n_slots, 0)  # sequences that may be added
    n_spare = n_snapshots = 0
    if serves and unified and not (weights.recurrent or window):
        n_spare = min(_SPARE_SEQUENCES_A_SLOT * n_slots if reads_own_cells else 1, n_extra)
    elif serves and shares_cells and n_extra and weights.architecture not in _INDEXED:
        # Each extra sequence takes a window or a state of its own, so one is the scratch and
        # placement has said how many more there is room for.
        n_spare = 1
        n_snapshots = min(sizes.n_snapshots, n_extra - 1, n_windows - n_slots)

    has_gpu = bool(placement.devices)
    weights_on_cpu = settings.places_tensors or placement.offload.spills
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
        n_outputs_each=n_outputs_each,
        unified=unified,
        shares_cells=shares_cells,
        reads_own_cells=reads_own_cells,
        converts_cache=unified and _converts_cache(spec),
        recurrent=weights.recurrent or separate,
        window=window,
        asynchronous=has_gpu and settings.kv_offload and not weights_on_cpu,
        pipelined=len(placement.devices) > 1,
        uploads_weights=has_gpu and weights_on_cpu and settings.op_offload,
        tile=1 if has_gpu else _CPU_TILE,
        untiled_slowdown=_CPU_UNTILED if reads_own_cells and not has_gpu else 1.0,
        row_group=1 if has_gpu else _CPU_ROWS,
        n_rollback=max(min(_wanted_rollback(spec, weights), n_ubatch - 2), 0) if serves else 0,
    )


def head_capabilities(model: Capabilities) -> Capabilities:
    """Return those of a model's MTP head, which has only attention and one cache for all slots."""
    return replace(model, unified=True, recurrent=False, n_rollback=0, n_spare=0, n_snapshots=0)


def _uses_cell_lists(spec: WorkerSpec) -> bool:
    """Return whether attention in a unified cache is to read each sequence's cells through a list.

    With lists, a GPU converts a quantized cache whole in every step. One slot has no need of them.
    """
    if spec.sizes.n_slots == 1 and _converts_cache(spec):
        return False
    return spec.placement.kv_rows and spec.settings.flash_attention is not Switch.OFF


def _converts_cache(spec: WorkerSpec) -> bool:
    settings = spec.settings
    on_gpu = bool(spec.placement.devices) and settings.kv_offload
    return on_gpu and settings.quantizes_cache and settings.flash_attention is not Switch.OFF


def _wanted_rollback(spec: WorkerSpec, weights: Weights) -> int:
    """Return how many tokens of a rejected draft a recurrent state should be able to undo."""
    if not (weights.recurrent and spec.draft_sources):
        return 0
    if weights.architecture.startswith(ALWAYS_SEPARATE):
        return 0
    if spec.settings.n_rollback >= 0:
        return spec.settings.n_rollback
    n_bytes = max(weights.n_bytes * _ROLLBACK_SHARE, _MIN_ROLLBACK_BYTES)
    n = min(int(n_bytes / (spec.sizes.n_slots * weights.state_bytes)), _MAX_ROLLBACK)
    return max(n, _MIN_ROLLBACK_WITH_DRAFT_MODEL) if spec.drafts_with_model else n
