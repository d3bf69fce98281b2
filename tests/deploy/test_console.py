"""The console, in headless Chromium, against real servers."""

import json
import os
import re
import shutil
import signal
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server import PATIENCE, Server, eventually, literal
from tests.tiny import CHATML

MARKUP = '<img src="x" onerror="alert(1)"> \\n &amp; <b>bold</b>'
KEY = "sésame"
MODELS = [
    {"alias": "tiny", "c": 65536, "np": 2},
    {"alias": MARKUP, "c": 512, "np": 1, "chat_template": "{# <think> #}" + CHATML},
    {"alias": "embedder", "c": 256, "np": 128, "embeddings": True, "pooling": "mean"},
]
ENDLESS = {"ignore_eos": True, "temperature": 0}
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def servers(tiny_path, tmp_path_factory):
    """They start side by side, and alongside the browser."""
    config = tmp_path_factory.mktemp("console") / "models.toml"
    config.write_text("".join(f"[[models]]\n{_toml(m=str(tiny_path), **keys)}" for keys in MODELS))
    small = ("-m", tiny_path, "-c", 512, "-np", 2)
    flags = {
        "pool": ("--config", config),
        "guarded": (*small, "--api-key", KEY, "--api-prefix", "/llm", "--no-slots"),
        "headless": (*small, "--no-ui"),
    }
    with ExitStack() as stack:
        yield {name: stack.enter_context(Server(*f, wait=False)) for name, f in flags.items()}


def _toml(**keys):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def ready(server):
    server.wait_until_ready()
    return server


@pytest.fixture(scope="module")
def tab(servers):
    """One for all the tests, because a new one costs more than most of them do."""
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=OFFLINE)) as browser,
    ):
        tab = browser.new_page()
        tab.set_default_timeout(PATIENCE * 1000)
        yield tab


@pytest.fixture
def pool(servers):
    return ready(servers["pool"])


@pytest.fixture
def guarded(servers):
    return ready(servers["guarded"])


@pytest.fixture
def page(tab):
    """Every test also shows that no script fails, and that nothing leaves the page's origin."""
    origins, faults = set(), []
    listeners = {
        "request": lambda request: origins.add(request.url.split("/")[2]),
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1024, "height": 600})
    tab.emulate_media(color_scheme="light", reduced_motion="reduce")
    yield tab
    origin = tab.url.split("/")[2]
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")
    tab.goto("about:blank")
    tab.unroute_all(behavior="ignoreErrors")
    tab.context.set_offline(False)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert origins == {origin}
    assert faults == []


@pytest.fixture
def console(page, pool):
    page.goto(pool.url)
    expect(page.locator("#health")).to_have_text("Ready")
    return page


def after_polls(page, locator):
    """Wait for something to appear, with the pauses between readings cut short."""
    hurry = "setInterval(() => document.dispatchEvent(new Event('visibilitychange')), 300)"
    timer = page.evaluate(hurry)
    expect(locator).to_be_visible()
    page.evaluate("timer => clearInterval(timer)", timer)


def card(page, model):
    return page.locator(".model").filter(has=page.get_by_role("heading", name=model, exact=True))


def steer(page, **fields):
    """Add fields to the page's chat requests. Returns the bodies as the page sent them."""
    sent = []

    def forward(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | fields))

    page.route("**/chat/completions", forward)
    return sent


