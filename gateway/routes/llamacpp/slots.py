"""/slots: what each slot is doing, and saving, restoring or erasing its cache."""

import time
from dataclasses import replace
from typing import Any

from aiohttp import web

from gateway.generation.catalog import ServedModel
from gateway.generation.prompts import as_text
from gateway.http.body import ModelBody
from gateway.http.caller import Caller
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Access, Route, reply
from gateway.pool.worker import Slot, Worker
from gateway.routes.cache import erase_on_all_workers, workers_to_erase
from gateway.routes.call import Call
from gateway.routes.llamacpp.summary import settings_json
from protocol.media import spans_in
from protocol.messages import State
from protocol.model import Purpose
from protocol.params import Params
from protocol.results import Final, Result, SlotErased, SlotRestored, SlotSaved
from protocol.tasks import (
    CachedConversation,
    CacheErase,
    Completion,
    SlotErase,
    SlotRestore,
    SlotSave,
    SlotTask,
)
from protocol.tokens import TOKEN_BYTES, count


class SlotFileBody(ModelBody):
    """The body of a request to save or restore a slot."""

    filename: str


def slot_json(
    served: ServedModel, worker: Worker, slot: Slot, show_prompts: bool = False
) -> dict[str, Any]:
    """Describe a slot, without asking its worker. An idle slot shows its last task."""
    info = served.info
    job = slot.job or slot.last_job
    task = job.task if job and isinstance(job.task, Completion) else None
    params = task.params if task else served.defaults
    if task and not show_prompts:  # these may quote the prompt
        params = replace(params, grammar=served.defaults.grammar, stop=served.defaults.stop)
    n_decoded = count(job.generated) if job else 0
    n_processed = min(slot.n_prefilled, count(job.prompt)) - job.cache.n_cached if job else 0
    final = job.result if job and isinstance(job.result, Final) else None
    return {
        "id": slot.id,
        "id_task": job.task_id if job else -1,
        "worker": worker.status.worker,
        "n_ctx": info.n_ctx,
        "n_past": worker.n_cached(slot),
        "state": slot.activity,
        "speculative": info.speculates,
        "is_processing": slot.job is not None,
        "non_causal": info.purpose is not Purpose.COMPLETION,
        "n_prompt_tokens": count(job.prompt) if job else 0,
        "n_prompt_tokens_cache": job.cache.n_cached if job else 0,
        "n_prompt_tokens_processed": max(n_processed, 0),
        "params": settings_json(params, task.scales if task else served.scales, served),
        "next_token": {
            "has_next_token": slot.job is not None or job is None,
            "has_new_line": bool(job and job.has_new_line),
            "n_remain": params.n_predict - n_decoded if params.n_predict >= 0 else -1,
            "n_decoded": n_decoded,
            "stopping_word": final.stopping_word if final else "",
        },
    }


async def list_slots(call: Call) -> web.Response:
    """The slots of all of a model's workers."""
    served = await call.load_model()
    settings = call.settings
    if settings.no_slots:
        raise ApiError(501, "/slots is turned off by --no-slots")
    _ = served.info  # it raises until a worker has joined
    present = served.pool.workers.present
    slots = [(worker, slot) for worker, slot in served.pool.workers.slots if worker in present]
    any_free = any(worker.state is State.READY and not slot.job for worker, slot in slots)
    if call.http.query.get("fail_on_no_slot", "0").lower() not in ("0", "false") and not any_free:
        raise ApiError(503, "no slot available")
    is_restricted = call.service.keyring.needs_admin and not call.caller.admin
    show_prompts = settings.show_prompts and not is_restricted
    shown = [slot_json(served, worker, slot, show_prompts) for worker, slot in slots]
    for entry, (_, slot) in zip(shown, slots, strict=True):
        if is_restricted and _belongs_to_other(slot, call.caller):
            entry["params"] = {}
            entry["next_token"] |= {"stopping_word": "", "has_new_line": False}
    if show_prompts:
        jobs = [slot.job or slot.last_job for _, slot in slots]
        prompts = [job.prompt if job else b"" for job in jobs]
        for entry, text in zip(shown, await call.use.detokenize(prompts), strict=True):
            entry["prompt"] = as_text(text)
    return reply(shown)


