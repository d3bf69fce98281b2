"""Parsers for the model flags whose values have a syntax of their own. Each raises ValueError."""

import math
import re
from enum import StrEnum

from protocol.model import Adapter
from protocol.options import comma_list

AUTO = -1
ALL_LAYERS = -2
_LAST_CPU = 1023
_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_METADATA_BYTES = 127  # llama.cpp's buffers for an overriding key and string
_BETWEEN_NAMED_ADAPTERS = re.compile(r"(?<=\.gguf)[\s,]+(?=[^\s,=]+=)")
_NAMED_ADAPTER_FORMS = 'write NAME=PATH, as in sql=sql.gguf, or {"name": NAME, "path": PATH}'

MetadataValue = int | float | bool | str


class SpecType(StrEnum):
    """A kind of speculative decoding, as --spec-type names it."""

    NONE = "none"
    NGRAM = "ngram"
    NGRAM_SIMPLE = "ngram-simple"
    DRAFT_SIMPLE = "draft-simple"
    DRAFT_MTP = "draft-mtp"


_SPEC_TYPES = {kind.value: kind for kind in SpecType} | {
    # Of llama-server's n-gram kinds, only these two outlive a request.
    **dict.fromkeys(("ngram-mod", "ngram-cache"), SpecType.NGRAM),
    **dict.fromkeys(("ngram-map-k", "ngram-map-k4v"), SpecType.NGRAM_SIMPLE),
    "suffix": SpecType.NGRAM,
    "draft": SpecType.DRAFT_SIMPLE,
    "mtp": SpecType.DRAFT_MTP,
}


def parse_layers(text: str) -> int:
    named = {"auto": AUTO, "all": ALL_LAYERS}
    if text.lower() in named:
        return named[text.lower()]
    if not re.fullmatch(r"-?\d+", text):
        raise ValueError("write a number, auto or all")
    return max(int(text), ALL_LAYERS)


def parse_spec_types(text: str) -> tuple[SpecType, ...]:
    names = comma_list(text.lower().replace("_", "-"))
    for name in names:
        if name not in _SPEC_TYPES and not name.startswith("ngram"):
            raise ValueError(f"{name} is not supported; choose from {', '.join(_SPEC_TYPES)}")
    return tuple(_SPEC_TYPES.get(name, SpecType.NGRAM) for name in names)


def parse_proportions(text: str) -> tuple[float, ...]:
    shares = tuple(float(share) for share in comma_list(text.replace("/", ",")))
    if not any(shares) or not all(0 <= share < math.inf for share in shares):
        raise ValueError("write proportions, as in 3,1")
    return shares


def parse_gpu_numbers(text: str) -> tuple[int, ...]:
    numbers: list[int] = []
    for item in comma_list(text):
        match = re.fullmatch(r"(\d{1,3})(?:\s*-\s*(\d{1,3}))?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("write GPU numbers, as in 0,1 or 0-2")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(dict.fromkeys(numbers))


def parse_margins(text: str) -> tuple[int, ...]:
    items = comma_list(text.replace("/", ","))
    if not (items and all(re.fullmatch(r"\d{1,7}", item) for item in items)):
        raise ValueError("write MiB for all GPUs, or for each, as in 1024,512")
    return tuple(map(int, items))


def parse_size(text: str) -> int:
    """Parse a size such as 200G into bytes. A bare number is MiB, as for --cache-ram."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*(?:([kmgt])i?b?)?\s*", text.lower())
    if match:
        n_bytes = float(match[1]) * _UNITS[match[2] or "m"]
        if 1 <= n_bytes < 2**62:
            return int(n_bytes)
    raise ValueError("write a size above 0, as in 500M, 200G or 1.5T")


def parse_cpu_mask(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"(0x)?0*[1-9a-f][0-9a-f]*", text.strip().lower()):
        raise ValueError("write hexadecimal digits that name a CPU, as in 0xff")
    mask = int(text, 16)
    return tuple(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def parse_cpu_range(text: str) -> tuple[int, ...]:
    match = re.fullmatch(r"\s*(\d{0,4})\s*-\s*(\d{0,4})\s*", text)
    if match:
        first = int(match[1] or 0)
        last = int(match[2] or _LAST_CPU)
        if first <= last:
            return tuple(range(first, last + 1))
    raise ValueError("write the first CPU and the last, as in 0-7")


def parse_adapters(text: str) -> tuple[Adapter, ...]:
    return tuple(Adapter(path, 1.0) for path in comma_list(text))


def parse_scaled_adapters(text: str) -> tuple[Adapter, ...]:
    pairs = [item.rpartition(":") for item in comma_list(text)]
    if not all(path and re.fullmatch(r"\s*-?(\d+\.?\d*|\.\d+)", scale) for path, _, scale in pairs):
        raise ValueError("write FILE:SCALE, as in style.gguf:0.5")
    return tuple(Adapter(path, float(scale)) for path, _, scale in pairs)


def parse_named_adapters(text: str) -> tuple[Adapter, ...]:
    """Parse NAME=PATH. A preset's line may hold several."""
    text = text.strip()
    if not text:
        return ()
    pairs = [item.partition("=") for item in _BETWEEN_NAMED_ADAPTERS.split(text)]
    return tuple(_named_adapter(name, path) for name, _, path in pairs)


def named_adapter_from_json(item: object) -> Adapter:
    """Read vLLM's JSON form of an adapter. Other keys, such as base_model_name, change nothing."""
    match item:
        case {"name": str(name), "path": str(path)}:
            return _named_adapter(name, path)
    raise ValueError(_NAMED_ADAPTER_FORMS)


def _named_adapter(name: str, path: str) -> Adapter:
    name = name.strip()
    path = path.strip()
    if not (name and path and (name + path).isprintable()):
        raise ValueError(_NAMED_ADAPTER_FORMS)
    if "*" in name:
        raise ValueError("an adapter's name is matched exactly, so it cannot hold a *")
    return Adapter(path, 0.0, name=name)


def parse_tensor_overrides(text: str) -> tuple[tuple[str, str], ...]:
    pairs = [item.rpartition("=") for item in comma_list(text)]
    if not all(pattern and buffer for pattern, _, buffer in pairs):
        raise ValueError("write PATTERN=BUFFER, as in exps=CPU")
    return tuple((pattern, buffer) for pattern, _, buffer in pairs)


def parse_metadata_overrides(text: str) -> tuple[tuple[str, MetadataValue], ...]:
    return tuple(map(_parse_metadata_override, comma_list(text)))


def _parse_metadata_override(text: str) -> tuple[str, MetadataValue]:
    match = re.fullmatch(r"([^=]+)=(?:(int|float|str):(.*)|bool:(true|false))", text)
    if not match:
        raise ValueError("write KEY=TYPE:VALUE, where TYPE is int, float, bool or str")
    key, kind, value, switch = match.groups()
    if max(len(key.encode()), len((value or "").encode())) > _METADATA_BYTES:
        raise ValueError(f"a key or value holds at most {_METADATA_BYTES} bytes")
    if kind == "int" and abs(int(value)) >= 2**63:
        raise ValueError("an int has 64 bits")
    if switch:
        return key, switch == "true"
    return key, {"int": int, "float": float, "str": str}[kind](value)
