"""Goes on with a background response from its last stored token."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import orjson

from gateway.generation.generate import Checkpoint, resume, start
from gateway.generation.run import Run
from gateway.generation.use import ModelUse
from gateway.http.body import run_json_work, validate
from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.routes.call import Service
from gateway.routes.detached import DetachedCall
from gateway.routes.openai.responses.build import build_response
from gateway.routes.openai.responses.ending import item_events
from gateway.routes.openai.responses.held import HeldResponse, HoldLost, template_digest
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.openai.responses.step_writer import until_store_answers
from gateway.store import background
from gateway.store.background import Start, Step
from protocol.codec import decode
from protocol.model import Purpose
from protocol.tasks import Completion, Resume


async def resume_response(service: Service, held: HeldResponse, caller: Caller, model: str) -> None:
    """Generate the rest of a response that this node has claimed. Raise ApiError or HoldLost."""
    load = partial(background.load, id=held.hold.id)
    saved = await until_store_answers(partial(service.store.read, load))
    if saved is None:
        raise HoldLost
    held.note_stored(saved.steps)
    n_bytes = len(saved.request)
    fields, envelope = await run_json_work(
        caller.name, n_bytes, lambda: (orjson.loads(saved.request), orjson.loads(saved.body))
    )

    async def generate(use: ModelUse) -> None:
        await use.claim.grow(3 * n_bytes)
        body = await use.offload(partial(validate, ResponsesBody, fields))
        generation, renderer = await build_response(body, fields, use, envelope=envelope)
        if saved.start:
            checkpoint = await use.offload(partial(_read_checkpoint, saved.start, saved.steps))
            _check_model(saved.start, use)
            if not use.media.has_files_of(checkpoint.task.tokens):
                raise _changed_error("a file that the request names, or the projector, was")
            run = resume(use, generation, checkpoint)
        else:
            run = await start(use, body, generation)
        with closing(run), held.counting(use):
            n_replayed = sum(len(step.events) for step in saved.steps)
            replay = partial(_replay, saved.steps, run, renderer)
            await run_json_work(caller.name, n_replayed, replay)
            await held.follow(run, renderer, use.served)

    call = DetachedCall(service, caller, "/v1/responses", fields, n_bytes)
    await call.run(model, Purpose.COMPLETION, generate)


def _check_model(start: Start, use: ModelUse) -> None:
    weights, _, template = start.fingerprint.partition(" ")
    workers = use.served.pool.workers.connected
    if not workers:
        raise ApiError(503, "no worker is ready")
    if any(worker.fingerprint != weights for worker in workers):
        raise _changed_error("the model's weights were")
    if template != template_digest(use.served):
        raise _changed_error("the chat template was")


def _changed_error(what: str) -> ApiError:
    return ApiError(409, f"{what} replaced while this reply was being written")


def _read_checkpoint(start: Start, steps: Sequence[Step]) -> Checkpoint:
    """Return the task that the response began with, so that no node's defaults change it."""
    tokens = b"".join(step.tokens for step in steps)
    n_characters = len(b"".join(step.text for step in steps).decode())
    task = replace(
        decode(Completion, start.task), resume=Resume(tokens, n_characters, steps[-1].mu)
    )
    weights = start.fingerprint.partition(" ")[0]
    return Checkpoint(task, weights, start.n_cached, start.prompt_seconds, steps[-1].decode_seconds)


def _replay(steps: Sequence[Step], run: Run, renderer: ResponseRenderer) -> None:
    """Parse and render the stored text again, which must give what the readers were sent."""
    [choice] = run.choices
    again = [renderer.delta(choice, run.replay(step.text.decode())) for step in steps]
    if _content_of(again) != _content_of([step.events for step in steps]):
        raise _changed_error("the reply's parser was")
    renderer.next_sequence = steps[-1].next_sequence


def _content_of(events: Sequence[bytes]) -> list[tuple[str, int, str | None]]:
    return [(each["type"], each["output_index"], each.get("delta")) for each in item_events(events)]
