"""writer.py N_STREAMS N_GROUPS EVENT_BYTES PACE --port PORT: the baseline for the gateway.

It is plain aiohttp, which writes one ready-made event again and again. Once all streams are open,
they wake in groups, as the streams of one worker do in the gateway.
"""

import asyncio
import gc
import sys
import time
from itertools import cycle

import uvloop
from aiohttp import web

from bench.client import CHAT


async def serve(n_streams: int, n_groups: int, size: int, pace: float, port: int) -> None:
    event = b"data: ".ljust(size - 2, b"x") + b"\n\n"
    steps = [asyncio.Event() for _ in range(n_groups)]
    groups = cycle(steps)
    all_open = asyncio.Barrier(n_streams + 1)

    async def stream(request: web.Request) -> web.StreamResponse:
        step = next(groups)
        response = web.StreamResponse()
        response.content_type = "text/event-stream"
        await response.prepare(request)
        await all_open.wait()
        while await step.wait():
            await response.write(event)
        return response

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post(CHAT, stream), web.get("/health", health)])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    gc.freeze()
    await all_open.wait()
    due = time.monotonic()
    for step in cycle(steps):
        due += pace / n_groups
        await asyncio.sleep(due - time.monotonic())
        step.set()
        step.clear()


if __name__ == "__main__":
    n_streams, n_groups, size, pace, _, port = sys.argv[1:]
    uvloop.run(serve(int(n_streams), int(n_groups), int(size), float(pace), int(port)))
