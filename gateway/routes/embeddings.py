"""/v1/embeddings, and llama-server's own /embedding."""

import base64
from typing import Any, Literal

import numpy as np
from aiohttp import web
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from gateway.generation.adapters import AdapterScale, scales_for
from gateway.generation.catalog import ServedModel
from gateway.generation.prompts import check_lengths, read_prompts, tokenize
from gateway.generation.truncation import EncoderBody, cut_within_marks
from gateway.http.errors import invalid
from gateway.http.exchange import Route
from gateway.http.fragments import written
from gateway.routes.call import Call
from gateway.routes.rendering import sized_reply
from protocol.model import Pooling, Purpose
from protocol.results import Embedded
from protocol.tasks import Embedding
from protocol.tokens import count

Vectors = NDArray[np.float32]
_INT16_SPAN = 32760  # llama-server's "max absolute" norm scales to this


class EmbeddingBody(EncoderBody):
    input: Any = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    embd_normalize: int | None = Field(None, ge=-1, le=64)
    lora: list[AdapterScale] | None = None


def normalized(vectors: Vectors, norm: int) -> Vectors:
    if norm < 0:
        return np.ascontiguousarray(vectors)
    wide = vectors.astype(np.float64)
    sizes = np.linalg.norm(wide, norm or np.inf, axis=1, keepdims=True) / (
        1 if norm else _INT16_SPAN
    )
    wide /= np.where(sizes > 0, sizes, 1)
    return wide.astype(np.float32)


async def _embed(call: Call, body: EmbeddingBody, served: ServedModel) -> tuple[list[Vectors], int]:
    """Each input's vectors, and the tokens of all."""
    info = served.info
    if body.dimensions and body.dimensions > info.n_embd:
        raise invalid("dimensions", f"this model has at most {info.n_embd}, not {body.dimensions}")
    field = "content" if call.data.get("input") is None else "input"
    prompts = await call.digest(lambda: read_prompts(body.input, field, call.use))
    inputs = await tokenize(prompts, field, call.use, add_special=True)
    if limit := body.input_limit(info.n_ctx):
        inputs = [cut_within_marks(own, limit, body.side, info.vocabulary) for own in inputs]
    check_lengths(inputs, field, served, room_after=0)
    scales = scales_for(body.lora, served)
    salt = call.caller.salt("")
    with call.use.submit(
        [Embedding(index=i, tokens=t, scales=scales, salt=salt) for i, t in enumerate(inputs)]
    ) as request:
        values = [
            result.values for result in await request.results() if isinstance(result, Embedded)
        ]
    norm = (
        served.offer.presentation.embd_normalize
        if body.embd_normalize is None
        else body.embd_normalize
    )
    rows = np.frombuffer(b"".join(values), np.float32).reshape(-1, info.n_embd)[
        :, : body.dimensions
    ]
    rows = normalized(rows, -1 if info.pooling is Pooling.NONE else norm)
    ends = np.cumsum([len(own) // (4 * info.n_embd) for own in values])
    return np.split(rows, ends[:-1]), sum(map(count, inputs))


def _n_bytes(embedded: list[Vectors]) -> int:
    return sum(vectors.nbytes for vectors in embedded)


async def native_embeddings(call: Call) -> web.Response:
    """Embed texts, in llama-server's own dialect. Without pooling, each token has a vector."""
    body = await call.body(EmbeddingBody)
    embedded, _ = await _embed(call, body, await call.admit(body, Purpose.EMBEDDING))
    entries = ({"index": index, "embedding": vectors} for index, vectors in enumerate(embedded))
    return await sized_reply(call, _n_bytes(embedded), lambda: list(map(written, entries)))


async def openai_embeddings(call: Call) -> web.Response:
    """Embed texts, in OpenAI's dialect."""
    body = await call.body(EmbeddingBody)
    served = await call.admit(body, Purpose.EMBEDDING)
    if served.info.pooling is Pooling.NONE:
        raise invalid(
            "input",
            "with pooling none there is no one vector for it; use /embedding, or set --pooling",
        )
    embedded, n_tokens = await _embed(call, body, served)
    packs = body.encoding_format == "base64"
    entries = (
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if packs else vector,
        }
        for index, [vector] in enumerate(embedded)
    )
    usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
    head = {"object": "list", "model": served.name}
    return await sized_reply(
        call,
        _n_bytes(embedded),
        lambda: head | {"data": list(map(written, entries)), "usage": usage},
    )


ROUTES = (
    Route("POST", ("/v1/embeddings",), openai_embeddings, (EmbeddingBody,)),
    Route("POST", ("/embedding", "/embeddings"), native_embeddings, (EmbeddingBody,)),
)
