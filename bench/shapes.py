"""The metadata and tensor shapes of popular models, for files that lack their weights."""

from dataclasses import dataclass, field, replace

from gguf import GGMLQuantizationType as Type

from worker.models.convert.writer import Metadata

Dimensions = tuple[int, ...]  # as numpy orders them: experts, rows, columns

_GEMMA4_SLIDES: list[int] = [layer % 6 < 5 for layer in range(30)]
_GEMMA4_WINDOW_HEAD, _GEMMA4_WINDOW_KV_HEADS = 256, 8


@dataclass(frozen=True)
class ModelShape:
    """A model's architecture and sizes, from which its GGUF metadata and tensors follow."""

    architecture: str
    n_layers: int
    width: int
    n_ff: int
    n_heads: int
    n_kv_heads: int
    head: int
    n_vocab: int
    n_ctx: int
    matrices: Type = Type.Q4_0
    n_experts: int = 0
    expert_ff: int = 0
    more: Metadata = field(default_factory=dict)  # the architecture's own keys

    @property
    def metadata(self) -> Metadata:
        keys: Metadata = {
            "context_length": self.n_ctx,
            "block_count": self.n_layers,
            "embedding_length": self.width,
            "feed_forward_length": self.n_ff,
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
        if self.n_experts:
            keys |= {"expert_count": self.n_experts, "expert_feed_forward_length": self.expert_ff}
        return {f"{self.architecture}.{key}": value for key, value in (keys | self.more).items()}

    @property
    def tensors(self) -> dict[str, tuple[Dimensions, Type]]:
        """The dimensions and type of each tensor, by its name in the file."""
        table = self.n_vocab, self.width
        shapes = {"token_embd": table, "output_norm": (self.width,)}
        if not self.architecture.startswith("gemma"):
            shapes["output"] = table
        if self.architecture == "gemma4":
            shapes["rope_freqs"] = (self.head // 2,)
        for n in range(self.n_layers):
            layer = self._norms() | self._mixer(n) | self._feed_forward(n)
            shapes |= {f"blk.{n}.{name}": dimensions for name, dimensions in layer.items()}
        tensors = {}
        for name, dimensions in shapes.items():
            suffix = "" if name.endswith((".bias", ".scale", ".ssm_a")) else ".weight"
            tensors[name + suffix] = dimensions, self._type(name, dimensions)
        return tensors

    def _type(self, name: str, dimensions: Dimensions) -> Type:
        if len(dimensions) == 1 or name.endswith((".bias", "conv1d", "gate_inp")):
            return Type.F32
        return Type.MXFP4 if self.architecture == "gpt-oss" and "exps" in name else self.matrices

    def _norms(self) -> dict[str, Dimensions]:
        further = {
            "gemma3": ("post_attention_norm", "ffn_norm", "post_ffw_norm"),
            "gemma4": (
                "post_attention_norm",
                "ffn_norm",
                "post_ffw_norm",
                "pre_ffw_norm_2",
                "post_ffw_norm_1",
                "post_ffw_norm_2",
                "ffn_gate_inp.scale",
            ),
            "gpt-oss": ("post_attention_norm",),
            "qwen35": ("post_attention_norm",),
        }.get(self.architecture, ("ffn_norm",))
        return dict.fromkeys(("attn_norm", *further), (self.width,))

    def _mixer(self, layer: int) -> dict[str, Dimensions]:
        """Return a layer's attention tensors, or its recurrent ones."""
        if self.architecture == "deepseek2":
            return self._latent_attention()
        if self.architecture == "qwen35" and layer % 4 < 3:
            return self._delta_net()
        head, n_kv_heads = self.head, self.n_kv_heads
        if self.architecture == "gemma4" and _GEMMA4_SLIDES[layer]:
            head, n_kv_heads = _GEMMA4_WINDOW_HEAD, _GEMMA4_WINDOW_KV_HEADS
        queries = self.n_heads * head
        cached = n_kv_heads * head
        gates = queries if self.architecture == "qwen35" else 0
        shapes: dict[str, Dimensions] = {
            "attn_q": (queries + gates, self.width),
            "attn_k": (cached, self.width),
            "attn_v": (cached, self.width),
            "attn_output": (self.width, queries),
        }
        if self.architecture == "gpt-oss":
            return shapes | {"attn_sinks": (self.n_heads,), "attn_output.bias": (self.width,)}
        if self.architecture != "llama":
            shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head,))
        return shapes

    def _latent_attention(self) -> dict[str, Dimensions]:
        return {
            "attn_q_a": (1536, self.width),
            "attn_q_a_norm": (1536,),
            "attn_q_b": (self.n_heads * 192, 1536),
            "attn_kv_a_mqa": (self.head, self.width),
            "attn_kv_a_norm": (512,),
            "attn_k_b": (self.n_heads, 512, 128),
            "attn_v_b": (self.n_heads, 128, 512),
            "attn_output": (self.width, self.n_heads * 128),
        }

    def _delta_net(self) -> dict[str, Dimensions]:
        n_heads = self.more["ssm.time_step_rank"]
        assert isinstance(n_heads, int)
        values = n_heads * 128
        convolved = values + 2 * 16 * 128
        return {
            "attn_qkv": (convolved, self.width),
            "attn_gate": (values, self.width),
            "ssm_conv1d": (convolved, 4),
            "ssm_alpha": (n_heads, self.width),
            "ssm_beta": (n_heads, self.width),
            "ssm_a": (n_heads,),
            "ssm_dt.bias": (n_heads,),
            "ssm_norm": (128,),
            "ssm_out": (self.width, values),
        }

    def _feed_forward(self, layer: int) -> dict[str, Dimensions]:
        def block(suffix: str, inner: int, *experts: int) -> dict[str, Dimensions]:
            wide = (*experts, inner, self.width)
            narrow = (*experts, self.width, inner)
            return {f"ffn_gate{suffix}": wide, f"ffn_up{suffix}": wide, f"ffn_down{suffix}": narrow}

        if not self.n_experts or (self.architecture == "deepseek2" and layer < 3):
            return block("", self.n_ff)
        shapes = block("_exps", self.expert_ff, self.n_experts)
        shapes["ffn_gate_inp"] = self.n_experts, self.width
        if self.architecture == "deepseek2":
            return shapes | block("_shexp", self.expert_ff)
        if self.architecture == "gemma4":
            return shapes | block("", self.n_ff)
        if self.architecture == "gpt-oss":
            return shapes | {f"{name}.bias": dimensions[:-1] for name, dimensions in shapes.items()}
        return shapes


