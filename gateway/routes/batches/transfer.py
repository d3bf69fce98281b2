"""Moves large content between a client and the store, one part at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from sqlalchemy import Connection

from gateway.http.body import UNREADABLE_BODY
from gateway.http.errors import ApiError
from gateway.routes.call import Call
from gateway.store import files
from gateway.store.errors import StoreError
from gateway.store.store import Store

_FORM_BYTES = 2**16  # that a body may have beside its content


@asynccontextmanager
async def staging(
    call: Call, ids: Sequence[str], stage: Callable[[Connection], None]
) -> AsyncIterator[None]:
    """Stage these objects. If the block fails or its client leaves, delete them again."""
    store = call.service.store
    await call.claim.grow(2 * files.PART_BYTES)
    try:
        await store.write(stage)
        yield
    except BaseException:
        await asyncio.shield(_discard(store, ids))
        raise


async def _discard(store: Store, ids: Sequence[str]) -> None:
    with suppress(StoreError):  # then a timer deletes them
        await store.erase(partial(files.discard_staged, ids=ids))


async def check_announced_size(call: Call, max_bytes: int) -> None:
    """Refuse a body by its Content-Length, before any of it is read."""
    n_bytes = max((call.http.content_length or 0) - _FORM_BYTES, 0)
    _check_size(n_bytes, max_bytes)
    store_mib = call.settings.store_mib
    await call.service.store.read(partial(files.check_room, n_bytes=n_bytes, store_mib=store_mib))


async def receive_parts(
    call: Call, blocks: AsyncIterator[bytes], max_bytes: int
) -> AsyncIterator[bytes]:
    """Join a client's blocks into parts. Each part must arrive within --timeout."""
    n_bytes = 0
    while part := await _receive_part(blocks, call.settings.client_timeout):
        n_bytes += len(part)
        _check_size(n_bytes, max_bytes)
        yield part


async def _receive_part(blocks: AsyncIterator[bytes], seconds: float) -> bytes:
    part = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for block in blocks:
                part += block
                if len(part) >= files.PART_BYTES:
                    break
    except TimeoutError:
        problem = f"{files.PART_BYTES >> 10} KiB did not arrive within the limit of {seconds:g} s"
        raise ApiError(408, f"the upload is too slow: {problem}") from None
    except web.RequestPayloadError:
        raise ApiError(400, UNREADABLE_BODY) from None
    return bytes(part)


def _check_size(n_bytes: int, max_bytes: int) -> None:
    if n_bytes > max_bytes:
        raise ApiError(413, f"the upload is over the limit of {max_bytes >> 20} MiB")


async def read_content(store: Store, id: str, n_bytes: int) -> AsyncIterator[bytes]:
    """Yield an object's content, which has this size. Raise a 404 if it is deleted meanwhile."""
    after = 0
    while n_bytes > 0:
        parts = await store.read(partial(files.read_parts, id=id, after=after))
        if not parts:
            raise ApiError(404, f"{id} was deleted while it was being read")
        after = parts[-1].number
        block = b"".join(part.data for part in parts)
        n_bytes -= len(block)
        yield block


async def send_content(call: Call, id: str, n_bytes: int) -> web.StreamResponse:
    """Stream an object's content. After an error the connection ends short of its length."""
    response = web.StreamResponse(headers={"X-Content-Type-Options": "nosniff"})
    response.content_type = "application/octet-stream"
    response.content_length = n_bytes
    await response.prepare(call.http)
    if call.http.method == "HEAD":
        return response
    try:
        async for block in read_content(call.service.store, id, n_bytes):
            async with asyncio.timeout(call.settings.client_timeout):
                await response.write(block)
    except ApiError as error:
        raise ConnectionResetError from error
    return response
