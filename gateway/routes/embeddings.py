"""/v1/embeddings, and llama-server's own /embedding."""

import base64
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from aiohttp import web
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from gateway.generation.adapters import AdapterScale
from gateway.generation.encoders import embed_inputs, tokenize_inputs
from gateway.generation.prompts import read_prompts
from gateway.generation.truncation import EncoderBody
from gateway.generation.use import ModelUse
from gateway.http.errors import invalid
from gateway.http.exchange import Route
from gateway.http.fragments import serialize_fragment
from gateway.routes.call import Call
from gateway.routes.respond import sized_reply
from protocol.model import Pooling, Purpose
from protocol.tokens import count

Vectors = NDArray[np.float32]
_INT16_SPAN = 32760  # llama-server's "max absolute" norm scales to this


class EmbeddingBody(EncoderBody):
    """The body of both embedding routes."""

    input: Any = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    embd_normalize: int | None = Field(None, ge=-1, le=64)
    lora: list[AdapterScale] | None = None


def _normalize(vectors: Vectors, norm: int) -> Vectors:
    """Divide each row by its p-norm. As in llama-server, -1 is none and 0 is the largest value."""
    if norm < 0:
        return np.ascontiguousarray(vectors)
    wide = vectors.astype(np.float64)
    if norm == 0:
        sizes = np.linalg.norm(wide, np.inf, axis=1, keepdims=True) / _INT16_SPAN
    else:
        sizes = np.linalg.norm(wide, norm, axis=1, keepdims=True)
    wide /= np.where(sizes > 0, sizes, 1)
    return wide.astype(np.float32)


async def _embed(
    body: EmbeddingBody, fields: dict[str, Any], use: ModelUse
) -> tuple[list[Vectors], int]:
    """Return each input's vectors, and the number of tokens in all inputs."""
    served = use.served
    info = served.info
    if body.dimensions and body.dimensions > info.n_embd:
        raise invalid("dimensions", f"this model has at most {info.n_embd}, not {body.dimensions}")
    field = "content" if fields.get("input") is None else "input"
    prompts = await use.offload(lambda: read_prompts(body.input, field, use))
    limit = body.input_limit(info.n_ctx)
    inputs = await tokenize_inputs(prompts, field, limit, body.side, use)
    values = await embed_inputs(inputs, body.lora, use)
    norm = body.embd_normalize
    if norm is None:
        norm = served.config.chat_settings.embd_normalize
    rows = np.frombuffer(b"".join(values), np.float32).reshape(-1, info.n_embd)
    rows = rows[:, : body.dimensions]
    rows = _normalize(rows, -1 if info.pooling is Pooling.NONE else norm)
    ends = np.cumsum([len(each) // (4 * info.n_embd) for each in values])
    return np.split(rows, ends[:-1]), sum(map(count, inputs))


def _n_bytes(embedded: list[Vectors]) -> int:
    return sum(vectors.nbytes for vectors in embedded)


async def native_embeddings(call: Call) -> web.Response:
    """Embed texts, in llama-server's own dialect. Without pooling, each token has a vector."""
    body = await call.body(EmbeddingBody)
    await call.admit(body, Purpose.EMBEDDING)
    embedded, _ = await _embed(body, call.data, call.use)
    entries = ({"index": index, "embedding": vectors} for index, vectors in enumerate(embedded))
    return await sized_reply(
        call, _n_bytes(embedded), lambda: list(map(serialize_fragment, entries))
    )


async def build_embeddings(
    body: EmbeddingBody, fields: dict[str, Any], use: ModelUse
) -> tuple[int, Callable[[], dict[str, Any]]]:
    """Embed a request's inputs. Return the vectors' size, and what makes OpenAI's reply of them."""
    served = use.served
    if served.info.pooling is Pooling.NONE:
        raise invalid(
            "input",
            "with pooling none there is no one vector for it; use /embedding, or set --pooling",
        )
    embedded, n_tokens = await _embed(body, fields, use)
    as_base64 = body.encoding_format == "base64"
    entries = (
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if as_base64 else vector,
        }
        for index, [vector] in enumerate(embedded)
    )
    usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
    head = {"object": "list", "model": served.name}

    def make_reply() -> dict[str, Any]:
        return head | {"data": list(map(serialize_fragment, entries)), "usage": usage}

    return _n_bytes(embedded), make_reply


async def openai_embeddings(call: Call) -> web.Response:
    """Embed texts, in OpenAI's dialect."""
    body = await call.body(EmbeddingBody)
    await call.admit(body, Purpose.EMBEDDING)
    n_bytes, make_reply = await build_embeddings(body, call.data, call.use)
    return await sized_reply(call, n_bytes, make_reply)


ROUTES = (
    Route("POST", ("/v1/embeddings",), openai_embeddings, (EmbeddingBody,)),
    Route("POST", ("/embedding", "/embeddings"), native_embeddings, (EmbeddingBody,)),
)
