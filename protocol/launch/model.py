"""The flags of one model: which model to serve, and how its workers run it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from protocol.launch import values
from protocol.launch.values import AUTO, MetadataValue, SpecType
from protocol.model import Adapter, Purpose
from protocol.options import INT32_MAX, Option, comma_list

MAX_SLOTS = 256  # llama.cpp's most sequences in one context


class Switch(StrEnum):
    """The value of a flag that is on, off or chosen automatically."""

    ON = "on"
    OFF = "off"
    AUTO = "auto"


class CacheType(StrEnum):
    """The data type of the KV cache's keys or values."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    F8_E4M3 = "f8_e4m3"
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"
    Q4_1 = "q4_1"
    IQ4_NL = "iq4_nl"
    Q5_0 = "q5_0"
    Q5_1 = "q5_1"


# The members of the next five enums stand in the order of their numbers in llama.h.
class SplitMode(StrEnum):
    """How a model is split across several GPUs."""

    NONE = "none"
    LAYER = "layer"
    ROW = "row"
    TENSOR = "tensor"


class Numa(StrEnum):
    """llama.cpp's strategy for a machine with several NUMA nodes."""

    DISABLED = "disabled"
    DISTRIBUTE = "distribute"
    ISOLATE = "isolate"
    NUMACTL = "numactl"


class RopeScaling(StrEnum):
    """How RoPE is scaled to extend the context."""

    NONE = "none"
    LINEAR = "linear"
    YARN = "yarn"


class PoolingName(StrEnum):
    """The value of --pooling."""

    NONE = "none"
    MEAN = "mean"
    CLS = "cls"
    LAST = "last"
    RANK = "rank"


class LoadMode(StrEnum):
    """How weights are read from their file."""

    NONE = "none"
    MMAP = "mmap"
    MLOCK = "mlock"
    MMAP_MLOCK = "mmap+mlock"
    DIRECT = "dio"
    AUTO = "auto"


def _arg(help: str, flags: str, env: str, low: float | None = None, negations: str = "") -> Option:
    """Declare a flag whose variable is LLAMA_ARG_ and `env`. With `low`, it must fit an int32."""
    high = None if low is None else INT32_MAX
    return Option(help, flags, negations, env=f"LLAMA_ARG_{env}", low=low, high=high)


def _path(help: str, flags: str, env: str) -> Option:
    return Option(help, flags, env=f"LLAMA_ARG_{env}", is_path=True)


