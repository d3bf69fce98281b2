"""An order to end the reasoning reaches a job wherever it is, and never a worker too old."""

from types import SimpleNamespace

import pytest

from gateway.generation.reasoning_control import ControlledChats, ControlRefused
from gateway.http.caller import Caller
from protocol.tasks import ReasoningEnd, ReasoningMarkers
from tests.gateway.pool.scripted import ScriptedPool

ENDING = ReasoningEnd(ReasoningMarkers("<think>", ("</think>",), True), "", "</think>")


def end_reasoning(scripted, request):
    chats = ControlledChats()
    served = SimpleNamespace(pool=scripted.pool)
    use = SimpleNamespace(caller=Caller("ann"), served=served, jobs=request.jobs)
    with chats.register("chat", use, ENDING):
        chats.end_reasoning("ann", "chat")


def test_paused_choices_take_the_order_to_their_next_slots():
    scripted = ScriptedPool(1)
    [worker] = scripted.workers
    request = scripted.submit(n_tasks=2, n_predict=9)
    worker.step()
    worker.die(expected=True)
    end_reasoning(scripted, request)
    worker.join()
    worker.step()
    assert [task.reasoning_end.position for task in worker.tasks.values()] == [1, 1]


def test_a_worker_of_the_last_release_is_sent_nothing():
    scripted = ScriptedPool(1)
    request = scripted.submit()
    scripted.workers[0].member.features = ()
    with pytest.raises(ControlRefused, match="too old"):
        end_reasoning(scripted, request)
    assert request.jobs[0].task.reasoning_end is None
