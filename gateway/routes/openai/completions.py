"""/v1/completions: OpenAI's text completions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from aiohttp import web
from pydantic import Field

from gateway.generation.catalog import ServedModel
from gateway.generation.choices import Choice, Delta, text_of
from gateway.generation.generate import Generation
from gateway.generation.guides import add_guide
from gateway.generation.params import ParamFields, read_params
from gateway.generation.prompts import Prompt, as_text, read_prompts, tokenize
from gateway.generation.scores import StoredScore, load_scores, logprob, scores_json
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.errors import invalid
from gateway.http.exchange import Route
from gateway.http.fragments import serialize_fragment
from gateway.routes.call import Call
from gateway.routes.openai.chunks import ChunkRenderer, OpenAiBody, Part
from gateway.routes.openai.suffix import fill_in_prompts
from gateway.routes.respond import admit_and_respond
from protocol.params import MAX_PROBS
from protocol.results import Score
from protocol.tokens import count


class TextBody(OpenAiBody):
    """The body of /v1/completions."""

    prompt: Any
    echo: bool = False
    logprobs: bool | int = Field(False, description="how many alternatives to score")
    suffix: str = ""
    best_of: int = 1
    add_special_tokens: bool = True


class TextRenderer(ChunkRenderer):
    """Writes the choices of a text completion. `echoes` has each prompt's text to put first."""

    def __init__(self, body: TextBody, served: ServedModel, echoes: Sequence[str]) -> None:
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
        output = delta.output
        text = text_of(delta.events)
        something = text or output.scores or output.prompt_scores
        return [self._part(choice, text, output.prompt_scores, output.scores)] if something else []

    def empty_part(self, choice: Choice) -> Part:
        return self._part(choice, "", (), ())

    def _part(
        self,
        choice: Choice,
        text: str,
        of_prompt: Sequence[StoredScore],
        of_output: Sequence[StoredScore],
    ) -> Part:
        logprobs = self._logprobs(choice, of_prompt, of_output) if of_prompt or of_output else None
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(
        self, choice: Choice, of_prompt: Sequence[StoredScore], of_output: Sequence[StoredScore]
    ) -> dict[str, Any]:
        """Return `logprobs` with OpenAI's columns, and beside them llama-server's `content`."""
        tokens: list[str] = []
        logprobs: list[Any] = []
        tops: list[Any] = []
        for score in load_scores([*of_prompt, *of_output]):
            tokens.append(as_text(score.chosen.piece))
            logprobs.append(logprob(score.chosen))
            tops.append(serialize_fragment(_alternatives(score)))
        *offsets, end = accumulate(map(len, tokens), initial=self._offsets[choice.index])
        self._offsets[choice.index] = end
        if of_prompt:
            logprobs[0] = tops[0] = None
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
            "content": scores_json(of_output, choice.task.params.post_sampling_probs),
        }


def _alternatives(score: Score) -> dict[str, float]:
    """Return the log-probabilities by text. Of tokens that read alike, the likeliest stays."""
    top = {as_text(each.piece): logprob(each) for each in reversed(score.top)}
    return dict(sorted(top.items(), key=lambda entry: -entry[1]))


def _check_echo(generation: Generation, n_choices: int) -> None:
    n = sum(map(count, generation.prompts)) * n_choices * generation.params.n_probs
    if generation.score_prompt and n > limits.PROMPT_SCORES:
        problem = f"with echo it asks for {n} scores, over the limit of {limits.PROMPT_SCORES}"
        raise invalid("logprobs", problem)


async def _echo_texts(prompts: Sequence[Prompt], use: ModelUse) -> list[str]:
    ids = [piece for prompt in prompts for piece in prompt if isinstance(piece, bytes)]
    texts = iter(await use.detokenize(ids) if ids else ())
    return [
        "".join(p if isinstance(p, str) else as_text(next(texts)) for p in prompt)
        for prompt in prompts
    ]


async def build_text_completion(
    body: TextBody, fields: dict[str, Any], use: ModelUse
) -> tuple[Generation, TextRenderer]:
    """Return what to generate for a text completion, and how to write its reply."""
    served = use.served
    if body.suffix and body.echo and body.logprobs is not False:
        raise invalid("suffix", "it cannot be combined with echo and logprobs together")
    if body.best_of > body.n:
        raise invalid("best_of", "it is not supported above n; ask for n choices with logprobs")
    if not 0 <= body.logprobs <= MAX_PROBS:
        raise invalid("logprobs", f"it must be between 0 and the limit of {MAX_PROBS}")
    params = await read_params(fields, use)
    scored = body.logprobs is not False
    prompts = await use.offload(lambda: read_prompts(body.prompt, "prompt", use))
    if body.suffix:
        tokens = await fill_in_prompts(prompts, body.suffix, body, params.n_predict, use)
    else:
        uncut = await tokenize(prompts, "prompt", use, add_special=body.add_special_tokens)
        tokens = [body.cut_prompt(whole, served.info, params.n_predict) for whole in uncut]
        prompts = [  # a prompt that was cut is echoed from its tokens
            prompt if kept == whole else [kept]
            for prompt, whole, kept in zip(prompts, uncut, tokens, strict=True)
        ]
    generation = Generation(
        prompts=tokens,
        field="prompt",
        params=replace(params, n_probs=params.n_probs or int(body.logprobs)) if scored else params,
        score_output=scored,
        score_prompt=scored and body.echo,
    )
    constraint = await use.offload(lambda: body.constraint(served))
    generation = await add_guide(generation, constraint, use)
    if use.media.has_files and body.echo:
        raise invalid("echo", "a prompt with images or audio cannot be echoed")
    _check_echo(generation, body.n)
    echoes = await _echo_texts(prompts, use) if body.echo else [""] * len(prompts)
    return generation, TextRenderer(body, served, echoes)


async def completions(call: Call) -> web.StreamResponse:
    """Continue one or more prompts, in OpenAI's dialect."""
    body = await call.body(TextBody)
    return await admit_and_respond(call, body, build_text_completion)


ROUTES = (Route("POST", ("/v1/completions",), completions, (TextBody, ParamFields)),)