def _delta_net_keys(n_heads: int) -> Metadata:
    return {
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.group_count": 16,
        "ssm.inner_size": n_heads * 128,
        "ssm.state_size": 128,
        "ssm.time_step_rank": n_heads,
    }


_LLAMA_8B = ModelShape("llama", 32, 4096, 14336, 32, 8, 128, 128_256, 131_072, Type.Q8_0)
# The columns: architecture, n_layers, width, n_ff, n_heads, n_kv_heads, head, n_vocab, n_ctx.
SHAPES = {
    "llama-8b": _LLAMA_8B,
    # The same graph, cache and vocabulary with narrow weights, so that it loads at once.
    "thin-8b": replace(_LLAMA_8B, width=64, n_ff=64, matrices=Type.Q4_0),
    "llama-8b-q4": replace(_LLAMA_8B, matrices=Type.Q4_0),
    "llama2-7b-f16": ModelShape("llama", 32, 4096, 11008, 32, 32, 128, 32_000, 4096, Type.F16),
    "llama-70b": ModelShape("llama", 80, 8192, 28672, 64, 8, 128, 128_256, 131_072),
    "qwen3-30b-a3b": ModelShape(
        "qwen3moe", 48, 2048, 6144, 32, 4, 128, 151_936, 262_144,
        n_experts=128,
        expert_ff=768,
        more={"expert_used_count": 8},
    ),
    "gemma3-27b": ModelShape(
        "gemma3", 62, 5376, 21504, 32, 16, 128, 262_208, 131_072,
        more={"attention.sliding_window": 1024},
    ),
    "gemma3-12b": ModelShape(
        "gemma3", 48, 3840, 15360, 16, 8, 256, 262_208, 131_072,
        more={"attention.sliding_window": 1024},
    ),
    "gemma4-26b-a4b": ModelShape(
        "gemma4", 30, 2816, 2112, 16, 2, 512, 262_144, 262_144,
        n_experts=128,
        expert_ff=704,
        more={
            "expert_used_count": 8,
            "embedding_length_per_layer_input": 0,
            "attention.sliding_window": 1024,
            "attention.sliding_window_pattern": _GEMMA4_SLIDES,
            "attention.head_count_kv": [
                _GEMMA4_WINDOW_KV_HEADS if s else 2 for s in _GEMMA4_SLIDES
            ],
            "attention.key_length_swa": _GEMMA4_WINDOW_HEAD,
            "attention.value_length_swa": _GEMMA4_WINDOW_HEAD,
        },
    ),
    "qwen3.5-9b": ModelShape(
        "qwen35", 32, 4096, 12288, 16, 4, 256, 248_320, 262_144, more=_delta_net_keys(32)
    ),
    "qwen3.5-27b": ModelShape(
        "qwen35", 64, 5120, 17408, 24, 4, 256, 248_320, 262_144, more=_delta_net_keys(48)
    ),
    "gpt-oss-120b": ModelShape(
        "gpt-oss", 36, 2880, 2880, 64, 8, 64, 201_088, 131_072, Type.Q8_0,
        n_experts=128,
        expert_ff=2880,
        more={"expert_used_count": 4, "attention.sliding_window": 128},
    ),
    "deepseek-v3": ModelShape(
        "deepseek2", 61, 7168, 18432, 128, 1, 576, 129_280, 163_840,
        n_experts=256,
        expert_ff=2048,
        more={
            "expert_used_count": 8,
            "expert_shared_count": 1,
            "leading_dense_block_count": 3,
            "rope.dimension_count": 64,
            "attention.value_length": 512,
            "attention.q_lora_rank": 1536,
            "attention.kv_lora_rank": 512,
            "attention.key_length_mla": 192,
            "attention.value_length_mla": 128,
        },
    ),
}  # fmt: skip
# A quarter of its layers, so that random weights for it are soon written.
SHAPES["qwen3-30b-a3b-quarter"] = replace(SHAPES["qwen3-30b-a3b"], n_layers=12)
