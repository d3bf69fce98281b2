"""A reply goes on after a reload or a lost connection, and Stop ends it on the server."""

import re

import pytest
from playwright.sync_api import expect

from tests.deploy.console.relay import Relay
from tests.deploy.console.steps import (
    ADMIN_KEY,
    KEY,
    STORY,
    WORDS,
    Requests,
    after_polls,
    answering,
    begin,
    button,
    card,
    ended,
    enter_key,
    field,
    open_chat,
    reload,
    say,
    show,
    sign_in,
    wait_for_growth,
)
from tests.dying.hosts import gateway, host, make_keys, new_door
from tests.server import eventually, user

N_BYTES_READ = "import('./console/chat/turns.js').then(({ turns }) => turns.all()[0].offset)"
SLEEP_A_MINUTE = "() => { const now = Date.now; Date.now = () => now() + 60_000; }"


@pytest.fixture
def half_told(page, relay):
    """A turn whose connection has gone silent within an event, and the page's chat requests."""
    relay.chat_bytes = 3000
    sent = answering(open_chat(page, relay.url), STORY)
    turn = begin(page, "Tell me.")
    eventually(lambda: page.evaluate(N_BYTES_READ) and relay.has_gone_silent)
    assert turn.locator(".answer").text_content() != STORY
    return turn, sent


def assert_told_once(page, sent):
    expect(ended(page).locator(".answer")).to_have_text(STORY)
    expect(page.locator(".advice:visible")).to_have_count(0)
    assert len(sent) == 1


def test_a_reload_picks_the_reply_up_and_keeps_an_edit(page, half_told):
    turn, sent = half_told
    button(turn, "Edit").click()
    field(page).fill("Tell me, but")
    reload(page)
    assert_told_once(page, sent)
    expect(field(page)).to_have_value("Tell me, but")


def test_a_lost_network_is_said_and_the_reply_goes_on_once_it_is_back(page, relay, half_told):
    turn, sent = half_told
    relay.is_down = True
    expect(turn.locator(".advice")).to_contain_text("The reply goes on here once")
    field(page).fill("And then?")
    field(page).press("Enter")  # which must not cost the rest of the reply
    relay.is_down = False
    assert_told_once(page, sent)
    expect(field(page)).to_have_value("And then?")


@pytest.mark.parametrize("status", [200, 404])
def test_a_page_from_a_portal_or_a_proxy_is_not_taken_for_the_stream(page, half_told, status):
    html = {"status": status, "content_type": "text/html", "body": "<h1>Sign in</h1>\n\n"}
    page.route("**/v1/stream?*", lambda route: route.fulfill(**html), times=1)
    reload(page)
    assert_told_once(page, half_told[1])


def test_a_connection_that_died_in_the_computers_sleep_is_replaced(page, half_told):
    page.evaluate(SLEEP_A_MINUTE)
    assert_told_once(page, half_told[1])


def test_a_reload_before_the_first_byte_picks_the_reply_up(page, relay):
    relay.chat_bytes = 0
    sent = answering(open_chat(page, relay.url), STORY)
    turn = begin(page, "Tell me.")
    eventually(lambda: turn.is_visible() and relay.has_gone_silent)
    reload(page)
    assert_told_once(page, sent)


def test_a_reply_that_was_picked_up_runs_on_until_stop_frees_its_slot(chat, pool):
    Requests(chat, **WORDS)
    answer = begin(chat, "Go on.").locator(".answer")
    expect(answer).to_contain_text("word")
    reload(chat)
    wait_for_growth(answer)
    assert len(pool.busy_slots) == 1
    button(chat, "Stop").click()
    eventually(lambda: not pool.busy_slots)
    assert re.fullmatch("(word )+w?o?r?d?", answer.text_content())


