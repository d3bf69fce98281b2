"""The config files of the soak's two nodes, which share a store, a disk tier and a hybrid model."""

ADMIN = "soak-admin"
KEYS = ("soak-light", "soak-heavy", "soak-private")
CHAT, HYBRID = "chat", "hybrid"
HYBRID_FILE = "hybrid.gguf"
HYBRID_CONTEXT = 8192


def steady_config(n_edits: int) -> str:
    """Return the router's config. Three of its models share two places, so they swap all the time.

    Every edit changes a key and a default. The edits load the chat and the vision model again in
    turn, and never the hybrid one, whose worker's memory is tracked. That worker keeps no index of
    earlier replies: the index has a fixed size of 16 MB, but fills so slowly that it would look
    like a leak.
    """
    return f"""
models-max = 4
models-wait = 6
{_shared_settings(heavy_weight=2 + n_edits % 2)}
{_hybrid_table(n_workers=1)}
pin = true
spec-type = "ngram-simple"

[[models]]
alias = "{CHAT}"
hf-repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
pin = true
workers = 2
parallel = 4
ctx-size = {(4096, 5120, 5120, 4096)[n_edits % 4]}
temp = {(0.7, 0.8)[n_edits % 2]}

[[models]]
alias = "vision"
hf-repo = "HuggingFaceTB/SmolVLM-256M-Instruct"
image-max-tokens = 64
ctx-size = 2048
parallel = {(2, 2, 3, 3)[n_edits % 4]}

[[models]]
alias = "embedder"
hf-repo = "sentence-transformers/all-MiniLM-L6-v2"
embeddings = true

[[models]]
alias = "reranker"
hf-repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
reranking = true
"""


def victim_config() -> str:
    """Return the config of the node whose gateway is killed. With one model, it starts quickly."""
    return _shared_settings(heavy_weight=2) + _hybrid_table(n_workers=2)


def _shared_settings(heavy_weight: int) -> str:
    return f"""
threads = 1
admin-key = "{ADMIN}"
cache-ram = 64
cache-dir = "cache"
cache-disk = "256M"

[[keys]]
name = "light"
key = "{KEYS[0]}"

[[keys]]
name = "heavy"
key = "{KEYS[1]}"
weight = {heavy_weight}

[[keys]]
name = "private"
key = "{KEYS[2]}"
private-cache = true
"""


def _hybrid_table(n_workers: int) -> str:
    return f"""
[[models]]
alias = "{HYBRID}"
model = "{HYBRID_FILE}"
workers = {n_workers}
parallel = 4
ctx-size = {HYBRID_CONTEXT}
kv-unified = true
ubatch-size = 32  # a large compute buffer is touched bit by bit, which would look like a leak
cache-type-k = "f32"  # with these three, rounding changes no greedy reply
cache-type-v = "f32"
flash-attn = "off"
"""
