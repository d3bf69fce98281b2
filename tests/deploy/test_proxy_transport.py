"""What HAProxy and nginx pass on, and to which node. The nodes here only say what reached them."""

import aiohttp
import pytest
from aiohttp import web

from tests.deploy.programs import wait_for_port
from tests.deploy.test_proxies import Proxy, haproxy, nginx

MIB = 2**20


async def answer(request):
    socket = web.WebSocketResponse()
    if socket.can_prepare(request):
        await socket.prepare(request)
        async for message in socket:
            await socket.send_str(message.data)
        return socket
    n_bytes = sum([len(piece) async for piece in request.content.iter_any()])
    return web.json_response({"node": request.transport.get_extra_info("sockname"), "n": n_bytes})


@pytest.fixture(params=[haproxy, nginx])
async def client(request, aiohttp_server, tmp_path):
    nodes = []
    for _ in range(2):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        nodes.append(await aiohttp_server(app))
    with Proxy(request.param, tmp_path, nodes) as proxy:
        wait_for_port(proxy, proxy.port)
        url = f"http://127.0.0.1:{proxy.port}"
        async with aiohttp.ClientSession(url, raise_for_status=True) as client:
            yield client


async def test_a_websocket_passes(client):
    async with client.ws_connect("/v1/responses") as socket:
        for turn in ("one", "two"):
            await socket.send_str(turn)
            assert await socket.receive_str() == turn


async def test_the_largest_uploads_pass(client):
    async def pieces(n_mebibytes):
        for _ in range(n_mebibytes):
            yield b"x" * MIB

    for path, n_mebibytes in (("/v1/files", 201), ("/v1/messages/batches", 256)):
        headers = {"Content-Length": str(n_mebibytes * MIB)}
        async with client.post(path, data=pieces(n_mebibytes), headers=headers) as reply:
            assert (await reply.json())["n"] == n_mebibytes * MIB


async def test_all_routes_of_a_resumable_stream_reach_one_node(client):
    async def node_of(asking):
        async with asking as reply:
            return tuple((await reply.json())["node"])

    reached = set()
    for number in range(24):
        name = f"c{number}"
        headers = {"X-Conversation-Id": f"{name}::org/m", "X-Session-Id": "same"}
        nodes = {
            await node_of(client.post("/v1/chat/completions", json={}, headers=headers)),
            await node_of(client.get(f"/v1/stream?conv_id={name}%3A%3Aorg%2Fm")),
            await node_of(client.post("/v1/streams/lookup", json={"conversation_ids": [name]})),
        }
        assert len(nodes) == 1
        reached |= nodes
    assert len(reached) == 2
