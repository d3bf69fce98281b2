"""The one path of every generating request: tokens in, and a dialect's rendering of events out."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from aiohttp import web
from pydantic import AliasChoices, Field, field_validator

from gateway.api import limits
from gateway.api.adapters import AdapterScale, scales_for
from gateway.api.body import ModelBody
from gateway.api.call import Call, reply
from gateway.api.choices import Choice, Delta
from gateway.api.errors import ApiError, as_api_error, invalid
from gateway.api.prompts import check_lengths
from gateway.api.service import Served
from gateway.api.stream import EventStream, event
from gateway.chat.parser import Parser
from gateway.pool.errors import BadTask
from gateway.pool.request import News, Request
from protocol.params import RANDOM_SEED, Params
from protocol.tasks import Completion
from protocol.tokens import pack


class GenerationBody(ModelBody):
    """The fields that every dialect takes."""

    stream: bool = False
    n: int = Field(1, ge=1, validation_alias=AliasChoices("n_cmpl", "n"))
    grammar: str = ""
    id_slot: int = -1
    lora: list[AdapterScale] | None = None
    cache_salt: str = Field("", max_length=256)
    sse_ping_interval: float | None = None
    timings_per_token: bool = False
    return_progress: bool = False
    preserved_tokens: list[str] = Field(default_factory=list)
    grammar_lazy: bool = False
    adaptive_target: float = -1
    image_data: list[Any] = Field(default_factory=list)

    def default_schema(self, served: Served) -> dict[str, Any] | None:
        """That of --json-schema, unless the request has a grammar of its own."""
        return None if self.grammar else served.offer.presentation.json_schema

    @field_validator("image_data")
    @classmethod
    def _no_images(cls, images: list[Any]) -> list[Any]:
        if images:
            raise ValueError("image input is not supported; this server reads only text")
        return images

    @field_validator("n")
    @classmethod
    def _few_enough(cls, n: int) -> int:
        if n > limits.CHOICES:
            raise ValueError(f"the limit is {limits.CHOICES} choices")
        return n

    @field_validator("grammar_lazy")
    @classmethod
    def _not_lazy(cls, lazy: bool) -> bool:
        if lazy:
            raise ValueError(
                "lazy grammars are not supported; for tool calls, send tools in a chat"
            )
        return lazy

    @field_validator("adaptive_target")
    @classmethod
    def _not_adaptive(cls, target: float) -> float:
        if target >= 0:
            raise ValueError("the adaptive-p sampler is not supported; leave this negative")
        return target


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """What to generate, in no dialect."""

    prompts: Sequence[bytes]
    field: str  # the one that the prompts came from
    params: Params
    guide: str = ""
    guide_field: str = "json_schema"
    guide_is_open: bool = False  # whether it lets free text go on for ever
    keep_tokens: tuple[int, ...] = ()
    parser: Callable[[], Parser] = Parser
    score_output: bool = False
    score_prompt: bool = False
    slot_is_hint: bool = False


class Renderer(ABC):
    """A dialect's replies. A stream is its opening, its deltas, and its closing or its failure."""

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Any: ...

    @abstractmethod
    def delta(self, choice: Choice, delta: Delta) -> bytes: ...

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def failure(self, error: ApiError) -> bytes:
        return event(error.as_openai())


async def generate(
    call: Call, body: GenerationBody, generation: Generation, renderer: Renderer
) -> web.StreamResponse:
    assert call.served
    served = call.served
    check_lengths(generation.prompts, generation.field, served, room_after=1)
    if generation.guide and not body.grammar:  # the request's schema replaces --grammar
        generation = replace(generation, params=replace(generation.params, grammar=""))
    await _check_grammar(generation, served)
    tasks, pin = _tasks(body, generation, served), _pin(body.id_slot, generation, served)
    with call.submit(tasks, pin, pin_is_hint=generation.slot_is_hint) as request:
        choices = [Choice(job, generation.parser()) for job in request.jobs]
        if body.stream:
            return await _stream(call, body, request, choices, renderer)
        while not request.finished:
            for news in await request.read():
                choices[news.job.index].take(news)
    return reply(renderer.whole(choices))


async def _stream(
    call: Call, body: GenerationBody, request: Request, choices: list[Choice], renderer: Renderer
) -> web.StreamResponse:
    settings = call.service.settings
    interval = settings.ping_interval if body.sse_ping_interval is None else body.sse_ping_interval

    def render(batch: list[News]) -> bytes:
        data = b""
        for news in batch:
            choice = choices[news.job.index]
            data += renderer.delta(choice, choice.take(news))
        return data + renderer.closing(choices) if request.n_ended == len(choices) else data

    stream = EventStream(call.http, request, render, interval, settings.client_timeout)
    try:
        await stream.follow(lambda: renderer.opening(choices))
    except ConnectionError:
        raise
    except Exception as cause:
        if not stream.response.prepared:
            raise
        call.error = as_api_error(cause)
        await stream.write(renderer.failure(call.error))
    finally:
        stream.close()
    return stream.response


async def _check_grammar(generation: Generation, served: Served) -> None:
    grammar, guide = generation.params.grammar, generation.guide
    if not grammar and not guide:
        return
    field = generation.guide_field if guide else "grammar"
    if grammar and guide:
        raise invalid("grammar", f"it cannot be combined with {field}")
    if guide and not generation.guide_is_open and generation.params.ignore_eos:
        raise invalid("ignore_eos", f"it cannot be combined with {field}")
    if len((grammar or guide).encode()) > limits.GRAMMAR_BYTES:
        raise invalid(field, f"its grammar is over the limit of {limits.GRAMMAR_BYTES} bytes")
    try:
        await served.pool.tokenizer.check_grammar(grammar, guide)
    except BadTask as error:
        raise invalid(field, str(error)) from None


def _tasks(body: GenerationBody, generation: Generation, served: Served) -> list[Completion]:
    if len(generation.prompts) * body.n > limits.TASKS:
        raise invalid("n", f"prompts times choices is over the limit of {limits.TASKS}")
    keep = list(generation.keep_tokens)
    if spellings := set(body.preserved_tokens):
        keep += [token.id for token in served.info.vocabulary.special if token.text in spellings]
    scales, tasks = scales_for(body.lora, served), list[Completion]()
    for tokens in generation.prompts:
        params = generation.params
        if params.seed in (-1, RANDOM_SEED):
            params = replace(params, seed=secrets.randbelow(RANDOM_SEED))
        for choice in range(body.n):
            task = Completion(
                index=len(tasks),
                choice=choice,
                tokens=tokens,
                params=params,
                guide=generation.guide,
                keep_tokens=pack(keep),
                scales=scales,
                salt=body.cache_salt,
                score_output=generation.score_output or params.n_probs > 0,
                score_prompt=generation.score_prompt,
            )
            tasks.append(task)
    return tasks


def _pin(id_slot: int, generation: Generation, served: Served) -> int | None:
    n_slots = len(served.pool.slots)
    if id_slot >= n_slots and not generation.slot_is_hint:
        raise invalid("id_slot", f"there is no slot {id_slot}; they run from 0 to {n_slots - 1}")
    return id_slot if 0 <= id_slot < n_slots else None
