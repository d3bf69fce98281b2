"""Responses over a WebSocket, and what a key that is taken away does to one."""

import asyncio
import signal
from types import SimpleNamespace

import aiohttp
import pytest
from openresponses_types import types

from gateway.config.settings import ServerSettings
from gateway.http.app import make_app
from gateway.http.caller import Caller
from gateway.routes.call import Service
from gateway.routes.openai.responses import websocket
from gateway.routes.openai.responses.history import Unstored
from gateway.routes.openai.responses.socket_memory import SharedBudget
from tests.dying.faults import TEXT, FaultyServer
from tests.gateway.routes.responses.checks import (
    NO_THOUGHT,
    RESPONSES,
    assert_continues,
    assert_same_prompt,
    deltas,
    follow,
    key_table,
    using,
    valid_events,
)
from tests.gateway.routes.responses.test_background import begin, holding
from tests.gateway.routes.thinker import saying
from tests.server import eventually, user

CREATE = {"type": "response.create", "input": "Hi", "store": False} | NO_THOUGHT | saying(TEXT)
_ENDS = ("error", "response.completed", "response.incomplete", "response.failed")


@pytest.fixture
async def connect():
    async with aiohttp.ClientSession() as session:
        yield lambda client, **headers: session.ws_connect(
            client.url + RESPONSES, headers=client.headers | headers
        )


async def read_turn(socket, had=()):
    events = list(had)
    while not (events and events[-1]["type"] in _ENDS):
        events.append(await socket.receive_json())
    if events[-1]["type"] == "error":
        types.WebSocketErrorEvent.model_validate(events[-1])
        return events
    return valid_events(events)


async def turn(socket, **fields):
    await socket.send_json(CREATE | fields)
    last = (await read_turn(socket))[-1]
    return last.get("response", last)


async def begin_turn(socket):
    await socket.send_json(CREATE)
    return [await socket.receive_json()]


def edit_keys(server, config, text):
    before = server.log.count("applied")
    config.write_text(text)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count("applied") > before)


async def test_a_socket_remembers_its_last_response_though_nothing_is_stored(on_sqlite, connect):
    async with connect(on_sqlite) as socket, connect(on_sqlite) as other:
        warm = await turn(socket, input="Zero", generate=False)
        first = await turn(socket, previous_response_id=warm["id"])
        second = await turn(socket, input="And?", previous_response_id=first["id"], store=True)
        missing = await turn(other, previous_response_id=first["id"])
        third = await turn(other, input="So?", previous_response_id=second["id"])
    assert (warm["output"], missing["error"]["code"]) == ([], "previous_response_not_found")
    history = [user("Zero"), user("Hi"), *first["output"], user("And?"), *second["output"]]
    assert_same_prompt(on_sqlite, third, [*history, user("So?")])


async def test_a_failed_turn_drops_the_response_that_it_continued(on_sqlite, connect):
    async with connect(on_sqlite) as socket:
        id = (await turn(socket))["id"]
        assert (await turn(socket, previous_response_id=id, input="x" * 5000))["status"] == 400
        assert (await turn(socket, previous_response_id=id))["status"] == 404


async def test_bad_messages_get_errors_and_turns_run_in_order(on_sqlite, connect):
    async with connect(on_sqlite) as socket:
        for message in ("{", "[" * 200, "7", '{"type": "response.steer"}'):
            await socket.send_str(message)
            assert (await read_turn(socket))[0]["status"] == 400
        assert (await turn(socket, background=True))["error"]["param"] == "background"
        for text in ("One", "Two"):
            await socket.send_json(CREATE | saying(text))
        assert [deltas(await read_turn(socket)) for _ in range(2)] == ["One", "Two"]
    assert "WebSocket" in on_sqlite.get(RESPONSES).error(400)["message"]


async def test_an_old_socket_is_told_so_and_closed(aiohttp_client, monkeypatch):
    monkeypatch.setattr(websocket, "LIFE_SECONDS", 0)
    service = Service(ServerSettings(store="off"), SimpleNamespace(), catalog=None)
    client = await aiohttp_client(make_app(service, websocket.ROUTES))
    async with client.ws_connect(RESPONSES) as socket:
        [notice] = await read_turn(socket)
        assert notice["error"]["code"] == "websocket_connection_limit_reached"
        assert (await socket.receive()).type is aiohttp.WSMsgType.CLOSE