def say(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn").last


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def test_every_model_is_shown_with_all_of_its_slots(console):
    expect(console.locator(".model h3")).to_have_text(["tiny", MARKUP, "embedder"])
    expect(card(console, "tiny").get_by_role("listitem")).to_have_text(
        [re.compile(rf"Slot {n}\s+idle\s+[\d,]+ / 32,768") for n in range(2)]
    )
    expect(card(console, MARKUP).get_by_role("listitem")).to_have_count(1)
    expect(card(console, "embedder").locator(".dense .slot")).to_have_count(128)
    expect(console.get_by_label("Model to chat with").locator("option")).to_have_text(
        ["tiny", MARKUP]
    )


def test_load_lights_up_the_slots_and_moves_the_plots(console, pool):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(closing(pool.open("/completion", prompt="The", **ENDLESS)))
        after_polls(console, card(console, "tiny").get_by_text("2 of 2 slots busy · 1 waiting"))
        after_polls(console, console.get_by_text(re.compile(r"Slot 1\s+generating\s+[1-9]")))
        after_polls(console, console.get_by_role("img", name=re.compile("Generation: peak [1-9]")))
        after_polls(console, console.get_by_role("img", name=re.compile("First token: peak")))
        queue = console.locator("[data-plot=waiting] .value")
        expect(queue).to_have_text("1")
        console.get_by_label("Model to plot").select_option("embedder")
        expect(queue).to_have_text("0")
    after_polls(console, card(console, "tiny").get_by_text("0 of 2 slots busy"))


def test_a_reply_streams_until_stop_frees_its_slot(console, pool):
    steer(console, **ENDLESS)
    turn = say(console, "Go on.")
    expect(turn.locator(".answer")).not_to_be_empty()
    assert len(pool.busy_slots) == 1
    cancelled = pool.metric("slotpool_requests_total", outcome="cancelled")
    console.get_by_role("button", name="Stop").click()
    expect(turn.locator(".timings")).to_have_text(re.compile(r"tokens/s · first in .* · stopped"))
    eventually(lambda: not pool.busy_slots)
    assert pool.metric("slotpool_requests_total", outcome="cancelled") == cancelled + 1


def test_markup_in_reasoning_and_answers_stays_text(console):
    steer(console, grammar=literal(f"<think>Hm, {MARKUP}</think>{MARKUP}"))
    console.get_by_label("Model to chat with").select_option(MARKUP)
    turn = say(console, MARKUP)
    expect(turn.locator(".answer")).to_have_text(MARKUP)
    expect(turn.locator(".reasoning p")).to_have_text(f"Hm, {MARKUP}")
    expect(turn.locator(".question .text")).to_have_text(MARKUP)
    expect(console.locator("#spoken")).to_have_text(MARKUP)
    expect(console.locator("main img, .turn b, .model b")).to_have_count(0)


def test_a_chat_keeps_its_answered_turns_and_shows_the_servers_errors(console):
    sent = steer(console, grammar=literal("Yes."))
    console.get_by_label("Model to chat with").select_option(MARKUP)
    console.get_by_text("Options").click()
    console.get_by_label("System prompt").fill("Agree.")
    console.get_by_label("Temperature").fill("0")
    for text, outcome in [("One", "Yes."), ("x" * 600, "exceeds the available"), ("Two", "Yes.")]:
        expect(say(console, text)).to_contain_text(outcome)
        expect(console.get_by_role("button", name="Send")).to_be_visible()
    assert [m["content"] for m in sent[-1]["messages"]] == ["Agree.", "One", "Yes.", "Two"]
    assert sent[-1]["temperature"] == 0

    console.get_by_role("button", name="New chat").click()
    expect(say(console, "Three")).to_contain_text("Yes.")
    assert [m["content"] for m in sent[-1]["messages"]] == ["Agree.", "Three"]


def test_the_keyboard_alone_sends_and_stops(console, pool):
    sent = steer(console, **ENDLESS)
    reached = []
    for _ in range(5):
        console.keyboard.press("Tab")
        reached.append(console.evaluate("document.activeElement.id"))
    assert reached == ["theme", "plotted", "chat-model", "new-chat", "message"]
    for key in ("a", "Shift+Enter", "b", "Enter"):
        console.keyboard.press(key)
    expect(console.locator(".answer")).not_to_be_empty()
    assert sent[0]["messages"] == [{"role": "user", "content": "a\nb"}]
    console.keyboard.press("Escape")
    expect(console.locator("#spoken")).to_have_text("Stopped.")
    eventually(lambda: not pool.busy_slots)


def test_the_theme_follows_the_system_until_another_is_chosen(console):
    body, light, dark = console.locator("body"), "rgb(243, 245, 248)", "rgb(12, 16, 23)"
    expect(body).to_have_css("background-color", light)
    console.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    console.get_by_role("button", name="Light theme").press("Enter")
    console.reload()
    expect(body).to_have_css("background-color", light)


def test_a_narrow_window_needs_no_sideways_scrolling(console):
    console.set_viewport_size({"width": 320, "height": 640})
    assert console.evaluate("document.documentElement.scrollWidth") == 320


def test_a_hidden_page_reads_nothing_until_it_is_shown(console):
    console.clock.install()
    console.reload()
    expect(console.locator("#health")).to_have_text("Ready")
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    console.evaluate("""() => {
        const original = window.fetch;
        window.fetches = 0;
        window.fetch = (...args) => (window.fetches++, original(...args));
    }""")
    console.evaluate(hide, True)
    before = console.evaluate("fetches")
    console.clock.run_for(60_000)
    assert console.evaluate("fetches") == before
    console.evaluate(hide, False)
    eventually(lambda: console.evaluate("fetches") > before)


def test_workers_show_their_state_and_their_last_error_as_text(page, pool):
    states = ["loading", "draining", "restarting"]
    troubled = [
        worker | {"state": state, "last_error": MARKUP}
        for worker, state in zip(pool.workers, states, strict=True)
    ]
    page.route("**/workers", lambda route: route.fulfill(json=troubled))
    page.goto(pool.url)
    expect(page.locator(".worker .badge")).to_have_text(states)
    expect(page.locator(".worker .error")).to_have_text([f"Last error: {MARKUP}"] * 3)
    expect(page.locator("#health")).to_have_text("0 of 3 workers ready")


def test_a_worker_that_died_shows_why(console, pool):
    [embedder] = pool.get("/workers?model=embedder").ok
    os.kill(embedder["pid"], signal.SIGKILL)
    after_polls(console, card(console, "embedder").get_by_text("1 restart"))
    expect(card(console, "embedder").locator(".error")).to_contain_text("SIGKILL")


def test_an_unreachable_server_is_said_to_be_so_until_it_is_back(page, guarded):
    page.goto(f"{guarded.url}/llm/")
    enter_key(page, KEY)
    expect(page.locator("#health")).to_have_text("Ready")
    page.context.set_offline(True)
    after_polls(page, page.get_by_role("alert").get_by_text("The server does not answer"))
    expect(say(page, "Hello?")).to_contain_text("The connection was lost.")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("Hello?")
    page.context.set_offline(False)
    after_polls(page, page.locator("#health", has_text="Ready"))
    expect(page.locator("#outage")).to_be_hidden()


def test_the_key_is_asked_for_kept_over_a_reload_and_forgotten(page, guarded):
    page.goto(f"{guarded.url}/llm/")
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


def test_a_prefix_works_without_its_trailing_slash(page, guarded):
    steer(page, grammar=literal("Here."))
    page.goto(f"{guarded.url}/llm")
    assert page.url == f"{guarded.url}/llm/"
    enter_key(page, KEY)
    expect(say(page, "Where?").locator(".answer")).to_have_text("Here.")
    assert guarded.get("/").error(404)


def test_files_come_with_a_policy_and_are_not_sent_twice(pool):
    first = pool.get("/")
    assert first.headers["Content-Security-Policy"].startswith("default-src 'none'; ")
    assert pool.send("GET", "/", headers={"If-None-Match": first.headers["ETag"]}).status == 304
    assert "/" not in pool.get("/openapi.json").ok["paths"]


@pytest.mark.parametrize("name", ["missing.js", "index.html", "..%2Fsettings.py"])
def test_only_the_consoles_own_files_are_served(pool, name):
    assert "the console has no file" in pool.get(f"/console/{name}").error(404)["message"]


@pytest.mark.parametrize("path", ["/", "/console/main.js"])
def test_no_ui_turns_the_console_off(servers, path):
    assert "--no-ui" in ready(servers["headless"]).get(path).error(404)["message"]
