"""Have a gateway on another host drain one of this host's workers."""

import asyncio

import zmq.asyncio

from protocol.codec import BadFrame, decode_to_worker, encode
from protocol.launch.spec import GatewayAddress
from protocol.messages import Drain, Draining
from worker.link import set_options

_POLL_SECONDS = 0.1
_SILENCE_SECONDS = 5  # then the gateway is down, or has moved the worker's tasks elsewhere


async def drain_worker(route: GatewayAddress, pid: int) -> None:
    """Return when the worker has no tasks, or has had the gateway's --drain-timeout."""
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as gateway:
        set_options(gateway, route)
        gateway.connect(route.endpoint)
        while await _is_busy(gateway, Drain(route.launcher, pid)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)


async def _is_busy(gateway: zmq.asyncio.Socket, request: Drain) -> bool:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            await gateway.send(encode(request))
            return decode_to_worker(await gateway.recv()) == Draining(done=False)
    except (TimeoutError, BadFrame):
        return False
