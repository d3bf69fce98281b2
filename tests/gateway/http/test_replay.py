"""Resumable streams stay within their limits, and no reader gets a wrong byte."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from gateway.http import limits
from gateway.http.replay import BLOCK_BYTES, ReplayReader
from gateway.http.sse import make_response
from gateway.http.stream_registry import StreamRegistry

BLOCK = bytes(range(256)) * (BLOCK_BYTES // 256)


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(limits, "STREAM_BYTES", 8 * BLOCK_BYTES)
    monkeypatch.setattr(limits, "KEY_STREAM_BYTES", 20 * BLOCK_BYTES)
    monkeypatch.setattr(limits, "ALL_STREAM_BYTES", 30 * BLOCK_BYTES)
    return StreamRegistry()


def add(registry, owner, id, n_blocks=0, *, finished=False):
    stream = registry.open(owner, id, lambda error: pytest.fail(error.message))
    for _ in range(n_blocks):
        stream.buffer.append(BLOCK)
    if finished:
        registry.finish(stream)
    return stream


def ids(registry, owner):
    return [stream.conversation_id for stream in registry.streams_of(owner)]


def n_kept(registry, *owners):
    buffers = [stream.buffer for owner in owners for stream in registry.streams_of(owner)]
    return sum(len(buffer.read_from(buffer.start)) for buffer in buffers)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


@pytest.fixture
async def read(registry, aiohttp_client):
    """Begins to read the stream `a` of `ann`."""

    async def handler(http):
        response = make_response()
        await ReplayReader(http, response, registry.find("ann", "a").buffer, 0).send(3600)
        return response

    app = web.Application()
    app.router.add_get("/", handler)
    client = await aiohttp_client(app)
    return lambda: client.get("/")


async def test_a_stream_keeps_its_newest_bytes_at_their_offsets(registry):
    buffer = add(registry, "ann", "a").buffer
    written = b""
    for number in range(40_000):
        written += (line := b"%d\n" % number)
        buffer.append(line)
    assert buffer.read_from(buffer.start) == written[buffer.start :]
    assert limits.STREAM_BYTES <= buffer.end - buffer.start <= buffer.size == 9 * BLOCK_BYTES


async def test_a_key_over_its_limit_loses_its_own_oldest_finished_streams(registry):
    add(registry, "bob", "oldest", 4, finished=True)
    add(registry, "ann", "running", 4)
    for id in "abcde":
        add(registry, "ann", id, 4, finished=True)
    assert (ids(registry, "ann"), ids(registry, "bob")) == ([*"cde", "running"], ["oldest"])


async def test_over_the_limit_of_all_the_key_that_holds_the_most_pays(registry):
    add(registry, "bob", "oldest", 4, finished=True)
    for id in "abcd":
        add(registry, "ann", id, 4, finished=True)
    add(registry, "cat", "new", 7)
    assert [ids(registry, owner) for owner in ("ann", "bob")] == [[*"bcd"], ["oldest"]]


async def test_running_streams_lose_old_bytes_and_go_on(registry):
    streams = [add(registry, owner, id, 8) for owner in ("ann", "bob") for id in "abcdef"]
    assert {stream.buffer.end for stream in streams} == {8 * BLOCK_BYTES}
    assert ids(registry, "ann") == ids(registry, "bob") == [*"abcdef"]
    assert n_kept(registry, "ann") <= limits.KEY_STREAM_BYTES
    assert n_kept(registry, "ann", "bob") <= registry.n_bytes <= limits.ALL_STREAM_BYTES


async def test_empty_streams_count_too(registry):
    for number in range(100):
        add(registry, "ann", str(number), finished=True)
    assert len(ids(registry, "ann")) == 20


async def test_a_finished_stream_expires_and_frees_all(registry, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_SECONDS", 0)
    add(registry, "ann", "a", 3, finished=True)
    await until(lambda: not registry.find("ann", "a"))
    assert registry.n_bytes == 0


async def test_a_replaced_stream_is_stopped_and_no_longer_counts(registry):
    errors = []
    old = registry.open("ann", "a", errors.append)
    new = add(registry, "ann", "a")
    old.buffer.append(BLOCK * 2)
    registry.finish(old)
    assert [error.status for error in errors] == [499]
    assert (registry.find("ann", "a"), registry.n_bytes) == (new, BLOCK_BYTES)


async def test_a_reader_gets_an_event_that_is_larger_than_the_buffer(registry, read):
    stream = add(registry, "ann", "a")
    reading = asyncio.ensure_future(read())
    await until(lambda: stream.buffer.readers)
    stream.buffer.append(BLOCK * 12)
    registry.finish(stream)
    assert await (await reading).read() == BLOCK * 12


async def test_a_reader_that_falls_too_far_behind_is_cut_off_and_holds_nothing_up(registry, read):
    stream = add(registry, "ann", "a", 1)
    response = await read()
    [reader] = stream.buffer.readers
    while not reader.is_stalled:
        stream.buffer.append(BLOCK)
    for _ in range(10):
        stream.buffer.append(BLOCK)
    registry.finish(stream)
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


async def test_a_dead_connection_is_dropped_once_a_newer_one_has_read_to_the_end(
    registry, read, monkeypatch
):
    for name in ("STREAM_BYTES", "KEY_STREAM_BYTES", "ALL_STREAM_BYTES"):
        monkeypatch.setattr(limits, name, 2**27)
    stream = add(registry, "ann", "a", 1)
    dead = await read()
    dead.connection.transport.pause_reading()
    for _ in range(1024):  # more than the kernel buffers
        stream.buffer.append(BLOCK)
    registry.finish(stream)
    assert len(await (await read()).read()) == stream.buffer.end
    await until(lambda: not stream.buffer.readers)


async def test_one_reader_too_many_cuts_off_the_oldest(registry, read):
    stream = add(registry, "ann", "a", 1)
    oldest, *others = [await read() for _ in range(limits.STREAM_READERS + 1)]
    stream.buffer.append(b"end")
    registry.finish(stream)
    assert {await response.read() for response in others} == {BLOCK + b"end"}
    with pytest.raises(aiohttp.ClientPayloadError):
        await oldest.read()
