"""llama-server's own dialect: /completion."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web
from pydantic import Field

from gateway.generation.catalog import ServedModel
from gateway.generation.choices import Choice, Delta, text_of
from gateway.generation.formats import FormatBody
from gateway.generation.generate import Generation, fit_prompts
from gateway.generation.guides import add_guide
from gateway.generation.params import ParamFields, read_params
from gateway.generation.prompts import as_text, read_prompts, tokenize
from gateway.generation.scores import scores_json
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.errors import invalid
from gateway.http.exchange import Route
from gateway.http.sse import event
from gateway.routes.call import Call
from gateway.routes.llamacpp.summary import summary_json
from gateway.routes.renderer import Renderer
from gateway.routes.respond import admit_and_respond
from protocol.params import MAX_PROBS
from protocol.results import Score
from protocol.tokens import unpack


class NativeBody(FormatBody):
    """The fields that /completion and /infill share."""

    return_tokens: bool = False
    response_fields: list[str] = Field(default_factory=list, max_length=limits.RESPONSE_FIELDS)
    logprobs: int | None = Field(None, ge=0, le=MAX_PROBS)  # another name for n_probs


class CompletionBody(NativeBody):
    """The body of /completion."""

    prompt: Any


class NativeRenderer(Renderer):
    """Writes the replies of /completion and /infill. `prompts` are the texts that they show."""

    def __init__(self, body: NativeBody, served: ServedModel, prompts: Sequence[bytes]) -> None:
        self._body = body
        self._served = served
        self._prompts = prompts

    def whole(self, choices: Sequence[Choice]) -> Any:
        replies = [self._final_json(choice, self._content(choice)) for choice in choices]
        return replies if len(replies) > 1 else replies[0]

    def progress(self, choice: Choice, fields: dict[str, Any]) -> bytes:
        return event(self._partial_json(choice, "", []) | {"tokens_predicted": 0} | fields)

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        output = delta.output
        data = b""
        if output.tokens or delta.events:
            parts = _one_score_each(text_of(delta.events), unpack(output.tokens), output.scores)
            for offset, (text, tokens, scores) in enumerate(parts, 1 - len(parts)):
                partial = self._partial_json(choice, text, tokens)
                partial["tokens_predicted"] += offset
                if scores:
                    partial["completion_probabilities"] = scores_json(
                        scores, choice.task.params.post_sampling_probs
                    )
                data += event(partial)
        if output.ended:
            data += event(self._final_json(choice, {"content": "", "tokens": []}))
        return data

    def _partial_json(self, choice: Choice, text: str, tokens: list[int]) -> dict[str, Any]:
        partial = {
            "index": choice.index,
            "content": text,
            "tokens": tokens,
            "stop": False,
            "id_slot": choice.job.slot_id,
            "tokens_predicted": choice.n_generated,
            "tokens_evaluated": choice.n_prompt,
        }
        return partial | {"timings": choice.timings()} if self._body.timings_per_token else partial

    def _content(self, choice: Choice) -> dict[str, Any]:
        tokens = unpack(bytes(choice.job.generated)) if self._body.return_tokens else []
        content: dict[str, Any] = {"content": choice.text, "tokens": tokens}
        if choice.scores:
            content["completion_probabilities"] = scores_json(
                choice.scores, choice.task.params.post_sampling_probs
            )
        return content

    def _final_json(self, choice: Choice, content: dict[str, Any]) -> dict[str, Any]:
        body = self._body
        prompt = self._prompts[choice.index // body.n]
        summary = summary_json(choice, body, self._served, prompt)
        final = {"index": choice.index, **content, **summary}
        return _pick_fields(final, body.response_fields) if body.response_fields else final


def _one_score_each(
    text: str, tokens: list[int], scores: Sequence[Score]
) -> list[tuple[str, list[int], Sequence[Score]]]:
    """Split output into an event for each score, since clients read only an event's first."""
    if len(scores) < 2 or len(scores) != len(tokens):
        return [(text, tokens, scores)]
    texts = [as_text(score.chosen.piece) for score in scores]
    if "".join(texts) != text:  # a character is split, or text is held back
        texts = [""] * (len(scores) - 1) + [text]
    return [(piece, [id], [score]) for piece, id, score in zip(texts, tokens, scores, strict=True)]


def _pick_fields(reply: dict[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    picked = {}
    for path in paths:
        value: Any = reply
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked


async def finish_native(
    body: NativeBody, generation: Generation, use: ModelUse
) -> tuple[Generation, NativeRenderer]:
    """Apply the fields that /completion and /infill share, and make the renderer."""
    served = use.served
    generation = fit_prompts(generation, body, served)
    if len(generation.params.logit_bias) * len(generation.prompts) * body.n > limits.SHOWN_BIASES:
        problem = f"its tokens times the choices are over the limit of {limits.SHOWN_BIASES}"
        raise invalid("logit_bias", problem)
    if body.logprobs and not generation.params.n_probs:
        generation = replace(generation, params=replace(generation.params, n_probs=body.logprobs))
    constraint = await use.offload(lambda: body.constraint(served))
    generation = await add_guide(generation, constraint, use)
    texts = await use.detokenize(generation.prompts)
    return generation, NativeRenderer(body, served, texts)


async def build_completion(
    body: CompletionBody, fields: dict[str, Any], use: ModelUse
) -> tuple[Generation, NativeRenderer]:
    """Return what to generate for a /completion request, and how to write its reply."""
    prompts = await use.offload(lambda: read_prompts(body.prompt, "prompt", use))
    params = await read_params(fields, use)
    tokens = await tokenize(prompts, "prompt", use, add_special=True)
    return await finish_native(body, Generation(prompts=tokens, field="prompt", params=params), use)


async def completion(call: Call) -> web.StreamResponse:
    """Continue one or more prompts, in llama-server's own dialect."""
    body = await call.body(CompletionBody)
    return await admit_and_respond(call, body, build_completion)


ROUTES = (
    Route("POST", ("/completion", "/completions"), completion, (CompletionBody, ParamFields)),
)