def _belongs_to_other(slot: Slot, caller: Caller) -> bool:
    """Return whether another key asked for the completion that the slot shows."""
    job = slot.job or slot.last_job
    return bool(job and isinstance(job.task, Completion) and job.task.owner != caller.name)


async def act_on_slot(call: Call) -> web.Response:
    """With `?action=`, save a slot's cache to a file, restore it from one, or erase it."""
    action = call.http.query.get("action")
    number = call.http.match_info["id"]
    if action not in ("save", "restore", "erase"):
        raise invalid("action", "choose from save, restore and erase")
    body = ModelBody()
    if action != "erase":
        body = await call.body(SlotFileBody)
    elif call.http.body_exists:
        body = await call.body(ModelBody)
    served = await call.admit(body, Purpose.COMPLETION)
    n_slots = len(served.pool.workers.slots)
    if not (number.isdecimal() and len(number) < 9 and int(number) < n_slots):
        problem = f"there is no slot {number[:20]!a}; they run from 0 to {n_slots - 1}"
        raise invalid("id_slot", problem)
    id = int(number)
    if not isinstance(body, SlotFileBody):
        return reply({"id_slot": id, "n_erased": await _erase(call, id)})
    if not served.info.saves_slots:
        raise ApiError(501, "slot files are turned off; start the server with --slot-save-path")
    started = time.monotonic()
    if action == "save":
        figures = await _save(call, body.filename, id)
    else:
        figures = await _restore(call, body.filename, id)
    timings = {f"{action}_ms": (time.monotonic() - started) * 1000}
    return reply({"id_slot": id, "filename": body.filename, **figures, "timings": timings})


async def _erase(call: Call, id: int) -> int:
    """Empty the slot, erase its conversation from all caches, and return the slot's tokens."""
    pool = call.use.served.pool
    workers_to_erase(pool)  # so that a refusal leaves the slot as it is
    erased = await _run_task(call, SlotErase(), id)
    assert isinstance(erased, SlotErased)
    conversations = [erased.conversation] if erased.conversation else []
    # The slot may have lost its last prompt already, to the tiers or to a context shift.
    _, slot = pool.workers.slots[id]
    task = slot.last_job.task if slot.last_job else None
    if isinstance(task, Completion):
        conversations.append(CachedConversation(task.tokens, task.scales, task.salt))
    if conversations:
        await erase_on_all_workers(call, CacheErase(only=tuple(conversations)))
    return erased.n_tokens


async def _save(call: Call, filename: str, slot: int) -> dict[str, int]:
    saved = await _run_task(call, SlotSave(filename=filename), slot)
    assert isinstance(saved, SlotSaved)
    return {"n_saved": saved.n_tokens, "n_written": saved.n_bytes}


async def _restore(call: Call, filename: str, slot: int) -> dict[str, int]:
    found = await _run_task(
        call, SlotRestore(filename=filename, salt_prefix=call.caller.salt("")), slot
    )
    assert isinstance(found, SlotRestored)
    # A file has no images or sounds, so only the text before the first can be computed again.
    n_text = next((start for start, _ in spans_in(found.tokens)), count(found.tokens))
    if not found.cached and n_text:
        prefill = Completion(
            tokens=found.tokens[: n_text * TOKEN_BYTES],
            params=Params(n_predict=0),
            scales=found.scales,
            salt=found.salt,
        )
        await _run_task(call, prefill, slot)
    return {"n_restored": count(found.tokens), "n_read": found.n_bytes}


async def _run_task(call: Call, task: SlotTask, slot: int) -> Result:
    with call.use.submit([task], slot) as request:
        [result] = await request.results()
    return result


ROUTES = (
    Route("GET", ("/slots",), list_slots, access=Access.READ),
    Route("POST", ("/slots/{id}",), act_on_slot, (SlotFileBody,), Access.ADMIN),
)
