"""`Generation`, which says what to generate, and `start`, which queues it as a `Run`."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from gateway.chat.parser import Parser
from gateway.chat.schemas_to_check import ReplySchemas
from gateway.generation.adapters import resolve_scales
from gateway.generation.body import GenerationBody
from gateway.generation.catalog import ServedModel
from gateway.generation.checking import SchemaChecker
from gateway.generation.choices import Choice
from gateway.generation.coverage import Coverage
from gateway.generation.prediction import tokenize_prediction
from gateway.generation.prompts import check_lengths
from gateway.generation.run import OnFinish, Run
from gateway.generation.use import ModelUse
from gateway.generation.vllm_fields import token_rules
from gateway.http import limits
from gateway.http.errors import invalid
from gateway.pool.errors import BadTask
from protocol.params import RANDOM_SEED, Params
from protocol.tasks import Completion, ReasoningMarkers, TokenRules
from protocol.tokens import pack


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """What to generate, in no dialect."""

    prompts: Sequence[bytes]
    field: str  # the request field that the prompts came from, for errors
    params: Params
    guide: str = ""  # a grammar for llguidance; `params.grammar` is one in GBNF
    guide_field: str = "json_schema"
    guide_is_open: bool = False  # whether it lets free text go on for ever
    keep_tokens: tuple[int, ...] = ()  # special tokens whose text stays in the output
    thought: ReasoningMarkers | None = None
    parser: Callable[[], Parser] = Parser
    schemas: ReplySchemas | None = None  # to check a finished reply against
    score_output: bool = False
    score_prompt: bool = False
    slot_is_hint: bool = False  # whether another slot than `id_slot` will do
    on_finish: OnFinish | None = None  # awaited before the run's reader gets its end


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """How far the one choice of a run had got on another server."""

    task: Completion  # with its `resume`
    fingerprint: str  # of the weights
    n_cached: int
    prompt_seconds: float
    decode_seconds: float


def fit_prompts(generation: Generation, body: GenerationBody, served: ServedModel) -> Generation:
    """Cut the prompts if the request asks for that, and refuse those that do not fit."""
    n_predict = generation.params.n_predict
    prompts = [body.cut_prompt(tokens, served.info, n_predict) for tokens in generation.prompts]
    check_lengths(prompts, generation.field, served, room_after=1)
    return replace(generation, prompts=prompts)


async def start(use: ModelUse, body: GenerationBody, generation: Generation) -> Run:
    """Check a generation, and queue its jobs. The run takes over `use`, and must be closed."""
    served = use.served
    generation = fit_prompts(generation, body, served)
    if generation.guide and not body.grammar:  # the request's schema replaces --grammar
        generation = replace(generation, params=replace(generation.params, grammar=""))
    await _check_grammar(generation, use)
    prediction = await tokenize_prediction(body.prediction, generation.params.n_predict, use)
    rules = await token_rules(body, generation.params.n_predict, use)
    tasks = _make_tasks(body, generation, use, prediction, rules)
    return _submit(use, generation, tasks, _pinned_slot(body.id_slot, generation, served))


def resume(use: ModelUse, generation: Generation, checkpoint: Checkpoint) -> Run:
    """Queue the rest of a run, as `start` does. `Run.replay` gives it its earlier text."""
    task = replace(checkpoint.task, owner=use.caller.name, score_output=False)
    run = _submit(use, generation, [task], None)
    job = run.choices[0].job
    job.resume.fingerprint = checkpoint.fingerprint
    job.cache.n_cached = checkpoint.n_cached
    job.timings.prompt_seconds = checkpoint.prompt_seconds
    job.timings.last_token_at = time.monotonic()
    job.timings.first_token_at = job.timings.last_token_at - checkpoint.decode_seconds
    return run


def _submit(
    use: ModelUse, generation: Generation, tasks: Sequence[Completion], pin: int | None
) -> Run:
    served = use.served
    checker = None
    if generation.schemas and served.config.chat_settings.checks_schemas:
        checker = SchemaChecker(generation.schemas, use)
    with use.hand_over() as resources:
        submitted = use.submit(tasks, pin, pin_is_hint=generation.slot_is_hint)
        submission = resources.enter_context(ExitStack())
        request = submission.enter_context(submitted)
        coverages = _make_coverages(tasks, generation, served)
        choices = [Choice(job, generation.parser(), coverages[job.index]) for job in request.jobs]
        use.choices = choices
        return Run(request, choices, checker, submission, resources.pop_all(), generation.on_finish)


def _make_coverages(
    tasks: Sequence[Completion], generation: Generation, served: ServedModel
) -> Sequence[Coverage | None]:
    if not any(task.score_output for task in tasks):
        return [None] * len(tasks)
    control = {token.id for token in served.info.vocabulary.special if token.control}
    return [Coverage(generation.parser(), control) for _ in tasks]


async def _check_grammar(generation: Generation, use: ModelUse) -> None:
    grammar, guide = generation.params.grammar, generation.guide
    if not grammar and not guide:
        return
    field = generation.guide_field if guide else "grammar"
    if grammar and guide:
        raise invalid("grammar", f"it cannot be combined with {field}")
    if guide and not generation.guide_is_open and generation.params.ignore_eos:
        raise invalid("ignore_eos", f"it cannot be combined with {field}")
    try:
        await use.check_grammar(grammar, guide)
    except BadTask as error:
        raise invalid(field, str(error)) from None


def _make_tasks(
    body: GenerationBody,
    generation: Generation,
    use: ModelUse,
    prediction: bytes,
    rules: TokenRules | None,
) -> list[Completion]:
    served = use.served
    if len(generation.prompts) * body.n > limits.TASKS:
        raise invalid("n", f"prompts times choices is over the limit of {limits.TASKS}")
    keep = list(generation.keep_tokens)
    if preserved := set(body.preserved_tokens):
        keep += [token.id for token in served.info.vocabulary.special if token.text in preserved]
    if not body.skip_special_tokens:
        keep += [token.id for token in served.info.vocabulary.special if not token.ends_generation]
    scales = resolve_scales(body.lora, served)
    tasks: list[Completion] = []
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
                salt=use.caller.salt(body.salt),
                score_output=generation.score_output or params.n_probs > 0,
                score_prompt=generation.score_prompt,
                thought=generation.thought if params.stop else None,
                owner=use.caller.name,
                prediction=prediction,
                rules=rules,
            )
            tasks.append(task)
    return tasks


def _pinned_slot(id_slot: int, generation: Generation, served: ServedModel) -> int | None:
    n_slots = len(served.pool.workers.slots)
    if id_slot >= n_slots and not generation.slot_is_hint:
        raise invalid("id_slot", f"there is no slot {id_slot}; they run from 0 to {n_slots - 1}")
    return id_slot if 0 <= id_slot < n_slots else None
