"""What the browser keeps, and what happens when it cannot."""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.deploy.console.steps import (
    FILL,
    KEY,
    MARKUP,
    answering,
    at_both_widths,
    button,
    choose,
    downloaded,
    field,
    open_chat,
    reload,
    say,
    show_chats,
    toggle_options,
)

SAMPLES = {n: json.loads(Path(__file__).with_name(f"stored-{n}.json").read_text()) for n in (1, 2)}
OPTIONS = "slotpool options / chat"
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
STORED_ANSWERS = """Object.keys(localStorage)
    .filter((name) => name.startsWith("slotpool turn"))
    .map((name) => JSON.parse(localStorage[name]).answer)"""
# As after a crash, or when the browser discards a tab to save memory, the page writes nothing more.
END_WITHOUT_NOTICE = "void (Storage.prototype.setItem = Storage.prototype.removeItem = () => {})"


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


@pytest.mark.parametrize("version", SAMPLES)
def test_each_version_opens_whole_and_its_images_go_with_their_chat(page, pool, version):
    open_with(page, pool.url, SAMPLES[version])
    reload(page)
    expect(page.locator(".question .text")).to_have_text(["Hello?", "What is this?"])
    expect(page.locator(".turn.skipped .advice")).to_contain_text("did not answer")
    expect(page.locator(".reasoning").last).to_contain_text("One pixel.")
    expect(page.locator("#other-drafts li")).to_have_count(0)
    expect(page.locator(".answer strong")).to_have_text("dot")
    expect(page.locator(".timings").last).to_contain_text("41.5 tokens/s")
    expect(field(page)).to_have_value("And its colour")
    sent = answering(page, "Red.")
    expect(say(page, "And its colour?").locator(".answer")).to_have_text("Red.")
    system, [image, _], answer, _ = sent.contents
    assert (system, answer) == ("Be brief.", "A **dot**.")
    assert image["image_url"]["url"] == SAMPLES[version]["images"]["p7"]
    assert (sent[0]["model"], sent[0]["temperature"]) == ("seeing", 0.5)
    button(page, "Delete").click()
    expect(page.locator(".turn")).to_have_count(0)
    assert page.evaluate(N_IMAGES) == 0
    assert set(page.evaluate("Object.keys(localStorage)")) == {"slotpool theme", OPTIONS}


def test_version_1_keeps_an_edit_and_marks_a_reply_that_was_interrupted(page, pool):
    items = deepcopy(SAMPLES[1]["localStorage"])
    items["slotpool conversation / k3x9"]["turns"][1]["ending"] = ""
    items["slotpool draft / k3x9"]["edit"] = {"index": 1, "text": "What is that?", "images": []}
    open_with(page, pool.url, {"localStorage": items})
    expect(page.locator(".turn.edited .advice")).to_contain_text("This reply is incomplete")
    expect(field(page)).to_have_value("What is that?")
    answering(page, "Red.")
    button(page, "Send").click()
    expect(page.locator(".versions").last).to_contain_text("Version 2 of 2")
    expect(field(page)).to_have_value("And its colour")


def test_version_1_stays_until_storage_has_room_for_its_conversion(page, pool):
    old = "slotpool conversation / k3x9"
    page.goto(f"{pool.url}/livez")
    page.evaluate(STORE, SAMPLES[1])
    page.evaluate(FILL)
    page.goto(f"{pool.url}/#chat")
    expect(page.locator(".answer strong")).to_have_text("dot")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    stored = json.loads(page.evaluate("name => localStorage[name]", old))
    assert stored == SAMPLES[1]["localStorage"][old]
    page.evaluate("localStorage.removeItem(0)")
    reload(page)
    expect(page.locator(".question .text")).to_have_text(["Hello?", "What is this?"])
    expect(field(page)).to_have_value("And its colour")
    assert old not in page.evaluate("Object.keys(localStorage)")


def test_version_1_is_converted_in_less_room_than_it_takes(page, pool):
    chat = SAMPLES[1]["localStorage"]["slotpool conversation / k3x9"]
    answers = [letter * 4000 for letter in "abcd"]
    items = {
        f"slotpool conversation / {n}": chat | {"turns": [chat["turns"][1] | {"answer": answer}]}
        for n, answer in enumerate(answers)
    }
    page.goto(f"{pool.url}/livez")
    page.evaluate(STORE, {"localStorage": items | {"room": "x" * 6000}})
    page.evaluate(FILL)
    page.evaluate("localStorage.removeItem('room')")
    open_chat(page, pool.url)
    expect(page.locator(".conversation")).to_have_count(4)
    assert page.locator("#unsaved").is_hidden()
    assert not items.keys() & page.evaluate("Object.keys(localStorage)")
    assert sorted(page.evaluate(STORED_ANSWERS)) == answers


def test_a_draft_returns_to_a_tab_that_the_browser_ended_without_notice(chat):
    field(chat).fill("Half a thou")
    chat.evaluate(END_WITHOUT_NOTICE)
    reload(chat)
    assert field(chat).input_value() == "Half a thou"
    expect(chat.locator("#other-drafts li")).to_have_count(0)


def test_the_first_releases_theme_and_key_still_hold(page, router):
    stored = {"slotpool theme": "dark"}, {"slotpool key /llm/": KEY}
    open_with(page, f"{router.url}/llm", {"localStorage": stored[0], "sessionStorage": stored[1]})
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_damaged_and_later_records_are_left_alone(page, pool):
    odd = {
        "slotpool conversation / torn": '{"version": 1, "tur',
        "slotpool conversation / odd": '{"version": 1, "turns": [null]}',
        "slotpool conversation / later": '{"version": 2, "turns": []}',
        "slotpool turn / torn": '{"version": 2, "question": null}',
        "slotpool turn / later": '{"version": 3}',
    }
    open_with(page, pool.url, {"localStorage": odd | {"slotpool draft / new": "null"}})
    expect(page.locator("#composer-problem")).to_contain_text("3 stored chats and 2 stored turns")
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
    wanted = "# A new one\n\n## You\n\nA new one\n\n## tiny\n\nYes.\n\n## Draft\n\nIts draft\n"
    assert downloaded(chat, button(notice, "Download this chat")) == ("A-new-one.md", wanted)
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
