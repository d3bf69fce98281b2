"""The soak test's config file. Three of its models share two places, so they swap all the time."""

from random import Random

ADMIN = "soak-admin"
KEYS = ("soak-light", "soak-heavy", "soak-private")


def config(random: Random) -> str:
    """Return a random config. Two of them usually differ in a key, a default or a load flag."""
    return f"""
threads = 1
models-max = 3
models-wait = 6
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
weight = {random.choice((2, 3))}

[[keys]]
name = "private"
key = "{KEYS[2]}"
private-cache = true

[[models]]
alias = "chat"
hf-repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
pin = true
workers = 2
parallel = 4
ctx-size = 4096
temp = {random.choice((0.7, 0.8))}

[[models]]
alias = "vision"
hf-repo = "HuggingFaceTB/SmolVLM-256M-Instruct"
image-max-tokens = 64
ctx-size = 2048
parallel = {random.choice((2, 3))}

[[models]]
alias = "embedder"
hf-repo = "sentence-transformers/all-MiniLM-L6-v2"
embeddings = true

[[models]]
alias = "reranker"
hf-repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
reranking = true
"""
