"""Several tabs of one browser lose nothing of each other's, and show the same state."""

from playwright.sync_api import expect

from tests.deploy.console.steps import (
    FILL,
    MARKUP,
    WORDS,
    Requests,
    answering,
    begin,
    button,
    choose,
    field,
    reload,
    say,
    toggle_options,
    wait_for_growth,
)
from tests.server import eventually

# The tab hears of no other, as if both acted in the same moment.
DEAFEN = "void Object.defineProperty(StorageEvent.prototype, 'key', { get: () => null })"
MERGE = """async (pairs) => {
    const { mergeTurns } = await import("./console/chat/turns.js");
    const turn = ([offset, state]) => ({ offset, state });
    return pairs.map((pair) => Object.values(mergeTurns(...pair.map(turn))));
}"""


def test_a_message_in_one_tab_keeps_the_options_and_the_draft_of_another(chat, other_tab):
    choose(chat, MARKUP)
    toggle_options(chat)
    chat.get_by_label("System prompt").fill("Agree.")
    field(chat).fill("Half a thou")
    expect(other_tab.locator("#system")).to_have_value("Agree.")
    sent = answering(other_tab, "Yes.")
    say(other_tab, "One")
    assert (sent.contents, sent[0]["model"]) == (["Agree.", "One"], "tiny")
    reload(chat)
    expect(field(chat)).to_have_value("Half a thou")
    expect(chat.locator("#system")).to_have_value("Agree.")
    expect(chat.get_by_label("Model to chat with")).to_have_value(MARKUP)


def test_a_system_prompt_that_found_no_room_is_not_erased_by_another_tab(chat, other_tab):
    choose(other_tab, MARKUP)
    other_tab.evaluate(FILL)
    toggle_options(chat)
    eventually(lambda: chat.evaluate("localStorage.length") > 2)
    prompt = "Agree. " * 100
    chat.get_by_label("System prompt").fill(prompt)
    expect(chat.locator("#unsaved")).to_be_visible()
    chat.evaluate("addEventListener('storage', () => (window.hasHeard = true))")
    choose(other_tab, "tiny")  # a shorter name, for which there is room
    eventually(lambda: chat.evaluate("window.hasHeard"))
    assert chat.locator("#system").input_value() == prompt
    other_tab.evaluate("localStorage.removeItem(0)")
    expect(other_tab.locator("#system")).to_have_value(prompt)


def test_each_tab_has_its_own_draft_and_can_take_up_the_others(chat, other_tab):
    field(chat).fill("Mine")
    field(other_tab).fill("Theirs")
    offered = chat.locator("#other-drafts li")
    expect(offered).to_contain_text(["Draft from another tab: Theirs"])
    reload(other_tab)
    expect(field(other_tab)).to_have_value("Theirs")
    other_tab.close()
    button(offered, "Use").click()
    expect(field(chat)).to_have_value("Theirs")
    expect(offered).to_contain_text(["Draft: Mine"])
    button(offered, "Discard").click()
    reload(chat)
    expect(field(chat)).to_have_value("Theirs")
    expect(offered).to_have_count(0)


def test_two_tabs_lose_none_of_each_others_turns_even_when_they_ask_at_once(chat, other_tab):
    answering(chat, "Yes.")
    answering(other_tab, "No.")
    say(chat, "One")
    other_tab.locator(".conversation").get_by_text("One").click()
    say(other_tab, "Two")
    expect(chat.locator(".answer")).to_have_text(["Yes.", "No."])
    expect(chat.locator("#stop")).to_be_hidden()
    other_tab.evaluate(DEAFEN)
    say(chat, "Three")
    say(other_tab, "Tree")
    reload(chat)
    expect(chat.locator(".question .text")).to_have_text(["One", "Two", "Tree"])
    button(chat, "Older version").click()
    expect(chat.locator(".question .text")).to_have_text(["One", "Two", "Three"])
    expect(chat.locator(".answer")).to_have_text(["Yes.", "No.", "Yes."])


def test_another_tab_shows_a_running_reply_and_can_stop_it(chat, other_tab, pool):
    Requests(chat, **WORDS)
    turn = begin(chat, "Go on.")
    other_tab.locator(".conversation", has_text="replying").get_by_text("Go on.").click()
    wait_for_growth(other_tab.locator(".answer"))
    expect(other_tab.locator(".turn")).to_have_attribute("aria-busy", "true")
    button(other_tab, "Stop").click()
    expect(turn.locator(".timings")).to_contain_text("stopped")
    eventually(lambda: not pool.busy_slots)
    expect(other_tab.locator(".answer")).to_have_text(turn.locator(".answer").text_content())


def test_a_reply_outlives_the_tab_that_asked_for_it(chat, other_tab, pool):
    Requests(other_tab, **WORDS)
    expect(begin(other_tab, "Go on.").locator(".answer")).to_contain_text("word")
    chat.locator(".conversation").get_by_text("Go on.").click()
    with chat.expect_response("**/v1/stream?*"):
        other_tab.close()
    wait_for_growth(chat.locator(".answer"))
    button(chat, "Stop").click()
    eventually(lambda: not pool.busy_slots)


def test_deleting_a_chat_stops_its_reply_and_keeps_another_tabs_draft(chat, other_tab, pool):
    Requests(chat, **WORDS)
    expect(begin(chat, "Go on.").locator(".answer")).to_contain_text("word")
    field(chat).fill("Half a thou")
    button(other_tab, "Delete").click()
    expect(chat.locator(".turn")).to_have_count(0)
    eventually(lambda: not pool.busy_slots)
    reload(chat)
    expect(chat.locator("#no-conversations")).to_be_visible()
    expect(field(chat)).to_have_value("Half a thou")


def test_two_accounts_of_a_reply_merge_alike_in_either_order(chat):
    cases = [
        ([5, "running"], [9, "running"], [9, "running"]),
        ([5, "stopped"], [9, "running"], [9, "stopped"]),
        ([5, "stopped"], [9, "finished"], [9, "finished"]),
        ([5, "failed"], [9, "running"], [9, "running"]),
        ([9, "failed"], [9, "finished"], [9, "finished"]),
        ([9, "reconnecting"], [9, "stopped"], [9, "stopped"]),
    ]
    for pairs in ([[a, b] for a, b, _ in cases], [[b, a] for a, b, _ in cases]):
        assert chat.evaluate(MERGE, pairs) == [merged for *_, merged in cases]
