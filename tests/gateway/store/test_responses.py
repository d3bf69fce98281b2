"""Chains of stored responses, and who may write a background response."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest
from sqlalchemy import event, update

from gateway.config.settings import ServerSettings
from gateway.http.errors import ApiError
from gateway.routes.openai.responses.node import BackgroundNode
from gateway.routes.openai.responses.step_writer import StepWriter
from gateway.store import background, nodes, objects, responses
from gateway.store.background import Hold, Start, Step, Update
from gateway.store.history import HistoryQuery, read_history
from gateway.store.items import Item
from gateway.store.responses import Origin, Snapshot
from gateway.store.upkeep import NodeLease, sweep


def add_chain(connection, length):
    for n in range(length):
        response = Snapshot(f"r{n}", "completed", b"{}", [Item("", b"-%d" % n, is_output=True)])
        origin = Origin(f"r{n - 1}" if n else None)
        responses.add(connection, "ann", response, origin, [Item("", b"%d" % n)])


def history_of(connection, id):
    return read_history(connection, HistoryQuery("ann", id, "", {}), 2**20)


def add_running(connection, id="r"):
    responses.add(connection, "ann", Snapshot(id, "queued", b"{}"), Origin(), [])
    background.add(connection, Hold(id, 0), "first", "model", b"{}", Step(0, 1, b"created"))


async def orphan_after_death(store, node_id):
    await store.write(partial(nodes.end_lease, node_id=node_id))
    [orphan] = await store.read(background.find_orphans)
    return orphan


async def test_a_long_chain_takes_no_more_queries_than_a_short_one_and_has_a_limit(
    store, monkeypatch
):
    def read(connection, id):
        queries = []
        event.listen(connection, "before_cursor_execute", lambda *_: queries.append(1))
        return history_of(connection, id).earlier, len(queries)

    monkeypatch.setattr("gateway.store.history.MAX_CHAIN", 30)
    await store.write(partial(add_chain, length=30))
    _, n_short = await store.read(partial(read, id="r0"))
    earlier, n_long = await store.read(partial(read, id="r28"))
    assert earlier == [text % n for n in range(29) for text in (b"%d", b"-%d")]
    assert n_long == n_short
    with pytest.raises(ApiError, match="chain of 30"):
        await store.read(partial(read, id="r29"))


async def test_a_chain_that_goes_on_does_not_expire_from_its_start(store):
    def age(connection):
        connection.execute(update(objects.objects).values(used_at=0))

    def go_on(connection):
        origin = history_of(connection, "r1").origin
        responses.add(connection, "ann", Snapshot("new", "completed", b"{}"), origin, [])

    for change in (partial(add_chain, length=3), age, go_on):
        await store.write(change)
    await sweep(store, ServerSettings())
    assert len((await store.read(partial(history_of, id="new"))).earlier) == 4
    with pytest.raises(ApiError):
        await store.read(partial(history_of, id="r2"))


async def test_one_node_gets_a_dead_nodes_response_and_only_its_steps_are_stored(store):
    await store.write(add_running)
    assert await store.read(background.find_orphans) == []
    orphan = await orphan_after_death(store, "first")
    claims = [partial(background.claim, orphan=orphan, node_id=f"node{n}") for n in range(6)]
    assert sorted(await asyncio.gather(*map(store.write, claims))) == [False] * 5 + [True]

    writer = StepWriter(store)
    running = asyncio.create_task(writer.run())
    assert await writer.write(Update(Hold("r", 0), Step(1, 2, b"stale"))) == orphan.hold.epoch
    for _ in range(2):  # as after a commit that was not confirmed
        assert await writer.write(Update(orphan.hold, Step(1, 2, b"valid"))) == orphan.hold.epoch
    running.cancel()
    steps = await store.read(partial(background.read_steps, id="r"))
    assert [step.events for step in steps] == [b"created", b"valid"]


async def test_the_steps_of_many_responses_share_a_transaction(store, monkeypatch):
    ids = [f"r{n}" for n in range(64)]
    await store.write(lambda connection: [add_running(connection, id) for id in ids])
    writes = []
    write = store.write
    monkeypatch.setattr(store, "write", lambda change: writes.append(change) or write(change))
    writer = StepWriter(store)
    running = asyncio.create_task(writer.run())
    for number, status in enumerate(("in_progress", "completed"), 1):
        step = Step(number, number + 1, b"a")
        output = [Item("msg", b"out", is_output=True)]
        updates = [
            Update(Hold(id, 0), step, Snapshot(id, status, id.encode(), output)) for id in ids
        ]
        epochs = await asyncio.gather(*map(writer.write, updates))
        assert (epochs, len(writes)) == ([0] * 64, number)
    running.cancel()
    bodies = await store.read(lambda c: [responses.read_body(c, id, "ann").decode() for id in ids])
    assert bodies == ids
    assert (await store.read(partial(history_of, id="r63"))).earlier == [b"out"]
    assert await store.read(partial(background.read_epochs, ids=ids)) == {}


async def test_a_poll_does_not_cancel_a_response_that_has_just_written_its_end(store, monkeypatch):
    async def write_and_poll(change, write=store.write):
        result = await write(change)
        await node._poll()
        return result

    async def finish(held):
        held.note_stored([Step(0, 1, b"created")])
        await held.write(Update(held.hold, Step(1, 2, b"end"), Snapshot("r", "completed", b"{}")))

    await store.write(add_running)
    node = BackgroundNode(SimpleNamespace(store=store, node_lease=NodeLease(store)))
    monkeypatch.setattr(store, "write", write_and_poll)
    writing = asyncio.create_task(node._writer.run())
    task = node.start(Hold("r", 0), finish)
    await asyncio.wait([task])
    writing.cancel()
    assert not task.cancelled()
    assert await store.read(partial(responses.read_status, id="r", owner="ann")) == "completed"


async def test_deaths_count_until_a_token_is_stored_and_releases_do_not(store):
    await store.write(add_running)
    for expected in (1, 2):
        orphan = await orphan_after_death(store, "first")
        assert orphan.n_crashes == expected
        assert await store.write(partial(background.claim, orphan=orphan, node_id="first"))
    progress = Update(orphan.hold, Step(1, 2, b"a"), start=Start("", 0, 0, b"t"))
    await store.write(partial(background.apply, updates=[progress]))
    await store.write(partial(background.release, holds=[orphan.hold]))
    assert [each.n_crashes for each in await store.read(background.find_orphans)] == [0]
