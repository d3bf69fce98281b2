"""Bodies share one budget, here of 16 MiB."""

import asyncio

import pytest

from gateway.config.settings import ServerSettings
from gateway.http.body_memory import BodyMemory, Claim
from gateway.http.errors import ApiError

MIB = 2**20


@pytest.fixture
def memory():
    return BodyMemory(ServerSettings(body_memory=16))


async def asking(memory, mib, caller="a"):
    """A new claim, and the task that waits for its bytes."""
    claim = Claim(memory, caller)
    task = asyncio.create_task(claim.grow(int(mib * MIB)))
    await settle()
    return claim, task


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_one_body_may_overdraw_and_the_next_waits_for_it(memory):
    first, first_task = await asking(memory, 100)
    _, second_task = await asking(memory, 100)
    assert (first_task.done(), second_task.done()) == (True, False)
    first.release()
    await settle()
    assert second_task.done()


async def test_short_requests_and_other_callers_pass_those_that_wait(memory):
    await asking(memory, 100)
    held = [await asking(memory, 1) for _ in range(20)]
    assert sum(task.done() for _, task in held) == 13
    passing = [await asking(memory, 0.1), await asking(memory, 2, caller="b")]
    assert [task.done() for _, task in passing] == [True, True]
    for _, task in held:
        task.cancel()


async def test_bodies_that_grow_together_all_finish_within_the_budget_and_one_more(memory):
    claims, totals = [Claim(memory, "a") for _ in range(30)], []

    async def read(claim):
        for _ in range(20):
            await claim.grow(MIB)
            totals.append(sum(each.n_bytes for each in claims))
            await asyncio.sleep(0)
        claim.release()

    await asyncio.gather(*map(read, claims))
    assert 20 * MIB <= max(totals) <= (16 + 20) * MIB


async def test_too_long_a_wait_and_too_many_waiting_are_refused_by_name(memory):
    await asking(memory, 100)
    waiting = [(await asking(memory, 100))[1] for _ in range(257)]
    with pytest.raises(ApiError, match="16 MiB of --body-memory") as refusal:
        await waiting.pop()
    assert refusal.value.status == 429

    memory.settings = ServerSettings(body_memory=16, queue_timeout=0.01)
    with pytest.raises(ApiError, match="16 MiB of --body-memory") as refusal:
        await Claim(memory, "b").grow(100 * MIB)
    assert refusal.value.status == 503
    for task in waiting:
        task.cancel()
