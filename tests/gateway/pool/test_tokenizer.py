"""What the gateway sends to a tokenizer, and when."""

import asyncio
from itertools import count

import pytest

from gateway.pool.errors import PoolError
from gateway.pool.tokenizer import Tokenizer
from protocol.results import Cancelled, Failure, Tokenized
from protocol.tasks import Cancel

LONG = "x" * 2**20


class Process:
    def __init__(self):
        self.tokenizer, self.tasks = Tokenizer(count(1)), []
        self.tokenizer.join(self)

    def send(self, orders):
        self.tasks += orders.tasks

    async def ask(self, text, caller="a"):
        asking = asyncio.create_task(self.tokenizer.tokenize([[text]], caller=caller))
        await settled()
        return asking

    async def answer(self, *results):
        self.tokenizer.receive(results)
        await settled()

    @property
    def texts(self):
        return [task.prompts[0][0][-2:] for task in self.tasks if not isinstance(task, Cancel)]


async def settled():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_a_short_text_and_another_callers_pass_a_callers_long_ones():
    process = Process()
    for text, caller in [(LONG + "a1", "a"), (LONG + "a2", "a"), (LONG + "b1", "b"), ("hi", "a")]:
        await process.ask(text, caller)
    assert process.texts == ["a1", "b1", "hi"]
    await process.answer(Tokenized(process.tasks[0].id, (b"",)))
    assert process.texts[3:] == ["a2"]


@pytest.mark.parametrize(
    "answers",
    [lambda id: [Cancelled(id)], lambda id: [Tokenized(id, (b"",)), Failure(id, "no", True)]],
    ids=["cancelled", "answered meanwhile"],
)
async def test_the_texts_of_callers_that_left_are_cancelled_or_never_sent(answers):
    process = Process()
    for asking in [await process.ask(LONG) for _ in range(15)]:
        asking.cancel()
    staying = await process.ask(LONG + "ok")
    begun, cancel = process.tasks
    assert cancel == Cancel(begun.id)
    await process.answer(*answers(begun.id))
    assert process.texts == ["xx", "ok"]
    await process.answer(Tokenized(process.tasks[-1].id, (b"1234",)))
    assert await staying == [b"1234"]


async def test_a_long_text_is_not_blamed_for_the_short_one_that_kills_the_tokenizer():
    process = Process()
    innocent, poison = await process.ask(LONG), await process.ask("hemlock")
    while not poison.done():
        process.tokenizer.lose(process, expected=False)
        process.tokenizer.join(process)
        await settled()
    assert isinstance(poison.exception(), PoolError)
    await process.answer(Tokenized(process.tasks[0].id, (b"1234",)))
    assert await innocent == [b"1234"]
