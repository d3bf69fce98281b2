"""Sending, stopping, editing, images, and a context that fills."""

import base64
import io
import re

from PIL import Image
from playwright.sync_api import expect

from tests.deploy.console.steps import (
    ENDLESS,
    MARKUP,
    Requests,
    answering,
    at_both_widths,
    begin,
    button,
    choose,
    ended,
    field,
    reload,
    say,
    show_chats,
    toggle_options,
)
from tests.projectors import b64, picture, saved
from tests.server import eventually, literal

PASTE = """(field, data) => {
    const clipboardData = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
    clipboardData.items.add(new File([bytes], "image.png", { type: "image/png" }));
    field.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""
BELOW = "box => box.scrollHeight - box.scrollTop - box.clientHeight"


def attach(page, name, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach an image").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_a_reply_streams_until_stop_frees_its_slot(console, pool):
    Requests(console, **ENDLESS)
    turn = begin(console, "Go on.")
    expect(turn.locator(".answer")).not_to_be_empty()
    assert len(pool.busy_slots) == 1
    cancelled = pool.metric("slotpool_requests_total", outcome="cancelled")
    button(console, "Stop").click()
    expect(turn.locator(".timings")).to_have_text(re.compile(r"tokens/s · first in .* · stopped"))
    eventually(lambda: not pool.busy_slots)
    eventually(lambda: pool.metric("slotpool_requests_total", outcome="cancelled") == cancelled + 1)


@at_both_widths
def test_a_chat_sends_its_options_and_turns_and_shows_what_was_cached(chat):
    sent = answering(chat, "Yes.")
    toggle_options(chat)
    chat.get_by_label("System prompt").fill("Agree.")
    chat.get_by_label("Temperature").fill("0")
    say(chat, "One")
    figures = re.compile(r"tokens/s · first in .* · prompt \d+ \([1-9]\d+ cached\)")
    expect(say(chat, "Two").locator(".timings")).to_contain_text(figures)
    assert (sent.contents, sent[-1]["temperature"]) == (["Agree.", "One", "Yes.", "Two"], 0)
    button(chat, "New chat").click()
    say(chat, "Three")
    assert sent.contents == ["Agree.", "Three"]


def test_a_bad_option_is_pointed_out_and_the_message_waits(chat):
    toggle_options(chat)
    chat.get_by_label("Max tokens").fill("0")
    toggle_options(chat)
    field(chat).fill("Hi")
    field(chat).press("Enter")
    expect(chat.get_by_label("Max tokens")).to_be_focused()
    expect(field(chat)).to_have_value("Hi")


def test_questions_that_got_no_answer_are_still_sent(chat):
    choose(chat, MARKUP)  # whose template wants turns to alternate
    chat.route("**/chat/completions", lambda route: None)
    begin(chat, "One")
    button(chat, "Stop").click()
    expect(ended(chat).locator(".timings")).to_have_text("stopped")
    sent = Requests(chat, grammar=literal("<think>Hm, hm, hm, hm"), max_tokens=12)
    turn = say(chat, "Two")
    expect(turn.locator(".reasoning")).to_contain_text("Hm")
    expect(turn.locator(".answer")).to_be_empty()
    sent.fields = {"grammar": literal("Yes.")}
    expect(say(chat, "Three").locator(".answer")).to_have_text("Yes.")
    assert sent.contents == ["One", "Two", "Three"]


@at_both_widths
def test_a_double_click_neither_cancels_a_message_nor_sends_a_draft(chat):
    sent = Requests(chat, **ENDLESS)
    field(chat).fill("Go on.")
    button(chat, "Send").dblclick(delay=50)
    expect(chat.locator(".answer")).not_to_be_empty()
    field(chat).fill("Half a thou")
    field(chat).press("Control+Enter")
    button(chat, "Stop").dblclick(delay=50)
    expect(ended(chat).locator(".timings")).to_contain_text("stopped")
    expect(field(chat)).to_have_value("Half a thou")
    assert len(sent) == 1


def test_the_keyboard_alone_sends_and_stops_from_anywhere(console, pool):
    sent = Requests(console, **ENDLESS)
    reached = []
    while "message" not in reached:
        console.keyboard.press("Tab")
        reached.append(console.evaluate("document.activeElement.id || document.activeElement.hash"))
        assert len(reached) < 16
    assert reached[:6] == ["#pool", "#requests", "#cache", "#usage", "#chat", "theme"]
    for key in ("a", "Shift+Enter", "b", "Enter"):
        console.keyboard.press(key)
    expect(console.locator(".answer")).not_to_be_empty()
    assert sent.contents == ["a\nb"]
    console.get_by_role("link", name="Pool").press("Escape")
    expect(console.locator("#spoken")).to_have_text("Stopped.")
    eventually(lambda: not pool.busy_slots)


@at_both_widths
def test_the_transcript_follows_a_reply_until_the_reader_scrolls_back(chat):
    Requests(chat, grammar='root ::= "line\\n" root', **ENDLESS)
    begin(chat, "Go on.")
    box = chat.locator("#transcript")

    def grow():
        height = box.evaluate("box => box.scrollHeight")
        eventually(lambda: box.evaluate("box => box.scrollHeight") > height + 200)

    grow()
    toggle_options(chat)
    grow()
    assert box.evaluate(BELOW) < 2
    box.hover()
    chat.mouse.wheel(0, -150)
    eventually(lambda: box.evaluate(BELOW) > 100)
    grow()
    assert box.evaluate(BELOW) > 300


@at_both_widths
def test_regenerating_and_editing_show_a_new_version_of_the_last_turn(chat):
    sent = answering(chat, "Yes.")
    say(chat, "One")
    turn = say(chat, "Two")
    sent.fields = {"grammar": literal("No.")}
    button(turn, "Regenerate").click()
    expect(ended(chat).locator(".answer")).to_have_text("No.")
    assert sent.contents == ["One", "Yes.", "Two"]

    field(chat).fill("A draft")
    button(turn, "Edit").click()
    expect(field(chat)).to_have_value("Two")
    field(chat).fill("Too")
    button(chat, "Send").click()
    expect(chat.locator(".question .text")).to_have_text(["One", "Too"])
    expect(ended(chat).locator(".answer")).to_have_text("No.")
    expect(field(chat)).to_have_value("A draft")
    assert sent.contents == ["One", "Yes.", "Too"]


def test_a_reply_goes_on_while_another_chat_is_open(chat, pool):
    Requests(chat, **ENDLESS)
    expect(begin(chat, "Go on.").locator(".answer")).not_to_be_empty()
    button(chat, "New chat").click()
    expect(chat.locator(".turn")).to_have_count(0)
    expect(show_chats(chat)).to_contain_text("replying")
    assert len(pool.busy_slots) == 1
    button(chat, "Delete").click()
    eventually(lambda: not pool.busy_slots)
    chat.reload()
    expect(chat.locator("#no-conversations")).to_be_visible()


@at_both_widths
def test_attached_and_pasted_images_reach_the_model_and_outlive_a_reload(chat):
    sent = answering(chat, "Noise.")
    choose(chat, "seeing")
    attach(chat, "one.png", picture(1))
    expect(chat.locator("#attached img")).to_have_count(1)
    field(chat).evaluate(PASTE, b64(picture(2)))
    expect(chat.locator("#attached img")).to_have_count(2)
    chat.reload()
    expect(chat.locator("#health")).to_have_text("Ready")
    turn = say(chat, "What are these?")
    expect(turn.locator(".answer")).to_have_text("Noise.")
    assert images_in(sent[0]["messages"][0]) == [picture(1), picture(2)]
    expect(turn.locator(".question img").last).to_have_js_property("naturalWidth", 48)


def test_a_photograph_is_made_smaller(chat):
    sent = answering(chat, "Red.")
    choose(chat, "seeing")
    attach(chat, "large.png", saved(Image.new("RGB", (4096, 1024), "red")))
    expect(chat.locator("#attached img")).to_have_count(1)
    button(chat, "Send").click()
    expect(chat.locator(".answer")).to_have_text("Red.")
    [image] = images_in(sent[0]["messages"][0])
    assert Image.open(io.BytesIO(image)).size == (2048, 512)


def test_an_image_that_cannot_be_used_is_refused_with_the_message_kept(chat):
    answering(chat, "Yes.")
    field(chat).fill("Look")
    attach(chat, "notes.png", b"only text")
    expect(chat.locator("#composer-problem")).to_contain_text("notes.png is no image")
    attach(chat, "one.png", picture(1))
    button(chat, "Send").click()
    expect(chat.locator("#composer-problem")).to_contain_text("tiny reads no images")
    button(chat, "Remove the image").click()
    button(chat, "Send").click()
    expect(chat.locator(".turn")).to_contain_text(re.compile("Look.*Yes", re.S))


@at_both_widths
def test_a_full_context_shows_the_ways_out(chat):
    sent = answering(chat, "Yes.")
    choose(chat, MARKUP)
    for text in ("a", "b", "c" * 300):
        say(chat, text)
    turn = say(chat, "d" * 300)
    expect(turn.locator(".advice")).to_contain_text(re.compile("context is full.* the 512"))
    button(turn, "Leave out the oldest turns").click()
    expect(turn.locator(".answer")).to_have_text("Yes.")
    assert sent.contents == ["d" * 300]
    expect(chat.locator(".turn.skipped")).to_have_count(3)

    sent.fields = {"grammar": 'root ::= "z" root', **ENDLESS}
    turn = say(chat, "e")
    expect(turn.locator(".advice")).to_contain_text("the reply ended at the model's 512 tokens")
    sent.fields = {"grammar": literal("Here.")}
    button(turn, "Ask in a new chat").click()
    expect(chat.locator(".answer")).to_have_text(["Here."])
    assert sent.contents == ["e"]


def test_a_message_that_can_never_fit_is_offered_for_editing(chat):
    choose(chat, MARKUP)
    turn = say(chat, "x" * 600)
    expect(turn.locator(".advice")).to_contain_text("Shorten it")
    button(turn, "Edit the message").click()
    expect(field(chat)).to_have_value("x" * 600)


def test_a_busy_server_says_when_to_try_again(chat):
    refusal = {"json": {"error": {"message": "over the limit"}}, "headers": {"Retry-After": "12"}}
    chat.route("**/chat/completions", lambda route: route.fulfill(status=429, **refusal))
    expect(say(chat, "One").locator(".advice p")).to_have_text("Over the limit. Try again in 12 s.")


def test_a_message_too_long_alone_costs_no_history(chat):
    sent = answering(chat, "Yes.")
    choose(chat, MARKUP)
    for text in "abc":
        say(chat, text)
    turn = say(chat, "x" * 600)
    button(turn, "Leave out the oldest turns").click()
    expect(turn.locator(".advice")).to_contain_text("this message alone has")
    expect(chat.locator(".turn.skipped")).to_have_count(0)
    reload(chat)
    expect(say(chat, "d").locator(".answer")).to_have_text("Yes.")
    assert sent.contents == ["a", "Yes.", "b", "Yes.", "c", "Yes.", "d"]
    expect(chat.locator(".advice").nth(3)).to_contain_text("Later messages are sent without it")


def test_a_text_model_goes_on_without_a_chats_images_and_says_so(chat):
    sent = answering(chat, "Noise.")
    choose(chat, "seeing")
    attach(chat, "one.png", picture(1))
    expect(chat.locator("#attached img")).to_have_count(1)
    turn = say(chat, "Look")
    choose(chat, "tiny")
    button(turn, "Regenerate").click()
    expect(turn.locator(".advice p")).to_contain_text("tiny reads no images. Remove them")
    button(turn, "Older version").click()
    expect(say(chat, "And?").locator(".timings")).to_contain_text("without the earlier images")
    assert sent.contents == ["Look", "Noise.", "And?"]
