"""What the browser keeps, and what happens when it cannot."""

import json
import re
from contextlib import closing
from pathlib import Path

from playwright.sync_api import expect

from tests.deploy.console.steps import (
    ENDLESS,
    KEY,
    MARKUP,
    Requests,
    answering,
    at_both_widths,
    begin,
    button,
    choose,
    field,
    say,
    show_chats,
    toggle_options,
)

SAMPLE = json.loads(Path(__file__).with_name("stored-1.json").read_text())
STORE = """async ({ localStorage: items = {}, sessionStorage: ofTab = {}, images = {} }) => {
    for (const [area, all] of [[localStorage, items], [sessionStorage, ofTab]]) {
        for (const [name, value] of Object.entries(all)) {
            area.setItem(name, typeof value === "string" ? value : JSON.stringify(value));
        }
    }
    const opening = indexedDB.open("slotpool", 1);
    opening.onupgradeneeded = () => {
        const store = opening.result.createObjectStore("images");
        for (const [id, url] of Object.entries(images)) store.put(url, id);
    };
    await new Promise((resolve) => (opening.onsuccess = resolve));
}"""
N_IMAGES = """async () => {
    const result = (asked) => new Promise((done) => (asked.onsuccess = () => done(asked.result)));
    const database = await result(indexedDB.open("slotpool"));
    return result(database.transaction("images").objectStore("images").count());
}"""
FILL = """() => {
    for (let size = 2 ** 22, n = 0; size >= 1; size /= 2) {
        try {
            for (;;) localStorage.setItem(n++, "x".repeat(size));
        } catch {}
    }
}"""


def open_with(page, url, stored):
    page.goto(f"{url}/livez")
    page.evaluate(STORE, stored)
    page.goto(f"{url}/#chat")
    expect(page.locator("#health")).to_have_text("Ready")


@at_both_widths
def test_chats_options_drafts_and_the_model_outlive_a_reload(chat):
    sent = answering(chat, "Yes.")
    choose(chat, MARKUP)
    toggle_options(chat)
    chat.get_by_label("System prompt").fill("Agree.")
    chat.get_by_label("Max tokens").fill("9")
    timings = say(chat, "One").locator(".timings").text_content()
    field(chat).fill("Half a thou")
    button(chat, "New chat").click()
    field(chat).fill("Another")
    chat.reload()
    expect(field(chat)).to_have_value("Another")
    expect(chat.get_by_label("Model to chat with")).to_have_value(MARKUP)
    show_chats(chat).get_by_text("One").click()
    expect(field(chat)).to_have_value("Half a thou")
    expect(chat.locator(".timings")).to_have_text(timings)
    say(chat, "Two")
    assert (sent.contents, sent[-1]["max_tokens"]) == (["Agree.", "One", "Yes.", "Two"], 9)


def test_a_reply_and_an_edit_that_a_reload_cuts_short_are_kept(chat):
    Requests(chat, grammar='root ::= "word " root', **ENDLESS)
    turn = begin(chat, "Go on.")
    expect(turn.locator(".answer")).to_contain_text("word word")
    button(turn, "Edit").click()
    field(chat).fill("Go on, but")
    chat.reload()
    expect(turn.locator(".answer")).to_contain_text("word word")
    expect(turn.locator(".timings")).to_contain_text("interrupted")
    expect(field(chat)).to_have_value("Go on, but")
    button(chat, "Cancel the edit").click()
    expect(field(chat)).to_have_value("")


def test_version_1_opens_and_its_images_go_with_their_chat(page, pool):
    open_with(page, pool.url, SAMPLE)
    expect(page.locator(".answer strong")).to_have_text("dot")
    expect(page.locator(".timings").last).to_contain_text("41.5 tokens/s")
    expect(field(page)).to_have_value("And its colour")
    sent = answering(page, "Red.")
    expect(say(page, "And its colour?").locator(".answer")).to_have_text("Red.")
    system, [image, _], answer, _ = sent.contents
    assert (system, answer) == ("Be brief.", "A **dot**.")
    assert image["image_url"]["url"] == SAMPLE["images"]["p7"]
    assert (sent[0]["model"], sent[0]["temperature"]) == ("seeing", 0.5)
    button(page, "Delete").click()
    expect(page.locator(".turn")).to_have_count(0)
    assert page.evaluate(N_IMAGES) == 0
    assert not [name for name in page.evaluate("Object.keys(localStorage)") if "k3x9" in name]


def test_the_first_releases_theme_and_key_still_hold(page, router):
    stored = {"slotpool theme": "dark"}, {"slotpool key /llm/": KEY}
    open_with(page, f"{router.url}/llm", {"localStorage": stored[0], "sessionStorage": stored[1]})
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_damaged_and_later_records_are_left_alone(page, pool):
    odd = {
        "slotpool conversation / torn": '{"version": 1, "tur',
        "slotpool conversation / odd": '{"version": 1, "turns": [null]}',
        "slotpool conversation / later": '{"version": 2, "turns": []}',
    }
    open_with(page, pool.url, {"localStorage": odd | {"slotpool draft / new": "null"}})
    expect(page.locator("#composer-problem")).to_contain_text("3 stored chats")
    answering(page, "Yes.")
    expect(say(page, "One").locator(".answer")).to_have_text("Yes.")
    assert page.evaluate("({ ...localStorage })").items() >= odd.items()


@at_both_widths
def test_full_storage_is_said_and_all_is_saved_once_there_is_room(chat):
    answering(chat, "Yes.")
    say(chat, "An old chat. " * 100)
    button(chat, "New chat").click()
    chat.evaluate(FILL)
    say(chat, "A new one")
    field(chat).fill("Its draft")
    notice = chat.locator("#unsaved")
    expect(notice).to_contain_text(re.compile("storage is full.*Delete an old chat"))
    with chat.expect_download() as download:
        button(notice, "Download this chat").click()
    wanted = "## You\n\nA new one\n\n## tiny\n\nYes.\n\n## Draft\n\nIts draft\n"
    assert Path(download.value.path()).read_text() == wanted
    button(show_chats(chat).filter(has_text="An old chat"), "Delete").click()
    expect(notice).to_be_hidden()
    chat.reload()
    expect(chat.locator(".question .text")).to_have_text(["A new one"])
    expect(field(chat)).to_have_value("Its draft")


def test_the_chat_works_where_storage_is_blocked(chat):
    chat.evaluate("""() => Object.defineProperty(window, "localStorage", {
        get() { throw new DOMException("denied", "SecurityError"); },
        configurable: true,
    })""")
    answering(chat, "Yes.")
    expect(say(chat, "One").locator(".answer")).to_have_text("Yes.")
    expect(chat.locator("#unsaved")).to_contain_text("Allow its site data")
    chat.reload()


def test_two_tabs_lose_none_of_each_others_turns(chat):
    answering(chat, "Yes.")
    say(chat, "One")
    with closing(chat.context.new_page()) as other:
        other.goto(chat.url)
        expect(other.locator("#health")).to_have_text("Ready")
        answering(other, "No.")
        say(other, "Two")
        expect(chat.locator(".answer")).to_have_text(["Yes.", "No."])
    say(chat, "Three")
    chat.reload()
    expect(chat.locator(".question .text")).to_have_text(["One", "Two", "Three"])
