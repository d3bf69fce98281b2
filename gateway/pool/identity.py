"""Whether two workers hold one model, so that either may answer a request or finish a reply."""

import hashlib

from protocol.model import ModelInfo


def difference(known: ModelInfo, offered: ModelInfo) -> str:
    """What `offered` has that makes it another model. Empty if it is the same."""
    if offered.fingerprint != known.fingerprint:
        return "other weights"
    ours, theirs = known.adapters, offered.adapters
    if [adapter.fingerprint for adapter in ours] != [adapter.fingerprint for adapter in theirs]:
        return "other LoRA adapters"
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


def fingerprint_with_adapters(info: ModelInfo) -> str:
    weights = info.digest or info.fingerprint
    if not (info.adapters or info.projector):
        return weights
    adapters = [(each.fingerprint, each.scale) for each in info.adapters]
    projector = [info.projector.fingerprint] if info.projector else []
    return hashlib.sha256(repr((weights, adapters, *projector)).encode()).hexdigest()
