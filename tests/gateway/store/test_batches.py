"""Files and batches in the store, on SQLite and on PostgreSQL."""

import asyncio
import json
import time
from functools import partial

import pytest
from sqlalchemy import func, select, update

from gateway.config.settings import ServerSettings
from gateway.http.errors import ApiError
from gateway.routes.batches.results import write_stopped_line
from gateway.routes.batches.transfer import read_content
from gateway.store import batches, batches_lines, files, nodes, objects
from gateway.store.batches import Batch, LineResult, Outcome, State, StopReason
from gateway.store.batches_lines import Backlog, NewLine, Room
from gateway.store.store import Store
from gateway.store.upkeep import sweep

ANNS = Backlog("ann", "m", "/v1/completions")
MIB = 2**20


def line(number, sort_key=b"", model="m", body=b"{}"):
    return NewLine(number, b'"%d"' % number, model, sort_key, body)


async def add_batch(store, lines, id="b"):
    now = time.time()
    ids = {"id": id, "output_id": f"{id}-out", "error_id": f"{id}-errors"}
    batch = Batch(**ids, endpoint="/v1/completions", created_at=now, expires_at=now + 1000)

    def add(connection):
        batches.stage(connection, batch, "ann")
        batches_lines.add(connection, id, lines)
        batches.start(connection, id, "batch", len(lines))

    await store.write(add)


async def claim(store, node, n_lines=100, n_bytes=MIB, known=(), backlog=ANNS):
    room = Room(n_lines, n_bytes)
    claimed = await store.write(lambda c: batches_lines.claim(c, node, backlog, room, known))
    return [each.number for each in claimed]


async def answer(store, node, numbers, data=None):
    results = [LineResult(n, Outcome.SUCCEEDED, data or f"{n} {node}\n".encode()) for n in numbers]
    await store.write(lambda c: batches_lines.answer(c, node, "b", results))


async def find(store):
    return await store.read(lambda c: batches.find(c, "batch", "b", "ann"))


async def content(store, id):
    file = await store.read(lambda c: files.find_file(c, id, "ann"))
    blocks = [block async for block in read_content(store, id, file.n_bytes)]
    return b"".join(blocks).decode().splitlines()


async def end_stopped(store):
    for id in await store.read(batches.find_due_to_stop):
        end_some = partial(batches_lines.end_some, batch_id=id, write_result=write_stopped_line)
        while await store.write(end_some):
            pass


async def test_lines_are_claimed_by_model_in_the_order_of_their_keys_and_within_the_room(store):
    await add_batch(store, [line(1, b"z"), line(2, b"a"), line(3, b"m", "other"), line(4, b"b")])
    await add_batch(store, [line(5), line(6)], "later")
    assert await claim(store, "one", backlog=ANNS._replace(owner="bob")) == []
    assert await claim(store, "one", backlog=ANNS._replace(endpoint="/v1/embeddings")) == []
    assert await claim(store, "one", n_bytes=3) == [2, 4]
    assert await claim(store, "two", n_lines=2) == [1, 5]
    found = await store.read(lambda c: batches_lines.find_backlogs(c, "three"))
    assert found == [ANNS._replace(model="other"), ANNS]


async def test_a_node_that_was_taken_for_dead_cannot_answer_its_old_lines(store):
    await add_batch(store, [line(1), line(2)])
    await claim(store, "slow")
    assert await claim(store, "two") == []
    await store.write(partial(nodes.end_lease, node_id="slow"))
    assert await claim(store, "two", n_lines=1) == [1]
    lost = await store.read(lambda c: batches_lines.find_lost(c, "slow", [("b", 1), ("b", 2)]))
    assert lost == {("b", 1)}
    for node, numbers in [("slow", [1, 2]), ("slow", [2]), ("two", [1]), ("two", [1])]:
        await answer(store, node, numbers)
    assert await content(store, "b-out") == ["1 two", "2 slow"]
    assert (await find(store)).n_succeeded == 2


async def test_a_node_gets_the_lines_of_a_claim_that_it_missed_and_can_give_them_back(store):
    await add_batch(store, [line(1), line(2)])
    await claim(store, "one")
    assert await claim(store, "one", known=[("b", 1)]) == [2]
    await store.write(lambda c: batches_lines.release(c, "one", ANNS))
    assert await claim(store, "two") == [1, 2]


