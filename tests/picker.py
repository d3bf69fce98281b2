"""Reads a server's load by the same rules as llm-d's endpoint picker (llm-d-router)."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

# These are all that Go's client sends. The picker has no way to send a key.
HEADERS = {"User-Agent": "Go-http-client/1.1", "Accept-Encoding": "gzip"}


@dataclass
class Load:
    waiting: int
    running: int
    kv_usage: float
    cache_tokens: int
    max_adapters: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()


def scrape(server, path="/metrics/load"):
    reply = server.send("GET", path, headers=HEADERS)
    assert reply.status == 200, reply.raw
    return parse(reply.raw)


def parse(body):
    """Read the first series of each metric. Only the adapters' metric may be missing."""
    families = text_string_to_metric_families(body.decode())
    first = {family.name: family.samples[0] for family in families if family.samples}
    cache = first["vllm:cache_config_info"].labels
    load = Load(
        waiting=int(first["vllm:num_requests_waiting"].value),
        running=int(first["vllm:num_requests_running"].value),
        kv_usage=first["vllm:kv_cache_usage_perc"].value,
        cache_tokens=max(int(cache["block_size"]), 64) * int(cache["num_gpu_blocks"]),
    )
    if adapters := first.get("vllm:lora_requests_info"):
        load.max_adapters = int(adapters.labels["max_lora"])
        load.running_adapters = _split_names(adapters.labels["running_lora_adapters"])
        load.waiting_adapters = _split_names(adapters.labels["waiting_lora_adapters"])
    return load


def _split_names(text):
    return frozenset(name.strip() for name in text.split(",")) - {""}
