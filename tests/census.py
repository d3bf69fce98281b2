"""Runs slotpool with no garbage collector, and with a route that counts what requests left behind.

Usage: python census.py SLOTPOOL_COMMAND FLAGS...
"""

import gc
import runpy
import sys
from collections import Counter

from gateway.generation.choices import Choice
from gateway.generation.use import ModelUse
from gateway.http.body import Body
from gateway.http.exchange import Access, Exchange, Route, reply
from gateway.pool.request import Job
from gateway.routes import table
from gateway.routes.detached import DetachedCall

_OF_A_REQUEST = Exchange, DetachedCall, Body, ModelUse, Job, Choice


async def census(call):
    """Count the objects of other requests, by their class. A slot keeps its last job on purpose."""
    slots = [slot for model in call.service.catalog.models for _, slot in model.pool.workers.slots]
    kept = {id(call), *(id(slot.last_job) for slot in slots)}
    kinds = Counter(type(each) for each in gc.get_objects() if id(each) not in kept)
    return reply({kind.__name__: n for kind, n in kinds.items() if issubclass(kind, _OF_A_REQUEST)})


if __name__ == "__main__":
    table.ROUTES += (Route("GET", ("/census",), census, access=Access.READ),)
    gc.disable()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
