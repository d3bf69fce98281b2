"""Editing and regenerating keep what was there. Renaming and downloading a chat."""

from playwright.sync_api import expect

from tests.deploy.console.steps import (
    ENDLESS,
    MARKUP,
    WORDS,
    Requests,
    answering,
    at_both_widths,
    begin,
    button,
    downloaded,
    ended,
    field,
    open_chat,
    reload,
    say,
    show_chats,
    toggle_options,
)
from tests.server import literal, user


def test_a_regeneration_that_is_stopped_keeps_the_finished_answer(chat):
    sent = answering(chat, "Yes.")
    turn = say(chat, "One")
    sent.fields = WORDS
    button(turn, "Regenerate").click()
    expect(turn.locator(".answer")).to_contain_text("word")
    button(chat, "Stop").click()
    reload(chat)
    expect(turn.locator(".versions")).to_contain_text("Version 2 of 2")
    button(turn, "Older version").click()
    expect(turn.locator(".answer")).to_have_text("Yes.")
    sent.fields = {"grammar": literal("No.")}
    say(chat, "Two")
    assert sent.contents == ["One", "Yes.", "Two"]


@at_both_widths
def test_an_edit_while_the_server_is_down_keeps_both_questions_and_the_answer(page, relay):
    sent = answering(open_chat(page, relay.url), "Yes.")
    turn = say(page, "One")
    relay.is_down = True
    button(turn, "Edit").click()
    expect(say(page, "Won").locator(".advice")).to_contain_text("The server did not answer")
    button(turn, "Older version").click()
    expect(turn.locator(".question .text, .answer")).to_have_text(["One", "Yes."])
    button(turn, "Newer version").click()
    relay.is_down = False
    button(turn, "Try again").click()
    expect(ended(page).locator(".question .text, .answer")).to_have_text(["Won", "Yes."])
    expect(turn.locator(".versions")).to_contain_text("Version 2 of 2")  # the failed try is gone
    assert sent.contents == ["Won"]


@at_both_widths
def test_editing_an_earlier_turn_says_where_the_later_turns_are(chat):
    sent = answering(chat, "Yes.")
    for text in ("One", "Two", "Three"):
        say(chat, text)
    button(chat.locator(".turn").first, "Edit").click()
    turn = say(chat, "Won")
    assert sent.contents == ["Won"]
    expect(turn.locator(".versions")).to_contain_text("Version 2 of 2 · another has 2 later turns")
    button(turn, "Older version").click()
    reload(chat)
    expect(chat.locator(".question .text")).to_have_text(["One", "Two", "Three"])
    expect(show_chats(chat)).to_have_count(1)


def test_escape_cancels_an_edit_and_sets_its_text_aside(chat):
    answering(chat, "Yes.")
    turn = say(chat, "One")
    field(chat).fill("A draft")
    button(turn, "Edit").click()
    chat.keyboard.press("Escape")
    expect(field(chat)).to_have_value("A draft")
    expect(chat.locator("#other-drafts li")).to_have_count(0)
    button(turn, "Edit").click()
    field(chat).fill("Won")
    chat.keyboard.press("Escape")
    reload(chat)
    expect(field(chat)).to_have_value("A draft")
    button(chat.locator("#other-drafts li", has_text="Unsent edit: Won"), "Use").click()
    button(chat, "Send").click()
    expect(chat.locator(".question .text")).to_have_text(["Won"])
    expect(field(chat)).to_have_value("A draft")


@at_both_widths
def test_a_chat_is_renamed_and_an_empty_title_undoes_that(chat):
    answering(chat, "Yes.")
    say(chat, "One")
    for typed, shown in [(f"  {MARKUP} ", MARKUP), (" ", "One")]:
        button(show_chats(chat), "Rename").click()
        chat.get_by_label("Title").fill(typed)
        chat.keyboard.press("Enter")
        reload(chat)
        expect(show_chats(chat).locator(".title")).to_have_text(shown)


def test_a_download_has_the_title_the_system_prompt_marks_and_closed_fences(chat):
    sent = Requests(chat)
    toggle_options(chat)
    chat.get_by_label("System prompt").fill("Write code.")
    sent.fields = {"grammar": 'root ::= "````py\\n" xs\nxs ::= "x" xs', **ENDLESS}
    expect(begin(chat, "Sort a/b: café?").locator(".answer code")).to_contain_text("x")
    button(chat, "Stop").click()
    code = ended(chat).locator(".answer code").text_content()
    sent.fields = {"grammar": literal("No."), "messages": [user("Done?")]}
    turn = say(chat, "Done?")
    sent.fields["grammar"] = literal("Yes.")
    button(turn, "Regenerate").click()
    expect(ended(chat).locator(".answer")).to_have_text("Yes.")
    name, text = downloaded(chat, button(chat, "Download"))
    assert name == "Sort-a-b-café.md"
    assert text.removesuffix("\n").split("\n\n") == [
        *("# Sort a/b: café?", "## System prompt", "Write code.", "## You", "Sort a/b: café?"),
        *("## tiny", f"````py\n{code}\n````", "*This reply was stopped.*"),
        *("## You", "Done?", "## tiny", "Yes."),
        *("# Other versions", "## You (turn 2)", "Done?", "## tiny", "No."),
    ]
