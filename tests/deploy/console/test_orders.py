"""A router's buttons, its admin key, and the states of its models."""

import os
import re
import signal
import threading
from contextlib import closing

from playwright.sync_api import expect

from tests.deploy.console.steps import (
    ADMIN_KEY,
    ENDLESS,
    KEY,
    after_polls,
    alter,
    button,
    card,
    enter_key,
    reload,
    show,
    sign_in,
)
from tests.server import Server
from tests.tiny import tiny_model
from tests.worker.models.standin import Hub


class HeldDownloads(list):
    """A hub's list of downloads, which holds each of them until `go` is set."""

    go = threading.Event()

    def append(self, name):
        self.go.wait()


def badge(page, model):
    return card(page, model).locator("header .badge")


def test_a_busy_model_shows_as_unloading_until_its_reply_ends(page, router, spare):
    sign_in(page, router, ADMIN_KEY)
    stream = router.open("/llm/completion", model="spare", prompt="The", stream=True, **ENDLESS)
    with closing(stream):
        next(stream)
        [worker] = router.get("/llm/workers?model=spare").ok
        os.kill(worker["pid"], signal.SIGSTOP)  # so that the reply cannot end by itself
        try:
            after_polls(page, badge(page, "spare").get_by_text("ready"))
            button(spare, "Unload spare").click()
            expect(spare.locator(".badge")).to_have_text(["unloading", "draining"])
            expect(page.locator("#health")).to_have_text("Unloading spare")
            expect(button(spare, "Load spare")).to_be_enabled()
            assert router.get("/llm/v1/models/spare").ok["state"] == "unloading"
        finally:
            os.kill(worker["pid"], signal.SIGCONT)
    after_polls(page, badge(page, "spare").get_by_text("unloaded"))


def test_an_order_to_a_server_that_is_down_fails_at_once_and_until_it_is_back(page, router, spare):
    sign_in(page, router, ADMIN_KEY)
    page.context.set_offline(True)
    button(spare, "Load spare").click()
    expect(spare.locator(".refusal")).to_contain_text("The server did not answer that order")
    page.context.set_offline(False)
    expect(spare.locator(".refusal")).to_be_hidden()
    expect(button(spare, "Load spare")).to_be_enabled()


def test_an_order_that_a_proxy_forbids_is_said_to_be_refused(page, router, spare):
    sign_in(page, router, ADMIN_KEY)
    page.route("**/models/load", lambda route: route.fulfill(status=403, body="<h1>No</h1>"))
    button(spare, "Load spare").click()
    expect(spare.locator(".refusal")).to_have_text("The order was refused: HTTP status 403.")


def test_a_mistyped_admin_key_does_not_cost_the_working_key(page, router, spare):
    n_before = len(router.log)
    sign_in(page, router, KEY)
    button(spare, "Load spare").click()
    for typed, problem in [("the-amdin", "did not accept"), ("only-spare", "That key is not an")]:
        enter_key(page, typed)
        expect(page.get_by_role("dialog")).to_contain_text(problem)
    page.keyboard.press("Escape")
    expect(button(spare, "Load spare")).to_be_enabled()
    reload(page)
    expect(page.locator(".model h3")).to_have_text(["kept", "spare"])
    assert re.search(r"route=/models/load status=403 .* caller=team", router.log[n_before:])


def test_enter_again_and_again_loads_a_model_once_and_keeps_the_focus(page, router, spare):
    def loaded_first(listed):
        return {"data": sorted(listed["data"], key=lambda m: m["state"] == "ready" and m["pinned"])}

    sign_in(page, router, ADMIN_KEY)
    alter(page, "**/v1/models", loaded_first)
    orders = []
    page.route("**/models/*load", lambda route: (orders.append(route.request), route.continue_()))
    load = button(spare, "Load spare")
    load.focus()
    for _ in range(2):
        page.keyboard.press("Enter")
    after_polls(page, badge(page, "spare").get_by_text("ready"))
    page.keyboard.press("Enter")
    expect(page.locator(".model h3")).to_have_text(["spare", "kept"])
    expect(load).to_be_focused()
    expect(spare.locator(".refusal")).to_be_hidden()
    assert [order.url.rpartition("/")[2] for order in orders] == ["load"]


def test_a_broken_model_does_not_hide_that_another_loads(page, router):
    def break_and_load(listed):
        states = zip(listed["data"], ["failed", "loading"], strict=True)
        return {"data": [model | {"state": state} for model, state in states]}

    sign_in(page, router, ADMIN_KEY)
    alter(page, "**/v1/models", break_and_load)
    after_polls(page, page.locator("#health", has_text="kept is down · Loading spare"))


def test_a_router_with_nothing_loaded_shows_its_tiers_a_failure_and_a_download(page, tmp_path):
    for folder in ("models", "hub/me/tiny"):
        (tmp_path / folder).mkdir(parents=True)
    tiny_model(tmp_path / "hub/me/tiny/tiny-Q8_0.gguf")
    gone = tiny_model(tmp_path / "models/gone.gguf")
    with Hub(tmp_path / "hub") as hub:
        hub.downloads = HeldDownloads()
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = {"LLAMA_CACHE": str(tmp_path / "cache"), "MODEL_ENDPOINT": hub.url}
        try:
            with Server("--models-dir", tmp_path / "models", "-c", 512, env=env) as server:
                page.goto(f"{server.url}/#cache")
                notes = page.locator(".tier .note:visible")
                expect(notes).to_contain_text(["only a loaded model measures it"] * 2)
                show(page, "Pool")
                expect(card(page, "gone").locator(".facts")).not_to_contain_text("NaN")

                server.post("/models", model="me/tiny").ok
                after_polls(page, page.locator("#health", has_text="Downloading me/tiny:Q8_0"))
                expect(button(page, "Cancel me/tiny:Q8_0")).to_be_enabled()
                hub.downloads.go.set()
                after_polls(page, badge(page, "me/tiny:Q8_0").get_by_text("unloaded"))

                gone.unlink()
                button(page, "Load gone").click()
                failure = card(page, "gone").locator(".failure")
                after_polls(page, failure.get_by_text("does not exist"))
                expect(failure).not_to_contain_text(" -m ")
        finally:
            hub.downloads.go.set()
            hub.shutdown()
