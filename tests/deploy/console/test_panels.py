"""The operator's views: traffic, GPUs, models, the cache and usage."""

import os
import re
import signal
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.console.steps import (
    ADMIN_KEY,
    ENDLESS,
    KEY,
    MARKUP,
    after_polls,
    alter,
    at_both_widths,
    button,
    card,
    enter_key,
    fits_the_window,
    show,
    sign_in,
)
from tests.server import eventually

MODELS = ["tiny", MARKUP, "embedder", "seeing"]
TIME = r"\d+:\d\d:\d\d"
FIRST_TOKENS = """async (readings) => {
    const { record } = await import("./console/panels/history.js");
    const { drawPlots } = await import("./console/panels/plots.js");
    for (const [at, [firstTokens, firstTokenSeconds]] of readings.entries()) {
        const figures = { generated: 0, prompted: 0, waiting: 0, firstTokens, firstTokenSeconds };
        record({ at, models: [{ name: "tiny", figures }] });
    }
    drawPlots({ models: [] });
    return document.querySelector("[data-plot=first-token] figcaption").innerText;
}"""


def complete(router, key, prompt):
    body = f'{{"model": "kept", "prompt": "{prompt}", "n_predict": 5, "ignore_eos": true}}'
    return router.send("POST", "/llm/completion", body, {"x-api-key": key.encode()}).ok


@at_both_widths
def test_every_model_is_shown_with_all_of_its_slots(console):
    expect(console.locator(".model h3")).to_have_text(MODELS)
    expect(card(console, "tiny").get_by_role("listitem")).to_have_text(
        [re.compile(rf"Slot {n}\s+idle\s+[\d,]+ / 32,768") for n in range(2)]
    )
    expect(card(console, MARKUP).get_by_role("listitem")).to_have_count(1)
    expect(card(console, "embedder").locator(".dense .slot")).to_have_count(128)
    expect(console.locator("#chat-model option")).to_have_text(["tiny", MARKUP, "seeing"])
    expect(console.locator("#models").get_by_role("button")).to_have_count(0)
    expect(console.get_by_text("GPU memory")).to_be_hidden()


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


def test_the_first_tokens_mean_is_that_of_all_requests_in_the_plot(console):
    caption = console.evaluate(FIRST_TOKENS, [[0, 0], [3, 3], [6, 18], [6, 18], [7, 35]])
    assert caption.split() == ["First", "token", "5", "s", "mean", "of", "7"]


@pytest.mark.parametrize(
    ("down", "words"),
    [
        (["seeing"], "seeing is down"),
        (MODELS[:2], "2 models are down"),
        (MODELS, "No worker is up"),
    ],
)
def test_the_header_says_which_models_are_down(page, pool, down, words):
    def lose(listed):
        return {"data": [m | {"state": "down"} if m["id"] in down else m for m in listed["data"]]}

    alter(page, "**/v1/models", lose)
    page.goto(pool.url)
    expect(page.locator("#health")).to_have_text(words)


def test_workers_show_their_state_and_their_last_error_as_text(page, pool):
    states = ["loading", "draining", "restarting", "ready"]
    troubled = [
        worker | {"state": state, "last_error": MARKUP, "last_error_at": 1_000_000_000}
        for worker, state in zip(pool.workers, states, strict=True)
    ]
    page.route("**/workers", lambda route: route.fulfill(json=troubled))
    page.goto(pool.url)
    expect(page.locator(".worker .badge")).to_have_text(states)
    error = re.compile(f"Last error, at .*2001.*: {re.escape(MARKUP)}")
    expect(page.locator(".worker .error")).to_have_text([error] * 4)
    expect(page.locator("#health")).to_have_text("1 of 4 workers ready")


def test_a_worker_that_died_shows_when_and_why(console, pool):
    [embedder] = pool.get("/workers?model=embedder").ok
    os.kill(embedder["pid"], signal.SIGKILL)
    after_polls(console, card(console, "embedder").get_by_text("1 restart"))
    error = card(console, "embedder").locator(".error")
    expect(error).to_contain_text(re.compile(f"at {TIME}.*SIGKILL"))


@at_both_widths
def test_the_keyboard_loads_and_unloads_a_model_and_the_gpu_shows_it(page, router):
    sign_in(page, router, KEY)
    shares, spare = page.locator(".gpu .label"), card(page, "spare")
    expect(shares).to_have_text(["kept", "Free"])
    expect(card(page, "kept").get_by_role("button")).to_have_count(0)  # it is pinned
    button(spare, "Load spare").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("This needs an admin key")
    enter_key(page, ADMIN_KEY)
    after_polls(page, spare.locator("header").get_by_text("ready"))
    after_polls(page, page.locator(".gpu").get_by_text("spare"))
    expect(page.locator(".gpu header")).to_contain_text(re.compile(r"CUDA0.*MiB of 4 GiB"))
    assert fits_the_window(page)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    after_polls(page, spare.get_by_text("unloaded"))
    expect(shares).to_have_text(["kept", "Free"])


