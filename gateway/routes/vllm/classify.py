"""/classify: the probability of each of a classifier's labels."""

from typing import Any

from aiohttp import web

from gateway.generation.catalog import Work
from gateway.generation.encoders import rank_inputs, tokenize_inputs
from gateway.generation.heads import activate, find_head, read_logits
from gateway.generation.prompts import read_prompts
from gateway.generation.truncation import EncoderBody
from gateway.http.exchange import Route
from gateway.routes.call import Call
from gateway.routes.respond import sized_reply
from gateway.routes.vllm.pooling import HeadFields, reply_frame
from protocol.model import Purpose

_CLASSIFYING = Work(
    (Purpose.RERANK,), "classification", "with --reranking, if it has a classification head"
)


class ClassifyBody(EncoderBody, HeadFields):
    """The body of /classify."""

    input: Any
    add_special_tokens: bool = True


async def classify(call: Call) -> web.Response:
    """Give each input its likeliest label, and the probability of every label."""
    body = await call.body(ClassifyBody)
    served = await call.admit(body, _CLASSIFYING)
    head = find_head(served)
    prompts = await call.run_body_work(lambda: read_prompts(body.input, "input", call.use))
    limit = body.input_limit(served.info.n_ctx)
    inputs = await tokenize_inputs(
        prompts, "input", limit, body.side, call.use, add_special=body.add_special_tokens
    )
    logits = read_logits(await rank_inputs(inputs, body.lora, call.use), head)
    rows = activate(logits, head) if body.use_activation else logits
    entries = (
        {
            "index": index,
            "label": head.labels[logits[index].argmax()],
            "probs": row.tolist(),
            "num_classes": len(head.labels),
        }
        for index, row in enumerate(rows)
    )
    frame = reply_frame(call, "classify", inputs)
    return await sized_reply(call, rows.nbytes, lambda: frame | {"data": list(entries)})


ROUTES = (Route("POST", ("/classify",), classify, (ClassifyBody,)),)
