"""What a launcher hands a process that it starts: the settings, with every choice made."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.launch.model import LoadMode, ModelSettings, SplitMode
from protocol.launch.speculation import DraftFiles, choose_sources
from protocol.messages import Status

ALWAYS_SEPARATE = "deepseek4"  # how the architectures begin whose sequences each get a whole cache
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # in the names of their tensors


@dataclass(frozen=True, slots=True)
class Sizes:
    n_slots: int
    n_ctx: int  # of one slot, and the same for every worker of a model
    n_ctx_total: int
    unified: bool  # whether the slots' tokens lie in one cache
    n_batch: int
    n_ubatch: int
    n_snapshots: int = 0  # checkpoints that a hybrid or sliding-window model may keep on its GPUs


@dataclass(frozen=True, slots=True)
class Offload:
    """Where the weights lie. The output counts as the last layer, and the GPUs take the last."""

    n_layers: int = -1  # on the GPUs; negative for all
    shares: tuple[float, ...] = ()  # of those layers, for each GPU
    experts_on_cpu: bool = False  # but for the moved ones
    moved: tuple[tuple[str, int], ...] = ()  # matrices that would be on the CPU, and their GPUs
    spills: bool = False  # whether that leaves some of the layers' work to the CPU
    pinned: bool = False  # whether the CPU's weights are read into pinned memory, and not mapped


@dataclass(frozen=True, slots=True)
class Placement:
    label: str = "CPU"
    devices: tuple[str, ...] = ()  # ggml's names, as the worker sees them
    draft_devices: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()  # which hides all other GPUs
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
    descriptor: int  # of the file that holds its states, inherited by each worker
    folder: str  # of its index
    capacity: int


@dataclass(frozen=True, slots=True)
class DiskTier:
    folder: str
    capacity: int
    writable: bool = True


@dataclass(frozen=True, slots=True)
class GatewayAddress:
    """The way to the gateway. The keys are for CURVE, over TCP."""

    endpoint: str
    gateway_key: str = ""
    public_key: str = ""
    secret_key: str = ""
    launcher: str = ""  # by which the gateway knows the processes of one command


@dataclass(frozen=True, slots=True)
class Spec:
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
    def runs_ahead(self) -> bool:
        """Whether a draft model or an MTP head is to draft."""
        return bool(self.draft_sources & {DraftSource.MODEL, DraftSource.MTP})

    @property
    def loads_head(self) -> bool:
        """Whether the head is to come from the file at `path`."""
        own = self.path == self.draft_path or not self.draft_files.draft_has_head
        return DraftSource.MTP in self.draft_sources and own

    @property
    def mapped_files(self) -> list[HeldFile]:
        """The files that the model's logits go on depending on, once it has loaded."""
        maps = self.settings.loading in (LoadMode.AUTO, LoadMode.MMAP, LoadMode.MMAP_MLOCK)
        if not maps or self.placement.offload.pinned:
            return []
        return [file for file in self.held if file.path == self.path]

    @property
    def descriptors(self) -> list[int]:
        """That its process inherits."""
        shared = [self.host_tier.descriptor] if self.host_tier else []
        return shared + [descriptor for file in self.held for descriptor in file.descriptors]

    def renumbered(self, new: Callable[[int], int]) -> "Spec":
        """With other descriptors for the same files."""
        held = (replace(file, descriptors=tuple(map(new, file.descriptors))) for file in self.held)
        tier = self.host_tier and replace(self.host_tier, descriptor=new(self.host_tier.descriptor))
        return replace(self, held=tuple(held), host_tier=tier)

    def parts(self, path: str) -> list[str]:
        """What to open in place of the path."""
        own = next((file.descriptors for file in self.held if file.path == path), ())
        return [f"/dev/fd/{descriptor}" for descriptor in own] or [path]

    def of_draft(self) -> "Spec":
        """The draft model runs with the same sizes, and none of the settings for weights."""
        plain = replace(
            self.settings,
            adapters=(),
            scaled_adapters=(),
            metadata_overrides=(),
            tensor_overrides=(),
            cpu_moe=False,
            n_cpu_moe=0,
            n_cpu_ffn=0,
            moe_cache_mib=0,
            swa_full=True,  # it goes back over several passes
            main_gpu=None,
            split_mode=SplitMode.LAYER,
        )
        devices, n_layers = self.placement.draft_devices, plain.draft_gpu_layers
        offload = Offload(max(n_layers, -1), (1.0,) * len(devices))
        placement = replace(self.placement, devices=devices, offload=offload)
        return replace(
            self, path=self.draft_path, settings=plain, placement=placement, projector_path=""
        )
