"""The main flow in Firefox. Playwright cannot drive a stock Firefox, so Selenium does."""

import shutil

import pytest
from selenium.webdriver import Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.common.by import By

from tests.deploy.console.steps import STORY, WORDS
from tests.server import eventually, literal

ADD_FIELDS = """
    const [fields] = arguments;
    window.plainFetch ??= window.fetch.bind(window);
    window.fetch = (path, { body, ...options }) => {
        body &&= JSON.stringify({ ...JSON.parse(body), ...fields });
        return plainFetch(path, { ...options, body });
    };
"""
TEXTS = "return Array.from(document.querySelectorAll(arguments[0]), (each) => each.textContent)"


@pytest.fixture
def firefox():
    browser, driver = shutil.which("firefox-esr"), shutil.which("geckodriver")
    assert browser and driver, "this test needs firefox-esr and geckodriver on PATH"
    options = FirefoxOptions()
    options.binary_location = browser
    options.add_argument("--headless")
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.dns.disabled", True)  # so that it reaches only addresses
    with Firefox(options, FirefoxService(driver)) as firefox:
        firefox.set_window_size(1300, 900)
        yield firefox


def test_a_chat_is_held_resumed_regenerated_and_stopped(firefox, pool, relay):
    def texts(selector):
        return firefox.execute_script(TEXTS, selector)

    def find(selector):
        return firefox.find_elements(By.CSS_SELECTOR, selector)[-1]

    def send(text, **fields):
        eventually(lambda: not find("#stop").is_displayed())
        firefox.execute_script(ADD_FIELDS, fields)
        find("#message").send_keys(text, Keys.CONTROL, Keys.ENTER)

    firefox.get(f"{relay.url}/#chat")
    eventually(lambda: texts("#health") == ["Ready"])
    send("One", grammar=literal("**Half** is $\\frac{1}{2}$.\n\n```python\nreturn 1\n```"))
    eventually(lambda: texts(".answer :is(strong, mn, code)") == ["Half", "1", "2", "return 1"])
    assert find("mfrac > :first-child").rect["y"] < find("mfrac > :last-child").rect["y"]

    relay.chat_bytes = 3000
    send("Two", grammar=literal(STORY))
    eventually(lambda: relay.has_gone_silent)
    find("#message").send_keys("A draft")
    assert texts(".answer")[-1] != STORY
    relay.chat_bytes = None
    firefox.refresh()
    eventually(lambda: texts(".answer")[-1] == STORY and not find("#stop").is_displayed())
    assert find("#message").get_property("value") == "A draft"

    firefox.execute_script(ADD_FIELDS, WORDS)
    find("footer [data-action=retry]").click()
    eventually(lambda: texts(".answer")[-1].startswith("word"))
    find("#stop").click()
    eventually(lambda: not pool.busy_slots)
    older = find("[data-action=older]")
    firefox.execute_script("arguments[0].scrollIntoView()", older)
    older.click()
    eventually(lambda: texts(".answer")[-1] == STORY)

    find("[href='#requests']").click()
    eventually(lambda: "cancelled" in texts(".request .badge"))
    find("[href='#pool']").click()
    eventually(lambda: find(".model").is_displayed() and len(texts(".slot")) == 132)
