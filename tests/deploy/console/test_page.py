"""The page as a whole: its views, theme and polling, keys, and its files."""

import re

import pytest
from playwright.sync_api import expect

from scripts import vendor
from tests.deploy.console.steps import (
    KEY,
    after_polls,
    alter,
    answering,
    at_both_widths,
    begin,
    button,
    enter_key,
    field,
    fits_the_window,
    open_chat,
    say,
    show,
    toggle_options,
)
from tests.server import Server, eventually

LOW_CONTROLS = """() => [...document.querySelectorAll("button, select, input, nav a, summary")]
    .filter((control) => control.checkVisibility() && control.offsetHeight < 44)
    .map((control) => control.outerHTML)"""


def test_the_theme_follows_the_system_until_another_is_chosen(console):
    body, light, dark = console.locator("body"), "rgb(243, 245, 248)", "rgb(12, 16, 23)"
    expect(body).to_have_css("background-color", light)
    console.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    console.get_by_role("button", name="Light theme").press("Enter")
    console.reload()
    expect(body).to_have_css("background-color", light)


@pytest.mark.parametrize("width", ["phone"])
def test_a_small_phone_has_each_view_a_tap_away_with_controls_for_fingers(console):
    console.set_viewport_size({"width": 320, "height": 640})
    show(console, "Chat")
    answering(console, "<think>Hm.</think>```\nx\n```")
    say(console, "Hi")
    toggle_options(console)
    expect(field(console)).to_be_in_viewport(ratio=1)
    for view in ("Chat", "Usage", "Cache", "Requests", "Pool"):
        show(console, view)
        assert fits_the_window(console)
        assert console.evaluate(LOW_CONTROLS) == []
    console.locator(".slot").last.scroll_into_view_if_needed()
    expect(console.get_by_role("link", name="Chat")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("width", "size"),
    [("phone", (320, 640)), ("phone", (667, 375)), ("phone", (932, 430)), ("desktop", (920, 640))],
)
def test_the_status_is_whole_and_the_transcript_has_half_the_window(page, pool, size):
    def lose(listed):
        listed["data"][0] |= {"id": "Qwen3-30B-A3B-Instruct-Q4_K_M", "state": "failed"}
        return listed

    page.set_viewport_size({"width": size[0], "height": size[1]})
    open_chat(page, pool.url)
    assert page.locator("#transcript").bounding_box()["height"] >= size[1] / 2
    alter(page, "**/v1/models", lose)
    alter(page, "**/status", lambda status: status | {"reload": {"at": 1, "state": "failed"}})
    after_polls(page, page.locator("#health", has_text="Q4_K_M is down"))
    after_polls(page, page.locator("#reload"))
    for part in (page.locator("#health"), page.locator("#reload"), field(page)):
        expect(part).to_be_in_viewport(ratio=0.99)
        assert part.evaluate("part => part.scrollWidth <= part.clientWidth")
    assert fits_the_window(page)


def test_a_hidden_page_reads_nothing_until_it_is_shown(console):
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    console.evaluate("""() => {
        const original = window.fetch;
        window.fetches = 0;
        const later = window.setTimeout;
        window.setTimeout = (act, ms) => later(act, ms / 100);
        window.fetch = (...args) => (window.fetches++, original(...args));
    }""")
    eventually(lambda: console.evaluate("fetches") > 10)
    console.evaluate(hide, True)
    before = console.evaluate("fetches")
    console.evaluate("new Promise((resolve) => setTimeout(resolve, 60_000))")
    assert console.evaluate("fetches") == before
    console.evaluate(hide, False)
    eventually(lambda: console.evaluate("fetches") > before)


def test_an_unreachable_server_is_said_to_be_so_until_it_is_back(console):
    console.context.set_offline(True)
    after_polls(console, console.get_by_role("alert").get_by_text("The server does not answer"))
    console.context.set_offline(False)
    after_polls(console, console.locator("#health", has_text="Ready"))
    expect(console.locator("#outage")).to_be_hidden()


def test_the_key_is_asked_for_kept_over_a_reload_and_forgotten(page, router):
    page.goto(f"{router.url}/llm/")
    enter_key(page, "wrong ☃")
    expect(page.get_by_role("dialog")).to_contain_text("did not accept that key")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Enter key").click()
    enter_key(page, KEY)
    expect(page.locator(".slot")).to_have_count(2)
    page.reload()
    expect(page.locator(".slot")).to_have_count(2)
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(page.locator(".slot")).to_have_count(0)


@at_both_widths
def test_sending_with_no_key_or_a_wrong_one_asks_for_it_and_loses_nothing(page, router):
    answering(page, "Here.")
    page.goto(f"{router.url}/llm/#chat")
    button(page, "Cancel").click()
    turn = begin(page, "Where?")
    button(page, "Cancel").click()
    expect(turn.locator(".advice")).to_contain_text("needs a valid key")
    button(turn, "Enter a key").click()
    enter_key(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("did not accept that key")
    enter_key(page, KEY)
    expect(turn).to_contain_text(re.compile(r"Where\?.*Here\.", re.S))


def test_a_prefix_works_without_its_trailing_slash(page, router):
    answering(page, "Here.")
    page.goto(f"{router.url}/llm")
    assert page.url == f"{router.url}/llm/"
    enter_key(page, KEY)
    expect(say(page, "Where?").locator(".answer")).to_have_text("Here.")
    assert router.get("/").error(404)


def test_files_come_with_a_policy_and_are_not_sent_twice(pool):
    first = pool.get("/")
    assert first.headers["Content-Security-Policy"].startswith("default-src 'none'; ")
    assert pool.send("GET", "/", headers={"If-None-Match": first.headers["ETag"]}).status == 304
    assert "/" not in pool.get("/openapi.json").ok["paths"]


@pytest.mark.parametrize(
    "name", ["missing.js", "index.html", "..%2Fsettings.py", "chat/../../settings.py"]
)
def test_only_the_consoles_own_files_are_served(pool, name):
    assert "the console has no file" in pool.get(f"/console/{name}").error(404)["message"]


def test_the_page_uses_each_of_its_scripts_and_styles(console):
    folder = vendor.FOLDER.parent
    files = {path for path in folder.rglob("*") if path.suffix in (".js", ".css")}
    urls = console.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
    assert files - {folder / url.partition("/console/")[2] for url in urls} == set()


def test_no_ui_turns_the_console_off(tmp_path):
    with Server("--models-dir", tmp_path, "--no-ui") as server:
        for path in ("/", "/console/chat/chat.js"):
            assert "--no-ui" in server.get(path).error(404)["message"]


def test_the_libraries_are_as_they_were_fetched():
    assert (vendor.FOLDER / "README.md").read_text() == vendor.listing()
