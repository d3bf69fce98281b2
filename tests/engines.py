"""Engines on the CPU, in the test's own process."""

from protocol.messages import Status
from worker.settings.model import ModelSettings
from worker.settings.spec import Placement, Route, Sizes, Spec


def shared_cache_spec(path, n_slots, n_cells, **settings):
    status, sizes = Status("", 0, "", "CPU"), Sizes(n_slots, n_cells, n_cells, True, 512, 512, 0)
    return Spec(status, Route(""), str(path), ModelSettings(**settings), sizes, Placement())