def test_a_stop_with_no_network_reaches_the_server_later(page, pool, relay):
    Requests(open_chat(page, relay.url), **WORDS)
    turn = begin(page, "Go on.")
    expect(turn.locator(".answer")).to_contain_text("word")
    relay.is_down = True
    button(page, "Stop").click()
    expect(turn.locator(".timings")).to_contain_text("stopped · the server is not yet told")
    assert len(pool.busy_slots) == 1
    relay.is_down = False
    eventually(lambda: not pool.busy_slots)
    expect(turn.locator(".timings")).to_have_text(re.compile("stopped$"))


def test_stop_uses_the_key_that_began_the_reply(page, router, spare):
    sign_in(page, router, KEY)
    Requests(page, **WORDS, model="spare")
    expect(begin(page, "Go on.").locator(".answer")).to_contain_text("word")
    show(page, "Usage")
    button(page, "Show all keys").click()
    enter_key(page, ADMIN_KEY)
    button(page, "Stop").click()
    wanted = {"caller": "team", "model": "spare", "outcome": "cancelled"}.items()
    eventually(lambda: wanted <= router.get("/llm/requests").ok["data"][0].items())


def test_a_page_with_another_key_leaves_a_reply_to_the_key_that_began_it(page, router):
    story = STORY[-120:]  # which fits this model's context
    with Relay(router.port) as relay:
        relay.chat_bytes = 3000
        sent = answering(page, story)
        sign_in(page, relay, KEY)
        turn = begin(page, "Tell me.")
        eventually(lambda: page.evaluate(N_BYTES_READ) and relay.has_gone_silent)
        button(page, "Forget key").click()
        enter_key(page, ADMIN_KEY)
        expect(turn.locator(".advice")).to_contain_text("only the key that began it, “team”,")
        button(page, "Forget key").click()
        enter_key(page, KEY)
        expect(turn.locator(".answer")).to_have_text(story)
        expect(turn.locator(".advice")).to_be_hidden()
        assert len(sent) == 1


def test_a_remote_worker_shows_and_a_killed_server_leaves_its_turns_marked(
    page, tiny_path, tmp_path
):
    keys, door = make_keys(tmp_path), new_door()
    with host(door, keys, keys, "-m", tiny_path, "-a", "far", "-c", 65536, "-np", 1):
        with gateway(keys, door) as server:
            page.goto(server.url)
            after_polls(page, card(page, "far").get_by_text("0 of 1 slot busy"))
            [worker] = server.workers
            assert worker["host"]
            expect(card(page, "far").locator(".place")).to_contain_text(worker["host"])
            sent = Requests(page, **WORDS)
            expect(begin(page, "One").locator(".answer")).to_contain_text("word")
            server.process.kill()
        first, second = page.locator(".turn").nth(0), page.locator(".turn").nth(1)
        expect(first.locator(".advice")).to_contain_text("The connection was lost.")
        button(page, "Stop").click()
        say(page, "Two")
        expect(second.locator(".advice")).to_contain_text("Check that it is running")
        with gateway(keys, door, port=server.port):
            after_polls(page, second.get_by_text("It answers again now."))
            sent.fields = {"grammar": 'root ::= "Back."', "messages": [user("Three")]}
            expect(say(page, "Three").locator(".answer")).to_have_text("Back.")
            reload(page)
            expect(first.locator(".answer")).to_contain_text("word")
            expect(first.locator(".advice")).to_contain_text("This reply is incomplete")
            expect(second.locator(".advice")).to_have_text(
                "The server did not answer this message."
            )


def test_a_reply_that_the_server_no_longer_has_is_kept_and_marked(page, pool, relay, half_told):
    turn, sent = half_told
    relay.is_down = True
    pool.send("DELETE", f"/v1/stream?conv_id={sent.streams[0]}")
    expect(turn.locator(".advice")).to_contain_text("The reply goes on here once")
    received = turn.locator(".answer").text_content()
    relay.is_down = False
    expect(turn.locator(".advice")).to_contain_text("connection was lost before")
    expect(turn.locator(".answer")).to_have_text(received)
    relay.chat_bytes = None
    button(turn, "Try again").click()
    expect(turn.locator(".answer")).to_have_text(STORY)
