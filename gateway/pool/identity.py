"""Checks whether two workers hold one model, so that either may answer a request."""

import hashlib

from gateway.pool.errors import WorkerRefused
from protocol.model import ModelInfo


def describe_difference(known: ModelInfo, offered: ModelInfo) -> str:
    """Return what `offered` has that makes it another model, or "" if it is the same model."""
    if offered.fingerprint != known.fingerprint:
        return "other weights"
    ours = known.adapters
    theirs = offered.adapters
    if [adapter.fingerprint for adapter in ours] != [adapter.fingerprint for adapter in theirs]:
        return "other LoRA adapters"
    if adapter_names(known) != adapter_names(offered):
        return "other names for its LoRA adapters"
    if [adapter.scale for adapter in ours] != [adapter.scale for adapter in theirs]:
        return "other LoRA scales"
    if offered.projector != known.projector:
        return "another projector, or other limits on images' tokens"
    if offered.purpose is not known.purpose:
        return "another purpose"
    if offered.pooling is not known.pooling:
        return "another pooling"
    if known.digest and offered.digest and offered.digest != known.digest:  # 0.1's hosts send none
        return "other weights in one of its files, or other RoPE or --override-kv flags"
    return ""


def adapter_names(info: ModelInfo) -> list[str]:
    """Return each adapter's name, by its id. An unnamed adapter's is empty."""
    return [adapter.name for adapter in info.adapters]


def check_compatible(known: ModelInfo, offered: ModelInfo) -> None:
    """Raise WorkerRefused unless a worker can take the same tasks as a model's other workers."""
    for name in ("purpose", "n_ctx", "vocabulary"):
        ours = getattr(known, name)
        theirs = getattr(offered, name)
        if ours != theirs:
            values = "" if name == "vocabulary" else f" ({theirs} against {ours})"
            raise WorkerRefused(
                f"its {name} differs from that of the model's other workers{values}"
            )
    if len(known.adapters) != len(offered.adapters):
        raise WorkerRefused("its LoRA adapters differ from those of the model's other workers")


def fingerprint_with_adapters(info: ModelInfo) -> str:
    """Return a fingerprint of the weights, the adapters and the projector together."""
    weights = info.digest or info.fingerprint
    if not (info.adapters or info.projector):
        return weights
    adapters = [(each.fingerprint, each.scale) for each in info.adapters]
    projector = [info.projector.fingerprint] if info.projector else []
    return hashlib.sha256(repr((weights, adapters, *projector)).encode()).hexdigest()
