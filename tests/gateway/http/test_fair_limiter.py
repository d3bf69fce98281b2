"""Work beside the event loop: who passes whom, and what becomes of work that is abandoned."""

import asyncio
import threading
from functools import partial

from gateway.chat import template
from gateway.http.fair_limiter import FairLimiter, FairThreadPool


async def test_a_caller_with_much_work_does_not_put_another_at_the_back():
    lane, order = FairLimiter(2), []

    def work(caller):
        order.append(caller)
        return asyncio.create_task(asyncio.sleep(0))

    await asyncio.gather(*[lane.run(caller, partial(work, caller)) for caller in "aaaabbbbc"])
    assert order[:3] == ["a", "b", "c"]


async def test_small_work_and_another_callers_pass_large_work_and_what_is_left_never_starts():
    threads, release, started = FairThreadPool(10), threading.Event(), []

    def hold():
        started.append(True)
        release.wait()

    first, *others = [asyncio.create_task(threads.run("a", 99, hold)) for _ in range(9)]
    try:
        assert await threads.run("a", 1, lambda: "small") == "small"
        assert await asyncio.create_task(threads.run("b", 99, lambda: "other")) == "other"
        for task in others:
            task.cancel()
    finally:
        release.set()
    await asyncio.wait([first, *others])
    assert started == [True]


async def test_a_template_stops_when_its_caller_leaves():
    begun, left, turns = threading.Event(), threading.Event(), []

    def turn():
        turns.append(True)
        begun.set()
        left.wait()

    slow = template.Template("{% for i in range(1000) %}{{ turn() }}{% endfor %}")
    threads = FairThreadPool()
    task = asyncio.create_task(threads.run("a", 1, lambda: slow.render({"turn": turn})))
    await asyncio.to_thread(begun.wait)
    task.cancel()
    await asyncio.wait([task])
    left.set()
    assert await threads.run("a", 1, lambda: len(turns)) == 1