def test_a_models_bytes_are_those_that_its_gpu_has_given(router):
    def agree():
        text = router.get("/llm/metrics").raw.decode()
        values = {s.name: s.value for f in text_string_to_metric_families(text) for s in f.samples}
        given = values["slotpool_worker_device_memory_used_bytes"]
        return given and values["slotpool_gpu_model_bytes"] == pytest.approx(given, rel=0.1)

    eventually(agree)


def test_a_key_sees_the_memory_of_other_models_but_not_their_names(page, router):
    sign_in(page, router, "only-spare")
    expect(page.locator(".gpu .label")).to_have_text(["Other models", "Free"])


@at_both_widths
def test_usage_is_a_keys_own_until_an_admins_is_entered(page, router):
    for key in (KEY, ADMIN_KEY):
        complete(router, key, "Count")
    sign_in(page, router, KEY)
    show(page, "Usage")
    keys = page.locator("#usage-rows tr", has_text="kept").locator("[data-cell=key]")
    expect(keys).to_have_text(["team"])
    button(page, "Show all keys").click()
    enter_key(page, ADMIN_KEY)
    expect(keys).to_have_text(["ops", "team"])
    [row] = [r for r in router.get("/llm/usage").ok["data"] if r["model"] and r["key"] == "team"]
    shown = page.locator("#usage-rows tr", has_text=re.compile(r"team\s+kept"))
    expect(shown.locator("[data-cell=requests]")).to_have_text(str(row["requests"]))
    expect(shown.locator("[data-cell=generated]")).to_have_text(str(row["generated_tokens"]))
    assert fits_the_window(page)


@at_both_widths
def test_the_cache_shows_its_tiers_and_the_causes_of_misses(page, router, width):
    sign_in(page, router, KEY)
    show(page, "Cache")
    changed = page.locator(".miss", has_text="changed_at").locator(".figure")
    before = int(changed.text_content())
    router.send("DELETE", "/llm/cache?model=kept").ok
    for ending in ("at noon", "by night"):
        complete(router, KEY, f"The river runs {'on and ' * 30}{ending}, and then it rests")
    after_polls(page, changed.get_by_text(str(before + 1), exact=True))
    after_polls(page, page.locator(".tier", has_text="Disk").get_by_text("of 20 GiB"))
    expect(page.locator(".tier", has_text="Device")).to_contain_text(re.compile(r"[1-9]\d* hit"))
    expect(page.locator("#cache-summary")).to_contain_text(re.compile(r"[1-9]\d*% of"))
    page.get_by_label("Model whose cache to show").select_option("spare")
    expect(changed).to_have_text("0")
    assert fits_the_window(page)


def test_a_tier_that_is_off_names_its_flag(console):
    show(console, "Cache")
    after_polls(console, console.locator(".tier", has_text="Disk").get_by_text("--cache-dir"))


def test_a_reload_is_shown_and_so_is_one_that_failed(page, router, folder):
    sign_in(page, router, KEY)
    config, note = folder / "router.toml", page.locator("#reload")
    text = config.read_text()
    config.write_text("[[models")
    router.process.send_signal(signal.SIGHUP)
    after_polls(page, note.get_by_text(re.compile(f"The reload at {TIME}.* failed")))
    config.write_text(text)
    router.process.send_signal(signal.SIGHUP)
    eventually(lambda: router.get("/llm/status").ok["reload"]["state"] == "running")
    after_polls(page, note.get_by_text(re.compile(f"Reloaded at {TIME}")))
    assert "the reload is complete" in router.log

    alter(page, "**/status", lambda status: status | {"reload": {"at": 1, "state": "running"}})
    after_polls(page, note.get_by_text("Reloading since"))
    expect(page.locator("#health")).to_have_text("Reloading")


def test_the_shared_tiers_keep_their_last_size_while_no_model_is_loaded(page, router):
    def without_workers(route):
        lines = route.fetch().text().splitlines()
        route.fulfill(body="\n".join(line for line in lines if "cache_tier_" not in line))

    sign_in(page, router, KEY)
    show(page, "Cache")
    disk = page.locator(".tier", has_text="Disk")
    after_polls(page, disk.get_by_text("of 20 GiB"))
    page.route("**/metrics", without_workers)
    after_polls(page, disk.get_by_text(re.compile(f"This is its size at {TIME}")))
    expect(disk).to_contain_text("of 20 GiB")