@dataclass(frozen=True, slots=True)
class ModelSettings:
    """One model's settings as the user gave them. Placement later makes the automatic choices."""

    model: Annotated[str, _path("a GGUF file or a safetensors folder", "-m --model", "MODEL")] = ""
    hf_repo: Annotated[
        str, _arg("a hub repository, owner/name[:quant]", "-hf -hfr --hf-repo", "HF_REPO")
    ] = ""
    hf_file: Annotated[str, _arg("the file to take from it", "-hff --hf-file", "HF_FILE")] = ""
    hf_token: Annotated[str, Option("hub access token; by default HF_TOKEN", "-hft --hf-token")] = (
        ""
    )
    offline: Annotated[bool, _arg("use only what is cached", "--offline", "OFFLINE")] = False
    aliases: Annotated[
        tuple[str, ...],
        Option(
            "the model's names in the API; a * in one matches any text",
            "-a --alias",
            env="LLAMA_ARG_ALIAS",
            parse=comma_list,
            repeats=True,
        ),
    ] = ()

    embeddings: Annotated[
        bool, _arg("serve embeddings", "--embedding --embeddings", "EMBEDDINGS")
    ] = False
    reranking: Annotated[
        bool,
        _arg("rerank, score or classify", "--rerank --reranking", "RERANKING"),
    ] = False
    pooling: Annotated[
        PoolingName | None, _arg("pooling, if not the model's own", "--pooling", "POOLING")
    ] = None

    workers: Annotated[
        int,
        Option("how many workers; 0 is as many as the GPUs hold", "--workers", low=0, high=1024),
    ] = 0
    gpus: Annotated[
        tuple[int, ...],
        Option("which visible GPUs to use, as in 0-2", "--gpus", parse=values.parse_gpu_numbers),
    ] = ()
    gpus_per_worker: Annotated[
        int,
        Option("GPUs that share one copy; 0 is the fewest", "--gpus-per-worker", low=0, high=16),
    ] = 0
    devices: Annotated[
        tuple[str, ...],
        Option(
            "devices of one split model, or none",
            "-dev --device",
            env="LLAMA_ARG_DEVICE",
            parse=comma_list,
        ),
    ] = ()
    n_gpu_layers: Annotated[
        int,
        Option(
            "layers on the GPU: a number, auto or all",
            "-ngl --gpu-layers --n-gpu-layers",
            env="LLAMA_ARG_N_GPU_LAYERS",
            parse=values.parse_layers,
            high=INT32_MAX,
        ),
    ] = AUTO
    split_mode: Annotated[
        SplitMode, _arg("how GPUs share a model", "-sm --split-mode", "SPLIT_MODE")
    ] = SplitMode.LAYER
    tensor_split: Annotated[
        tuple[float, ...],
        Option(
            "each GPU's share",
            "-ts --tensor-split",
            env="LLAMA_ARG_TENSOR_SPLIT",
            parse=values.parse_proportions,
        ),
    ] = ()
    main_gpu: Annotated[
        int | None, _arg("a worker's main GPU", "-mg --main-gpu", "MAIN_GPU", 0)
    ] = None
    refuses_misfits: Annotated[
        bool, _arg("off tries to load a model that seems too large", "-fit --fit", "FIT")
    ] = True
    margins: Annotated[
        tuple[int, ...],
        Option(
            "MiB that a worker leaves free on each GPU",
            "-fitt --fit-target",
            env="LLAMA_ARG_FIT_TARGET",
            parse=values.parse_margins,
        ),
    ] = (1024,)
    least_ctx: Annotated[
        int, _arg("context below which weights leave the GPU", "-fitc --fit-ctx", "FIT_CTX", 0)
    ] = 4096
    threads: Annotated[
        int,
        Option("threads of each worker", "-t --threads", env="LLAMA_ARG_THREADS", low=-1, high=512),
    ] = AUTO
    threads_batch: Annotated[
        int, Option("threads for batches", "-tb --threads-batch", low=-1, high=512)
    ] = AUTO
    cpu_mask: Annotated[
        tuple[int, ...],
        Option("the workers' CPUs, in hexadecimal", "-C --cpu-mask", parse=values.parse_cpu_mask),
    ] = ()
    cpu_range: Annotated[
        tuple[int, ...],
        Option(
            "the same, as in 0-7", "-Cr --cpu-range", parse=values.parse_cpu_range, repeats=True
        ),
    ] = ()
    priority: Annotated[
        int, Option("the workers' priority, from -1 to 3", "--prio", low=-1, high=3)
    ] = 0
    numa: Annotated[Numa, _arg("llama.cpp's NUMA strategy", "--numa", "NUMA")] = Numa.DISABLED
    worker_timeout: Annotated[
        float,
        Option("seconds of silence after which a worker is replaced", "--worker-timeout", low=1),
    ] = 30.0
    stream_interval: Annotated[
        float,
        Option(
            "milliseconds for which a worker may gather a stream's tokens into one event",
            "--stream-interval",
            low=0,
            high=1000,
        ),
    ] = 40.0

    n_ctx: Annotated[
        int, _arg("context of each worker; 0 fits it", "-c --ctx-size", "CTX_SIZE", 0)
    ] = 0
    n_slots: Annotated[
        int,
        Option(
            "slots of each worker",
            "-np --parallel",
            env="LLAMA_ARG_N_PARALLEL",
            low=-1,
            high=MAX_SLOTS,
        ),
    ] = AUTO
    kv_unified: Annotated[
        bool | None,
        _arg(
            "let each slot use the whole context",
            "-kvu --kv-unified",
            "KV_UNIFIED",
            negations="-no-kvu --no-kv-unified",
        ),
    ] = None
    slot_ctx: Annotated[
        int, _arg("most context of one slot", "--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT", 0)
    ] = 0
    n_batch: Annotated[int | None, _arg("most tokens in a step", "-b --batch-size", "BATCH", 1)] = (
        None
    )
    n_ubatch: Annotated[
        int | None, _arg("most tokens computed at once", "-ub --ubatch-size", "UBATCH", 1)
    ] = None
    flash_attention: Annotated[
        Switch, _arg("flash attention", "-fa --flash-attn", "FLASH_ATTN")
    ] = Switch.AUTO
    cache_type_k: Annotated[
        CacheType, _arg("type of cached keys", "-ctk --cache-type-k", "CACHE_TYPE_K")
    ] = CacheType.F16
    cache_type_v: Annotated[
        CacheType, _arg("type of cached values", "-ctv --cache-type-v", "CACHE_TYPE_V")
    ] = CacheType.F16
    swa_full: Annotated[bool, _arg("cache beyond a sliding window", "--swa-full", "SWA_FULL")] = (
        False
    )
    kv_offload: Annotated[
        bool,
        _arg(
            "keep the cache on the GPU",
            "-kvo --kv-offload",
            "KV_OFFLOAD",
            negations="-nkvo --no-kv-offload",
        ),
    ] = True
    context_shift: Annotated[
        bool,
        _arg(
            "drop old tokens at a full context",
            "--context-shift",
            "CONTEXT_SHIFT",
            negations="--no-context-shift",
        ),
    ] = False
    slot_save_path: Annotated[
        str, _path("folder for slot files", "--slot-save-path", "SLOT_SAVE_PATH")
    ] = ""
    special: Annotated[bool, Option("show control tokens in the output", "-sp --special")] = False

    cache_ram: Annotated[
        int | None,
        _arg(
            "MiB of host memory for all workers' conversations; -1 is no limit",
            "-cram --cache-ram",
            "CACHE_RAM",
            -1,
        ),
    ] = None
    cache_dir: Annotated[
        str,
        Option(
            "keep conversations in this folder too, across restarts", "--cache-dir", is_path=True
        ),
    ] = ""
    cache_disk: Annotated[
        int,
        Option(
            "most that it may hold, as in 200G; by default 20G",
            "--cache-disk",
            parse=values.parse_size,
        ),
    ] = 0
    n_checkpoints: Annotated[
        int,
        _arg(
            "places that a hybrid or sliding-window slot can go back to",
            "-ctxcp --ctx-checkpoints --swa-checkpoints",
            "CTX_CHECKPOINTS",
            0,
        ),
    ] = 8
    speculation: Annotated[
        tuple[SpecType, ...],
        Option(
            "where drafts come from: ngram (the default), ngram-simple, draft-mtp, or none",
            "--spec-type",
            env="LLAMA_ARG_SPEC_TYPE",
            parse=values.parse_spec_types,
            repeats=True,
        ),
    ] = ()
    keeps_lookups: Annotated[bool, Option("ngram, beside the other kinds", "--spec-default")] = (
        False
    )
    n_rollback: Annotated[
        int,
        Option(
            "longest draft for a hybrid model; each token costs a copy of every slot's state",
            "--spec-rollback",
            low=AUTO,
            high=31,
        ),
    ] = AUTO
    draft_model: Annotated[
        str,
        _path(
            "a small model that drafts tokens, or an MTP head",
            "-md --model-draft --spec-draft-model",
            "SPEC_DRAFT_MODEL",
        ),
    ] = ""
    draft_hf_repo: Annotated[
        str,
        _arg(
            "the same, from the hub",
            "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
            "SPEC_DRAFT_HF_REPO",
        ),
    ] = ""
    draft_devices: Annotated[
        tuple[str, ...],
        Option(
            "the draft model's devices, or none",
            "-devd --device-draft --spec-draft-device",
            parse=comma_list,
        ),
    ] = ()
    draft_gpu_layers: Annotated[
        int,
        Option(
            "its layers on the GPU",
            "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
            env="LLAMA_ARG_N_GPU_LAYERS_DRAFT",
            parse=values.parse_layers,
            high=INT32_MAX,
        ),
    ] = AUTO

    projector: Annotated[
        str, _path("the projector that reads images and audio", "-mm --mmproj", "MMPROJ")
    ] = ""
    projector_url: Annotated[
        str, _arg("the same, to download", "-mmu --mmproj-url", "MMPROJ_URL")
    ] = ""
    finds_projector: Annotated[
        bool,
        _arg(
            "use the projector that comes with the model",
            "--mmproj-auto",
            "MMPROJ_AUTO",
            negations="--no-mmproj --no-mmproj-auto",
        ),
    ] = True
    projector_offload: Annotated[
        bool,
        _arg(
            "run the projector on the GPU",
            "--mmproj-offload",
            "MMPROJ_OFFLOAD",
            negations="--no-mmproj-offload",
        ),
    ] = True
    projector_device: Annotated[
        str,
        Option(
            "the projector's device, or none", "-mmdev --mmproj-device", env="MTMD_BACKEND_DEVICE"
        ),
    ] = ""
    image_min_tokens: Annotated[
        int, _arg("least tokens of an image", "--image-min-tokens", "IMAGE_MIN_TOKENS", -1)
    ] = 0
    image_max_tokens: Annotated[
        int, _arg("most tokens of an image", "--image-max-tokens", "IMAGE_MAX_TOKENS", -1)
    ] = 0
    media_batch_tokens: Annotated[
        int,
        _arg("most tokens encoded at once", "--mtmd-batch-max-tokens", "MTMD_BATCH_MAX_TOKENS", 1),
    ] = 1024

    adapters: Annotated[
        tuple[Adapter, ...],
        Option("LoRA adapters", "--lora", parse=values.parse_adapters, repeats=True, is_path=True),
    ] = ()
    scaled_adapters: Annotated[
        tuple[Adapter, ...],
        Option(
            "LoRA adapters as FILE:SCALE",
            "--lora-scaled",
            parse=values.parse_scaled_adapters,
            repeats=True,
            is_path=True,
        ),
    ] = ()
    named_adapters: Annotated[
        tuple[Adapter, ...],
        Option(
            "LoRA adapters as NAME=PATH ..., which a request selects with its model's name",
            "--lora-modules",
            parse=values.parse_named_adapters,
            repeats=True,
            takes_several=True,
            from_json=values.named_adapter_from_json,
            is_path=True,
        ),
    ] = ()
    adapters_off: Annotated[
        bool, Option("load adapters at scale 0", "--lora-init-without-apply")
    ] = False

    rope_scaling: Annotated[
        RopeScaling | None, _arg("RoPE scaling", "--rope-scaling", "ROPE_SCALING_TYPE")
    ] = None
    rope_scale: Annotated[
        float, _arg("stretch the context by this", "--rope-scale", "ROPE_SCALE", 0)
    ] = 0.0
    rope_freq_base: Annotated[
        float, _arg("RoPE base frequency", "--rope-freq-base", "ROPE_FREQ_BASE", 0)
    ] = 0.0
    rope_freq_scale: Annotated[
        float, _arg("RoPE frequency scale", "--rope-freq-scale", "ROPE_FREQ_SCALE", 0)
    ] = 0.0
    yarn_orig_ctx: Annotated[
        int, _arg("context before YaRN", "--yarn-orig-ctx", "YARN_ORIG_CTX", 0)
    ] = 0
    yarn_ext_factor: Annotated[
        float, _arg("YaRN extrapolation", "--yarn-ext-factor", "YARN_EXT_FACTOR")
    ] = -1.0
    yarn_attn_factor: Annotated[
        float, _arg("YaRN attention scale", "--yarn-attn-factor", "YARN_ATTN_FACTOR")
    ] = -1.0
    yarn_beta_slow: Annotated[
        float, _arg("YaRN high correction", "--yarn-beta-slow", "YARN_BETA_SLOW")
    ] = -1.0
    yarn_beta_fast: Annotated[
        float, _arg("YaRN low correction", "--yarn-beta-fast", "YARN_BETA_FAST")
    ] = -1.0

    load_mode: Annotated[
        LoadMode, _arg("how weights are loaded", "-lm --load-mode", "LOAD_MODE")
    ] = LoadMode.AUTO
    mmap: Annotated[bool, _arg("map the weights", "--mmap", "MMAP", negations="--no-mmap")] = True
    mlock: Annotated[bool, _arg("lock the weights in memory", "--mlock", "MLOCK")] = False
    repack: Annotated[
        bool, _arg("repack weights for this CPU", "--repack", "REPACK", negations="-nr --no-repack")
    ] = True
    no_host: Annotated[bool, _arg("bypass the host buffer", "--no-host", "NO_HOST")] = False
    op_offload: Annotated[
        bool, Option("run host tensors' operations on the GPU", "--op-offload", "--no-op-offload")
    ] = True
    backend_sampling: Annotated[
        bool,
        _arg(
            "pick the best tokens on the GPU, and launch each step ahead of the last one's draw",
            "-bs --backend-sampling",
            "BACKEND_SAMPLING",
            negations="--no-backend-sampling",
        ),
    ] = True
    moe_cache_mib: Annotated[
        int,
        _arg("GPU memory for the CPU's most used experts", "--moe-cache-mib", "MOE_CACHE_MIB", 0),
    ] = 0
    check_tensors: Annotated[bool, Option("check the weights while loading", "--check-tensors")] = (
        False
    )
    tensor_overrides: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            "place tensors, as PATTERN=BUFFER",
            "-ot --override-tensor",
            env="LLAMA_ARG_OVERRIDE_TENSOR",
            parse=values.parse_tensor_overrides,
            repeats=True,
        ),
    ] = ()
    cpu_moe: Annotated[bool, _arg("keep all experts on the CPU", "-cmoe --cpu-moe", "CPU_MOE")] = (
        False
    )
    n_cpu_moe: Annotated[
        int,
        Option(
            "keep the first layers' experts there",
            "-ncmoe --n-cpu-moe",
            env="LLAMA_ARG_N_CPU_MOE",
            low=0,
            high=1024,
        ),
    ] = 0
    n_cpu_ffn: Annotated[
        int,
        Option(
            "keep the first layers' dense feed-forward weights there",
            "-ncffn --n-cpu-ffn",
            env="LLAMA_ARG_N_CPU_FFN",
            low=0,
            high=1024,
        ),
    ] = 0
    metadata_overrides: Annotated[
        tuple[tuple[str, MetadataValue], ...],
        Option(
            "override metadata, as KEY=TYPE:VALUE",
            "--override-kv",
            parse=values.parse_metadata_overrides,
            repeats=True,
        ),
    ] = ()

    @property
    def purpose(self) -> Purpose:
        if self.reranking or (self.embeddings and self.pooling is PoolingName.RANK):
            return Purpose.RERANK
        return Purpose.EMBEDDING if self.embeddings else Purpose.COMPLETION

    @property
    def generates(self) -> bool:
        return self.purpose is Purpose.COMPLETION

    @property
    def loading(self) -> LoadMode:
        """The load mode: that of --load-mode, or else the one that --mmap and --mlock imply."""
        if self.load_mode is not LoadMode.AUTO:
            return self.load_mode
        if self.mlock:
            return LoadMode.MMAP_MLOCK if self.mmap else LoadMode.MLOCK
        return LoadMode.AUTO if self.mmap else LoadMode.NONE

    def margin(self, gpu: int) -> int:
        """Return the bytes to leave free on a GPU, by its index.

        They are for the driver's context and scratch memory, which llama.cpp does not report.
        """
        return self.margins[min(gpu, len(self.margins) - 1)] * 2**20

    @property
    def quantizes_cache(self) -> bool:
        """Whether keys or values have another type than F16, which a GPU's attention converts."""
        return {self.cache_type_k, self.cache_type_v} != {CacheType.F16}

    @property
    def places_tensors(self) -> bool:
        """Whether the user has chosen the device of some tensors."""
        return bool(self.cpu_moe or self.n_cpu_moe or self.n_cpu_ffn or self.tensor_overrides)

    @property
    def all_adapters(self) -> tuple[Adapter, ...]:
        """The adapters in the order of their ids. The named ones come last."""
        return self.adapters + self.scaled_adapters + self.named_adapters

    @property
    def name(self) -> str:
        """The model's name in the API."""
        if self.aliases:
            return self.aliases[0]
        return self.hf_repo or self.model.rstrip("/").rpartition("/")[2]
