"""What a launcher hands a process that it starts: the settings, with every choice made."""

from dataclasses import dataclass

from protocol.messages import Status
from worker.settings.model import ModelSettings

ALWAYS_SEPARATE = "deepseek4"  # how the architectures begin whose sequences each get a whole cache


@dataclass(frozen=True, slots=True)
class Sizes:
    """The same for every worker of a model, and across restarts."""

    n_slots: int
    n_ctx: int  # of one slot
    n_ctx_total: int
    unified: bool  # whether the slots' tokens lie in one cache
    n_batch: int
    n_ubatch: int
    n_gpu_layers: int  # negative for all


@dataclass(frozen=True, slots=True)
class Placement:
    label: str = "CPU"
    devices: tuple[str, ...] = ()  # ggml's names, as the worker sees them
    cuda_visible: str = ""  # its CUDA_VISIBLE_DEVICES
    cores: tuple[int, ...] = ()  # empty for all that the launcher may use
    threads: int = 1
    kv_rows: bool = True  # whether attention in a unified cache reads only a sequence's own cells


@dataclass(frozen=True, slots=True)
class GatewayAddress:
    """The way to the gateway. The keys are for CURVE, over TCP."""

    endpoint: str
    gateway_key: str = ""
    public_key: str = ""
    secret_key: str = ""


@dataclass(frozen=True, slots=True)
class Spec:
    status: Status
    route: GatewayAddress
    path: str
    settings: ModelSettings
    sizes: Sizes
    placement: Placement
    draft_path: str = ""
    host_bytes: int = 0  # its share of --cache-ram, for the host tier
    verbose: bool = False