async def test_nodes_that_race_answer_each_line_once(store, store_location):
    await add_batch(store, [line(n) for n in range(1, 101)])

    async def work(node):
        own, answered = Store(store_location), []
        while numbers := await claim(own, node, n_lines=7):
            await answer(own, node, numbers)
            answered += [f"{n} {node}" for n in numbers]
        await own.close()
        return answered

    answered = [each for lines in await asyncio.gather(*map(work, "abc")) for each in lines]
    assert sorted(await content(store, "b-out")) == sorted(answered)
    assert ((await find(store)).state, len(answered)) == (State.ENDED, 100)


@pytest.mark.parametrize("reason", [StopReason.CANCELLED, StopReason.EXPIRED])
async def test_a_batch_that_stops_keeps_its_results_and_names_the_other_lines(store, reason):
    await add_batch(store, [line(n) for n in range(1, 603)])
    await claim(store, "one", n_lines=2)
    await answer(store, "one", [1])
    if reason is StopReason.CANCELLED:
        await store.write(lambda c: batches.stop(c, "b", reason))
    else:
        await store.write(lambda c: c.execute(update(batches.batches).values(expires_at=1)))
    assert await claim(store, "two") == []
    await end_stopped(store)
    await answer(store, "one", [2])
    errors = [json.loads(each)["error"] for each in await content(store, "b-errors")]
    assert [(each["line"], each["code"]) for each in errors] == [
        (n, f"batch_{reason}") for n in range(2, 603)
    ]
    assert await content(store, "b-out") == ["1 one"]
    batch = await find(store)
    assert (batch.state, batch.stop_reason, batch.n_failed) == (State.ENDED, reason, 601)


async def test_work_under_way_counts_toward_the_size_and_is_stopped_before_it_is_lost(store):
    await add_batch(store, [line(1), line(2, body=bytes(MIB))])
    await store.read(lambda c: files.check_room(c, MIB // 2, store_mib=4))
    with pytest.raises(ApiError, match="2 MiB, half of --store-size"):
        await store.read(lambda c: files.check_room(c, MIB, store_mib=4))
    await claim(store, "one")
    await answer(store, "one", [1], b"x" * 2 * MIB)
    await sweep(store, ServerSettings(store_mib=1))
    await store.write(lambda c: batches.stop_if_store_is_full(c, store_mib=4))
    await end_stopped(store)
    assert (await find(store)).stop_reason is StopReason.STORE_FULL
    assert await store.read(files.count_pinned_bytes) == 0
    size = await store.read(lambda c: c.scalar(select(func.sum(objects.objects.c.n_bytes))))
    assert 2 * MIB < size < 2 * MIB + 2000
    assert await content(store, "b-out") == ["x" * 2 * MIB]


async def test_a_full_store_stops_no_second_batch_while_the_first_is_ending(store):
    await add_batch(store, [line(1), line(2)])
    await add_batch(store, [line(1)], "small")
    await claim(store, "one")
    await answer(store, "one", [1], b"x" * MIB)
    for _ in range(2):
        await store.write(lambda c: batches.stop_if_store_is_full(c, store_mib=1))
    assert await store.read(batches.find_due_to_stop) == ["b"]


async def test_a_batch_that_waits_for_longer_than_the_retention_is_kept(store):
    await add_batch(store, [line(1)])
    await store.write(lambda c: c.execute(update(objects.objects).values(used_at=1)))
    await store.write(batches.keep_unfinished)
    await sweep(store, ServerSettings(store_days=0.01))
    await claim(store, "one")
    await answer(store, "one", [1])
    assert await content(store, "b-out") == ["1 one"]


async def test_abandoned_uploads_and_expired_files_go_with_all_their_parts(store):
    def add(connection):
        for id in ("abandoned", "expired", "kept"):
            files.stage(connection, id, "ann")
            files.add_parts(connection, id, [files.Part(1, id.encode())])
        files.publish_file(connection, "expired", "a", "batch", -1)
        files.publish_file(connection, "kept", "a\0", "batch", 1000)

    await store.write(add)
    assert await store.write(lambda c: files.delete_overdue(c, staged_seconds=1000)) == 1
    assert await store.write(lambda c: files.delete_overdue(c, staged_seconds=-1)) == 1
    assert await store.read(lambda c: c.scalars(select(files.parts.c.data)).all()) == [b"kept"]
