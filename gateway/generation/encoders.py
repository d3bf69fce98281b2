"""Runs inputs through a model that embeds them, or through one that has a scoring head."""

from collections.abc import Sequence

from gateway.generation.adapters import AdapterScale, resolve_scales
from gateway.generation.prompts import Prompt, check_lengths, tokenize
from gateway.generation.truncation import Side, cut_keeping_special
from gateway.generation.use import ModelUse
from protocol.results import Embedded, Ranked
from protocol.tasks import Embedding, Rerank


async def tokenize_inputs(
    prompts: Sequence[Prompt],
    field: str,
    limit: int | None,
    side: Side,
    use: ModelUse,
    *,
    add_special: bool = True,
) -> list[bytes]:
    """Tokenize single inputs, cut them to `limit` if there is one, and check that they fit."""
    inputs = await tokenize(prompts, field, use, add_special=add_special)
    if limit:
        vocabulary = use.served.info.vocabulary
        inputs = [cut_keeping_special(each, limit, side, vocabulary) for each in inputs]
    check_lengths(inputs, field, use.served, room_after=0)
    return inputs


async def embed_inputs(
    inputs: Sequence[bytes], lora: list[AdapterScale] | None, use: ModelUse
) -> list[bytes]:
    """Return each input's vectors, as float32."""
    scales = resolve_scales(lora, use.served)
    salt = use.caller.salt("")
    tasks = [Embedding(index=i, tokens=t, scales=scales, salt=salt) for i, t in enumerate(inputs)]
    with use.submit(tasks) as request:
        results = await request.results()
    return [result.values for result in results if isinstance(result, Embedded)]


async def rank_inputs(
    inputs: Sequence[bytes], lora: list[AdapterScale] | None, use: ModelUse
) -> list[Ranked]:
    """Return what the model's head gives for each input."""
    scales = resolve_scales(lora, use.served)
    salt = use.caller.salt("")
    tasks = [Rerank(index=i, tokens=t, scales=scales, salt=salt) for i, t in enumerate(inputs)]
    with use.submit(tasks) as request:
        results = await request.results()
    return [result for result in results if isinstance(result, Ranked)]