def test_a_keys_sockets_share_a_limit_on_what_they_remember(monkeypatch):
    monkeypatch.setattr(websocket, "_histories", SharedBudget(key_limit=10, total_limit=15))

    def remembering(name):
        call = SimpleNamespace(caller=Caller(name), service=None, http=SimpleNamespace(headers={}))
        session = websocket._Session(call, None)
        session._remember(Unstored("id", [b"123456"]))
        return session

    sessions = [remembering(name) for name in ("ann", "ann", "bob", "eve")]
    assert [bool(session._last) for session in sessions] == [True, False, True, False]
    for session in sessions:
        session._remember(None)
    assert websocket._histories.held.total() == 0


async def test_messages_that_are_still_arriving_share_a_limit(aiohttp_client, monkeypatch):
    budget = SharedBudget(key_limit=2**20, total_limit=2**20)
    monkeypatch.setattr(websocket, "_messages", budget)
    service = Service(ServerSettings(store="off"), SimpleNamespace(), catalog=None)
    client = await aiohttp_client(make_app(service, websocket.ROUTES))
    async with client.ws_connect(RESPONSES) as socket:
        for _ in range(4):  # a message that has been answered counts no longer
            await socket.send_str("x" * 2**19)
            assert (await read_turn(socket))[0]["status"] == 400
        await socket.send_str("x" * 2**21)
        assert (await read_turn(socket))[0]["status"] == 429
        assert budget.held.total() <= 2**20
        async with client.ws_connect(RESPONSES) as other:
            await other.send_str("small")
            assert (await read_turn(other))[0]["status"] == 400
        assert (await socket.receive()).data == aiohttp.WSCloseCode.TRY_AGAIN_LATER
    async with asyncio.timeout(30):
        while budget.held.total():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_codex_learns_of_a_full_context_from_a_failed_response(on_sqlite, connect):
    async with connect(on_sqlite, originator="codex_cli_rs") as socket:
        failed = await turn(socket, input="x" * 5000)
        assert (failed["status"], failed["error"]["code"]) == ("failed", "context_length_exceeded")
        assert (await turn(socket))["status"] == "completed"


async def test_a_turn_counts_as_a_request_and_closing_its_socket_cancels_it(on_sqlite, connect):
    serial = using(on_sqlite, "serial")
    async with connect(serial) as socket, connect(serial) as other:
        with holding(serial):
            await begin_turn(socket)
            assert (await turn(other))["status"] == 429
            await socket.close()
            eventually(lambda: serial.post(f"{RESPONSES}/input_tokens", input="Hi").status == 200)
    counted = using(on_sqlite, "counted")
    async with connect(counted) as socket:
        usage = [(await turn(socket))["usage"]["output_tokens"] for _ in range(2)]
    [row] = counted.get("/usage").ok["data"]
    assert (row["requests"], row["generated_tokens"]) == (2, sum(usage))


async def test_a_key_that_is_taken_away_ends_its_sockets_and_pauses_its_background_work(
    on_sqlite, config, connect
):
    leaving = using(on_sqlite, "leaving")
    keys = config.read_text()
    async with connect(leaving) as busy, connect(leaving) as idle:
        with holding(leaving):
            id, had = begin(leaving)
            reader = follow(leaving, id)
            next(reader)
            await busy.send_json(CREATE)
            eventually(lambda: len(on_sqlite.busy_slots) == 2)
            edit_keys(on_sqlite, config, keys.replace(key_table("leaving"), ""))
            last = (await read_turn(busy))[-1]  # response.failed, if the turn had begun
            assert last.get("response", last)["error"]["code"] == "invalid_api_key"
        assert (await turn(idle))["status"] == 401
        assert (await idle.receive()).type is aiohttp.WSMsgType.CLOSE
    assert list(reader)[-1]["error"]["code"] == "invalid_api_key"
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await connect(leaving)
    eventually(lambda: not on_sqlite.busy_slots)

    edit_keys(on_sqlite, config, keys.replace("secret-leaving", "secret-back"))
    assert deltas(assert_continues(using(on_sqlite, "back"), id, had)) == TEXT


async def test_another_sites_page_is_refused_and_a_drain_lets_a_turn_end(tiny_path, connect):
    with FaultyServer("-m", tiny_path, "-c", 256) as server:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await connect(server, Origin="https://page.example")
        async with connect(server) as busy, connect(server) as idle:
            with holding(server):
                had = await begin_turn(busy)
                server.process.terminate()
                eventually(lambda: server.get("/health").status == 503)
                assert (await turn(idle))["status"] == 503
                with pytest.raises(aiohttp.WSServerHandshakeError, match="503"):
                    await connect(server)
            assert deltas(await read_turn(busy, had)) == TEXT
            assert await asyncio.to_thread(server.wait) == 0
