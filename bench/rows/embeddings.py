"""Many short texts in one request: slotpool's defaults against llama-server's best settings."""

from random import Random

from bench.client import BadReply, Client
from bench.prompts import random_words
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, model_file, server_contender
from bench.row import Row, Sample

RATE = Metric("texts/s")
_SWEEP = ((8, 128), (16, 256), (32, 512), (128, 2048))  # slots, and tokens in a batch


def row(rig: Rig) -> Row:
    model = model_file(rig.embedder)
    n_texts = rig.size(512, 32)

    async def workload(client: Client, rng: Random) -> Sample:
        await _embed(client, rng, 16)
        return {RATE: n_texts / await _embed(client, rng, n_texts)}

    contenders = [
        server_contender(OURS, "", [rig.slotpool_command(model, 1, "--embeddings")], workload)
    ]
    for n_slots, n_batch in _SWEEP:
        swept = f"-np {n_slots} -b {n_batch} -ub {n_batch}"
        # An encoder has no KV cache, so there is no layout to choose and no prompt to keep.
        flags = "--embeddings", "-kvu", "-cram", 0, "-c", 512 * n_slots, *swept.split()
        contenders.append(
            server_contender(PEER, swept, rig.peer_commands(model, 1, *flags), workload)
        )
    return Row(f"{n_texts} short texts embedded", contenders, [Target(RATE, 1, PEER)])


async def _embed(client: Client, rng: Random, n_texts: int) -> float:
    """Embed random texts in one request, and return its seconds."""
    texts = [random_words(rng, rng.randint(4, 20)) for _ in range(n_texts)]
    reply = await client.post("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    [(_, body)] = reply.events
    if len(body["data"]) != n_texts:
        raise BadReply(f"{len(body['data'])} embeddings came for {n_texts} texts")
    return reply.seconds
