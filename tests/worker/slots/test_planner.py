from types import SimpleNamespace

from tests.engines import shared_cache_spec
from tests.worker.slots.test_scheduler import sizes, slot
from worker.slots.planner import Planner
from worker.slots.slot import Phase


def plans(slots, n):
    """On one thread, where a pause of the streams is worth 128 prompt tokens."""
    engine = SimpleNamespace(n_batch=512, n_ubatch=512, n_outputs=8, warm_up=lambda: 0.012)
    engine.cache = SimpleNamespace(window=0)
    planner = Planner(slots, engine, shared_cache_spec("", len(slots), 4096), None)
    planner._pace.token_seconds = 0.001
    for _ in range(n):
        made = sizes(planner.plan(dict.fromkeys(slots)))
        prefilled = [slots[id] for id in made if slots[id].phase is Phase.PREFILL]
        planner.record(0.001 * sum(made.values()) if prefilled else 0.012)
        for each in prefilled:
            each.consume(made[each.id])
            if not each.pending:
                each.phase = Phase.DECODE
                each.pending.append(0)
        yield made


def test_a_long_prompt_and_a_stream_take_turns():
    slots = [slot(0, Phase.DECODE), slot(1, Phase.PREFILL, 270)]
    assert list(plans(slots, 5)) == [{1: 128}, {0: 1}, {1: 128}, {0: 1}, {0: 1, 1: 14}]


def test_each_prompt_gets_its_first_token_without_waiting_for_the_next():
    slots = [slot(0, Phase.DECODE), *(slot(id, Phase.PREFILL, 64) for id in (1, 2, 3))]
    assert list(plans(slots, 4)) == [{1: 64}, {2: 64}, {0: 1, 1: 1, 2: 1}, {3: 64}]
