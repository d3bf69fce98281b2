"""/v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from aiohttp import web
from pydantic import Field

from gateway.generation.catalog import Served
from gateway.generation.choices import Choice, Delta, text_of
from gateway.generation.formats import guide_for
from gateway.generation.generate import Generation
from gateway.generation.params import ParamFields, read_params
from gateway.generation.prompts import Prompt, as_text, read_prompts, tokenize
from gateway.generation.scores import logprob, scores_json
from gateway.generation.use import ModelUse
from gateway.http.errors import invalid
from gateway.http.exchange import Route
from gateway.routes.call import Call
from gateway.routes.openai.chunks import ChunkRenderer, OpenAiBody, Part
from gateway.routes.rendering import generate
from protocol.model import Purpose
from protocol.params import MAX_PROBS
from protocol.results import Score


class TextBody(OpenAiBody):
    prompt: Any
    echo: bool = False
    logprobs: bool | int = Field(False, description="how many alternatives to score")
    suffix: str = ""
    best_of: int = 1


class TextRenderer(ChunkRenderer):
    def __init__(self, body: TextBody, served: Served, echoes: Sequence[str]) -> None:
        super().__init__(body, served, "cmpl", "text_completion", "text_completion")
        self._echoes = [echo for echo in echoes for _ in range(body.n)]
        self._offsets = [0] * len(self._echoes)  # of each choice's next scored token

    def whole_part(self, choice: Choice) -> Part:
        return self._part(
            choice, self._echoes[choice.index] + choice.text, choice.prompt_scores, choice.scores
        )

    def opening(self, choices: Sequence[Choice]) -> bytes:
        echoed = zip(choices, self._echoes, strict=True)
        return b"".join(
            self.chunk([self._part(choice, echo, (), ())]) for choice, echo in echoed if echo
        )

    def parts(self, choice: Choice, delta: Delta) -> list[Part]:
        news, text = delta.news, text_of(delta.events)
        something = text or news.scores or news.prompt_scores
        return [self._part(choice, text, news.prompt_scores, news.scores)] if something else []

    def empty_part(self, choice: Choice) -> Part:
        return self._part(choice, "", (), ())

    def _part(
        self, choice: Choice, text: str, of_prompt: Sequence[Score], of_output: Sequence[Score]
    ) -> Part:
        logprobs = self._logprobs(choice, of_prompt, of_output) if of_prompt or of_output else None
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(
        self, choice: Choice, of_prompt: Sequence[Score], of_output: Sequence[Score]
    ) -> dict[str, Any]:
        """OpenAI's columns, and beside them llama-server's `content`."""
        scores = [*of_prompt, *of_output]
        tokens = [as_text(score.chosen.piece) for score in scores]
        *offsets, self._offsets[choice.index] = accumulate(
            map(len, tokens), initial=self._offsets[choice.index]
        )
        own: list[Any] = [logprob(score.chosen) for score in scores]
        # Pieces of characters read alike, and the likeliest of them must be the one that stays.
        tops: list[Any] = [
            {as_text(c.piece): logprob(c) for c in reversed(score.top)} for score in scores
        ]
        tops = [dict(sorted(top.items(), key=lambda entry: -entry[1])) for top in tops]
        if of_prompt:
            own[0] = tops[0] = None
        return {
            "tokens": tokens,
            "token_logprobs": own,
            "top_logprobs": tops,
            "text_offset": offsets,
            "content": scores_json(of_output, choice.task.params.post_sampling_probs),
        }


async def _echoes(prompts: Sequence[Prompt], use: ModelUse) -> list[str]:
    ids = [piece for prompt in prompts for piece in prompt if isinstance(piece, bytes)]
    spelled = iter(await use.detokenize(ids) if ids else ())
    return [
        "".join(p if isinstance(p, str) else as_text(next(spelled)) for p in prompt)
        for prompt in prompts
    ]


async def completions(call: Call) -> web.StreamResponse:
    """Continue one or more prompts, in OpenAI's dialect."""
    body = await call.body(TextBody)
    served = call.model(body.model, Purpose.COMPLETION)
    if body.suffix:
        raise invalid("suffix", "it is not supported here; use /infill")
    if body.best_of > body.n:
        raise invalid("best_of", "it is not supported above n; ask for n choices with logprobs")
    if not 0 <= body.logprobs <= MAX_PROBS:
        raise invalid("logprobs", f"it must be between 0 and the limit of {MAX_PROBS}")
    params, scored = await read_params(call.data, call.use), body.logprobs is not False
    prompts = read_prompts(body.prompt, "prompt", served)
    generation = Generation(
        prompts=await tokenize(prompts, "prompt", call.use, add_special=True),
        field="prompt",
        params=replace(params, n_probs=params.n_probs or int(body.logprobs)) if scored else params,
        guide=guide_for(body, served),
        guide_field=body.schema_field,
        score_output=scored,
        score_prompt=scored and body.echo,
    )
    echoes = await _echoes(prompts, call.use) if body.echo else [""] * len(prompts)
    return await generate(call, body, generation, TextRenderer(body, served, echoes))


ROUTES = (Route("POST", ("/v1/completions",), completions, (TextBody, ParamFields)),)
