"""The flags of models on demand: those of the server, and those of each model."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from protocol.options import Option


def _parse_idle_seconds(text: str) -> float:
    seconds = float(text)
    if not (seconds > 0 or seconds == -1):
        raise ValueError("write a time above 0, or -1 for never")
    return seconds


@dataclass(frozen=True, slots=True)
class RouterSettings:
    """The flags that make the server a router, which loads its models on demand."""

    folder: Annotated[
        str,
        Option(
            "serve the models of this folder on demand",
            "--models-dir",
            env="LLAMA_ARG_MODELS_DIR",
            is_path=True,
        ),
    ] = ""
    preset: Annotated[
        str,
        Option(
            "the same, for those of an INI file",
            "--models-preset",
            env="LLAMA_ARG_MODELS_PRESET",
            is_path=True,
        ),
    ] = ""
    max_models: Annotated[
        int,
        Option(
            "models loaded at once; 0 for as many as fit",
            "--models-max",
            env="LLAMA_ARG_MODELS_MAX",
            low=0,
        ),
    ] = 4
    autoload: Annotated[
        bool,
        Option(
            "load a model when a request names it",
            "--models-autoload",
            "--no-models-autoload",
            env="LLAMA_ARG_MODELS_AUTOLOAD",
        ),
    ] = True
    max_wait: Annotated[
        float,
        Option("seconds that a request waits for a busy model's room", "--models-wait", low=1),
    ] = 30.0
    margin_mib: Annotated[
        int,
        Option(
            "MiB that the models together leave free on each GPU",
            "--models-memory-margin",
            env="LLAMA_ARG_MODELS_MEMORY_MARGIN",
            low=0,
        ),
    ] = 0


@dataclass(frozen=True, slots=True)
class Residency:
    """One model's flags for when it is loaded. Its `ModelPolicy` is made from them."""

    idle_seconds: Annotated[
        float,
        Option(
            "idle time after which a model gives up its memory; -1 for never",
            "--sleep-idle-seconds",
            parse=_parse_idle_seconds,
        ),
    ] = -1
    pinned: Annotated[bool, Option("load a model at the start, and keep it", "--pin")] = False
    at_start: Annotated[
        bool | None,
        Option(
            "load a model before any request names it",
            "--load-on-startup",
            env="__PRESET_LOAD_ON_STARTUP",
        ),
    ] = None
    hides_cached: Annotated[
        bool,
        Option(
            "do not list the downloads that a model uses",
            "--dedup-cache-models",
            env="__PRESET_DEDUP_CACHE_MODELS",
        ),
    ] = False


class ListedBy(StrEnum):
    """Where a router has found a model."""

    CONFIG = "config"
    CACHE = "cache"
    FOLDER = "models_dir"
    PRESET = "preset"


@dataclass(frozen=True, slots=True)
class Provenance:
    """What listing has found out about a model. No flag sets these."""

    source: ListedBy = ListedBy.CONFIG
    hidden: bool = False
    sidecars: tuple[str, ...] | None = None  # kinds of files that were downloaded with it
    is_removable: bool = False  # whether it is a download that slotpool has made
    fault: str = ""  # why it cannot be loaded
