"""The `WorkerSpec` that a launcher gives each worker: the settings, with every choice made."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.launch.model import LoadMode, ModelSettings, SplitMode
from protocol.launch.speculation import DraftFiles, choose_sources
from protocol.messages import Status

ALWAYS_SEPARATE = "deepseek4"  # the prefix of architectures that give each sequence a whole cache
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # matches the names of MoE experts' tensors


@dataclass(frozen=True, slots=True)
class Sizes:
    """A worker's slots, context and batch sizes."""

    n_slots: int
    n_ctx: int  # of one slot, and the same for every worker of a model
    n_ctx_total: int
    unified: bool  # whether the slots' tokens lie in one cache
    n_batch: int
    n_ubatch: int
    n_snapshots: int = 0  # checkpoints that a hybrid or sliding-window model may keep on its GPUs


@dataclass(frozen=True, slots=True)
class Offload:
    """Which weights are on the GPUs. These take the last layers, and the output counts as one."""

    n_layers: int = -1  # on the GPUs; negative for all
    shares: tuple[float, ...] = ()  # of those layers, for each GPU
    experts_on_cpu: bool = False  # except those in `moved`
    moved: tuple[tuple[str, int], ...] = ()  # matrices that would be on the CPU, and their GPUs
    spills: bool = False  # whether that leaves some of the layers' work to the CPU
    pinned: bool = False  # whether the CPU's weights are read into pinned memory, and not mapped


@dataclass(frozen=True, slots=True)
class Placement:
    """The devices and CPU cores that one worker runs on."""

    label: str = "CPU"
    devices: tuple[str, ...] = ()  # ggml's names, as the worker sees them
    draft_devices: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()  # variables that hide all other GPUs
    offload: Offload = Offload()
    cores: tuple[int, ...] = ()  # empty for all that the launcher may use
    threads: int = 1
    kv_rows: bool = True  # whether attention in a unified cache reads only a sequence's own cells
    projector_device: str = ""  # empty for the CPU


@dataclass(frozen=True, slots=True)
class HeldFile:
    """A model or adapter that the launcher keeps open, whatever becomes of its path."""

    path: str
    descriptors: tuple[int, ...]  # of its parts, inherited by each child
    fingerprint: str
    stamp: str = ""  # of its parts' inodes, sizes and times


@dataclass(frozen=True, slots=True)
class HostTier:
    """How a worker opens the KV cache in host RAM, which the workers of one launcher share."""

    descriptor: int  # of the file that holds its states, inherited by each worker
    folder: str  # of its index
    capacity: int


@dataclass(frozen=True, slots=True)
class DiskTier:
    """How a worker opens the KV cache in --cache-dir."""

    folder: str
    capacity: int
    writable: bool = True


@dataclass(frozen=True, slots=True)
class GatewayAddress:
    """How a worker connects to the gateway. The keys are for CURVE, over TCP."""

    endpoint: str
    gateway_key: str = ""
    public_key: str = ""
    secret_key: str = ""
    launcher: str = ""  # by which the gateway knows the processes of one command


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """Launcher to worker or tokenizer, when it starts: all that it needs to load and connect."""

    status: Status
    route: GatewayAddress
    path: str
    settings: ModelSettings
    sizes: Sizes
    placement: Placement
    draft_path: str = ""
    host_bytes: int = 0  # its share of --cache-ram, of which its checkpoints may take half
    verbose: bool = False
    held: tuple[HeldFile, ...] = ()
    host_tier: HostTier | None = None
    disk_tier: DiskTier | None = None
    long_rope: bool = False  # whether its cached keys depend on the size of the cache
    projector_path: str = ""
    draft_files: DraftFiles = field(default_factory=DraftFiles)
    costs: Costs | None = None  # if an earlier process has measured them
    on_demand: bool = False  # whether a router starts it

    @property
    def draft_sources(self) -> frozenset[DraftSource]:
        return choose_sources(self.settings, self.draft_files).sources

    @property
    def drafts_with_model(self) -> bool:
        """Whether a draft model or an MTP head is to draft."""
        return bool(self.draft_sources & {DraftSource.MODEL, DraftSource.MTP})

    @property
    def loads_head(self) -> bool:
        """Whether an MTP head is to be loaded from the file at `path`."""
        is_in_this_file = self.path == self.draft_path or not self.draft_files.draft_has_head
        return DraftSource.MTP in self.draft_sources and is_in_this_file

    @property
    def mapped_files(self) -> list[HeldFile]:
        """The files that stay memory-mapped, so that a change to them would change the logits."""
        maps = self.settings.loading in (LoadMode.AUTO, LoadMode.MMAP, LoadMode.MMAP_MLOCK)
        if not maps or self.placement.offload.pinned:
            return []
        return [file for file in self.held if file.path == self.path]

    @property
    def descriptors(self) -> list[int]:
        """The file descriptors that the process inherits."""
        shared = [self.host_tier.descriptor] if self.host_tier else []
        return shared + [descriptor for file in self.held for descriptor in file.descriptors]

    def with_descriptors(self, new: Callable[[int], int]) -> Self:
        """Return a copy in which each file descriptor is mapped through `new`."""
        held = (replace(file, descriptors=tuple(map(new, file.descriptors))) for file in self.held)
        tier = self.host_tier
        if tier:
            tier = replace(tier, descriptor=new(tier.descriptor))
        return replace(self, held=tuple(held), host_tier=tier)

    def parts(self, path: str) -> list[str]:
        """Return the paths to open for a file: its parts' descriptors if it is held, or itself."""
        descriptors = next((file.descriptors for file in self.held if file.path == path), ())
        return [f"/dev/fd/{descriptor}" for descriptor in descriptors] or [path]

    def draft_spec(self) -> Self:
        """Return the draft model's spec: the same sizes, and none of the settings for weights."""
        plain = replace(
            self.settings,
            adapters=(),
            scaled_adapters=(),
            named_adapters=(),
            metadata_overrides=(),
            tensor_overrides=(),
            cpu_moe=False,
            n_cpu_moe=0,
            n_cpu_ffn=0,
            moe_cache_mib=0,
            swa_full=True,  # a rejected draft is rolled back over several passes
            main_gpu=None,
            split_mode=SplitMode.LAYER,
        )
        devices = self.placement.draft_devices
        offload = Offload(max(plain.draft_gpu_layers, -1), (1.0,) * len(devices))
        placement = replace(self.placement, devices=devices, offload=offload)
        return replace(
            self, path=self.draft_path, settings=plain, placement=placement, projector_path=""
        )
