"""What the console's tests do on the page."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server import eventually, literal

MARKUP = '<img src="x" onerror="alert(1)"> \\n &amp; <b>bold</b>'
KEY, ADMIN_KEY = "sésame", "the-admin"
OTHER_HOST = "console.internal"  # the browser maps it to loopback, but does not trust it as that
ENDLESS = {"ignore_eos": True, "temperature": 0}
WORDS = {"grammar": 'root ::= "word " root', **ENDLESS}
STORY = " ".join(f"{n}é☃" for n in range(60)) + "!"  # in which a lost or a repeated byte shows
FILL = """() => {
    for (let size = 2 ** 22, n = 0; size >= 1; size /= 2) {
        try {
            for (;;) localStorage.setItem(n++, "x".repeat(size));
        } catch {}
    }
}"""

at_both_widths = pytest.mark.parametrize("width", ["desktop", "phone"])


def after_polls(page, locator):
    """Wait for something to appear, with the pauses between readings cut short."""
    hurry = "setInterval(() => document.dispatchEvent(new Event('visibilitychange')), 300)"
    timer = page.evaluate(hurry)
    expect(locator).to_be_visible()
    page.evaluate("timer => clearInterval(timer)", timer)


def alter(page, pattern, change):
    """Pass the JSON that the server answers through a function."""
    page.route(pattern, lambda route: route.fulfill(json=change(route.fetch().json())))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def card(page, model):
    return page.locator(".model").filter(has=page.get_by_role("heading", name=model, exact=True))


def choose(page, model):
    page.get_by_label("Model to chat with").select_option(model)


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def field(page):
    return page.get_by_role("textbox", name="Message")


def open_chat(page, url):
    page.goto(f"{url}/#chat")
    expect(page.locator("#health")).to_have_text("Ready")
    return page


def reload(page):
    page.reload()
    expect(page.locator("#health")).to_have_text("Ready")


def sign_in(page, router, key):
    page.goto(f"{router.url}/llm/")
    enter_key(page, key)
    expect(page.locator("#health")).to_have_text("Ready")


def downloaded(page, control):
    """Return the name and the text of the file that a button gives."""
    with page.expect_download() as download:
        control.click()
    return download.value.suggested_filename, Path(download.value.path()).read_text()


def wait_for_growth(locator):
    length = len(locator.text_content())
    eventually(lambda: len(locator.text_content()) > length)


def show(page, view):
    link = page.get_by_role("link", name=view, exact=True)
    link.click()
    expect(link).to_have_attribute("aria-current", "page")


def show_chats(page):
    if page.locator("#chats").is_hidden():
        button(page, "Chats").click()
    return page.locator(".conversation")


def toggle_options(page):
    page.get_by_role("button", name="Options").click()


def fits_the_window(page):
    return page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


class Requests(list):
    """The bodies of the page's chat requests. The server gets them with `fields` added."""

    def __init__(self, page, **fields):
        self.fields = fields
        self.streams = []
        page.route("**/chat/completions", self._forward)

    def _forward(self, route):
        self.append(route.request.post_data_json)
        self.streams.append(route.request.headers["x-conversation-id"])
        route.continue_(post_data=json.dumps(self[-1] | self.fields))

    @property
    def contents(self):
        return [message["content"] for message in self[-1]["messages"]]


def answering(page, text):
    return Requests(page, grammar=literal(text))


def begin(page, text):
    field(page).fill(text)
    button(page, "Send").click()
    expect(field(page)).to_have_value("")
    return page.locator(".turn").last


def say(page, text):
    """Returns the turn, once its reply has ended."""
    begin(page, text)
    return ended(page)


def ended(page):
    expect(page.locator("#stop")).to_have_attribute("hidden", "")
    return page.locator(".turn").last
