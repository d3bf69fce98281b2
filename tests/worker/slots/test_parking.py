import pytest

from tests.engines import shared_cache_spec
from worker.engine.engine import Engine
from worker.engine.plan import Chunk, Plan
from worker.slots.reuse import Reuse
from worker.slots.shelf import Shelf
from worker.slots.slot import Phase, Slot


@pytest.mark.parametrize(("n_chats", "n_shelved"), [(3, 0), (6, 2)])
def test_conversations_go_to_host_memory_only_beyond_the_spare_sequences(
    tiny_path, n_chats, n_shelved
):
    spec, slot, shelf = shared_cache_spec(tiny_path, 1, 1024), Slot(0, 0), Shelf(2**30)
    engine = Engine(spec, spec.path)
    reuse = Reuse([slot], engine.cache, shelf, 0, on_cpu=True)

    def n_cached(prompt):
        slot.task += 1
        slot.pending.extend(prompt)
        reuse.place([(slot, True)])
        engine.run(Plan([Chunk(0, n := slot.position, slot.pending.tolist(), 1)], ()))
        slot.consume(len(slot.pending))
        slot.phase = Phase.IDLE
        return n

    assert [n_cached([chat] * 50) for chat in range(n_chats)] == [0] * n_chats
    assert [n_cached([chat] * 60) for chat in range(n_chats)] == [50] * n_chats
    assert (len(list(shelf)), len(reuse.held())) == (n_shelved, n_chats)
