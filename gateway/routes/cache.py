"""/cache: erase a model's cached conversations from every tier."""

from aiohttp import web

from gateway.http.body import ModelBody
from gateway.http.errors import ApiError
from gateway.http.exchange import Access, Route, reply
from gateway.pool.model import ModelPool
from gateway.pool.worker import Worker
from gateway.routes.call import Call
from protocol.messages import State
from protocol.model import Purpose
from protocol.tasks import CacheErase


async def erase_cache(call: Call) -> web.Response:
    """Erase all that no running request uses, from the devices, host memory and the disk."""
    pool = (await call.admit(ModelBody(), Purpose.COMPLETION)).pool
    n_workers = await erase_on_all_workers(call, CacheErase())
    pool.history.clear()
    return reply({"success": True, "n_workers": n_workers})


async def erase_on_all_workers(call: Call, task: CacheErase) -> int:
    """Run an erasure on all of the model's ready workers, and return their number."""
    pool = call.use.served.pool
    workers = workers_to_erase(pool)
    await pool.erase(task, workers)
    for worker, slot in pool.workers.slots:
        if not (slot.job or worker.n_cached(slot)):
            slot.last_job = None
            slot.prompt = b""
    return len(workers)


def workers_to_erase(pool: ModelPool) -> list[Worker]:
    """Return the ready workers. Raise a 503 if one drains, as it hands its caches over later."""
    workers = [worker for worker in pool.workers if worker.state is State.READY]
    if not workers or any(worker.state is State.DRAINING for worker in pool.workers):
        raise ApiError(503, "the model's workers are starting or reloading; try again after that")
    return workers


ROUTES = (Route("DELETE", ("/cache",), erase_cache, access=Access.ADMIN),)
