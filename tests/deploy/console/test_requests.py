"""The view of recent requests and of batches."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.deploy.console.steps import (
    ADMIN_KEY,
    KEY,
    MARKUP,
    after_polls,
    at_both_widths,
    button,
    enter_key,
    fits_the_window,
    show,
    sign_in,
)
from tests.server import user

SECRET = "The heron waits"
FILLS = "bar => Array.from(bar.children, (part) => +part.style.getPropertyValue('--fill'))"


def send(router, key, path, id="", **fields):
    headers = {"x-api-key": key.encode(), "X-Request-Id": id}
    return router.send("POST", f"/llm{path}", json.dumps(fields), headers)


def complete(router, key, id, ending=""):
    prompt = f"{SECRET} {'on and ' * 30}{ending}, and then it rests"
    fields = {"model": "kept", "prompt": prompt, "n_predict": 5, "ignore_eos": True}
    send(router, key, "/completion", id, **fields).ok


def row(page, id):
    return page.locator(".request", has_text=id).first


@at_both_widths
def test_a_request_shows_its_phases_and_its_miss_but_no_text(page, router, width):
    router.send("DELETE", "/llm/cache?model=kept").ok
    complete(router, KEY, f"first-{width}", "at noon")
    complete(router, KEY, f"second-{width}", "by night")
    send(router, KEY, "/completion", f"lost-{width}", model=MARKUP, prompt=SECRET).error(404)
    sign_in(page, router, KEY)
    show(page, "Requests")
    expect(row(page, f"first-{width}")).to_contain_text("5 generated. The prompt was new.")
    second = row(page, f"second-{width}")
    expect(second).to_contain_text(re.compile(r"differs from a cached one at token \d+"))
    expect(second.locator(".stack [data-phase=decode]")).to_have_attribute(
        "title", re.compile("s$")
    )
    assert sum(second.locator(".stack").evaluate(FILLS)) == pytest.approx(1, abs=0.1)
    expect(row(page, f"lost-{width}")).to_contain_text(re.compile("invalid 404.*<img", re.S))
    assert b"heron" not in router.get("/llm/requests").raw
    assert fits_the_window(page)


def test_a_key_sees_only_its_own_requests_and_pause_holds_the_list(page, router):
    complete(router, ADMIN_KEY, "of-ops")
    complete(router, KEY, "of-team")
    sign_in(page, router, KEY)
    show(page, "Requests")
    expect(row(page, "of-team")).to_be_visible()
    expect(row(page, "of-ops")).to_have_count(0)
    button(page, "Show all keys").click()
    enter_key(page, ADMIN_KEY)
    expect(row(page, "of-ops")).to_be_visible()
    button(page, "Pause").click()
    complete(router, KEY, "later")
    for _ in range(2):  # the second begins only when the first has been handled
        with page.expect_request("**/requests"):
            pass
    expect(row(page, "later")).to_have_count(0)
    button(page, "Resume").click()
    after_polls(page, row(page, "later"))


def test_a_paused_list_does_not_pass_to_the_next_key(page, router):
    complete(router, ADMIN_KEY, "of-ops")
    sign_in(page, router, ADMIN_KEY)
    show(page, "Requests")
    expect(row(page, "of-ops")).to_be_visible()
    button(page, "Pause").click()
    page.route("**/status", lambda route: route.fulfill(status=401), times=1)  # as if revoked
    enter_key(page, KEY)
    expect(page.locator("#requests-scope")).to_have_text("Only those of team")
    assert row(page, "of-ops").count() == 0
    expect(button(page, "Pause")).to_be_visible()


def start_openai_batch(router, key, bodies):
    lines = "".join(
        json.dumps({"custom_id": f"{n}", "method": "POST", "url": "/v1/completions", "body": body})
        + "\n"
        for n, body in enumerate(bodies)
    )
    form = (
        '--cut\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        '--cut\r\nContent-Disposition: form-data; name="file"; filename="lines.jsonl"\r\n\r\n'
        f"{lines}\r\n--cut--\r\n"
    )
    headers = {"x-api-key": key.encode(), "Content-Type": "multipart/form-data; boundary=cut"}
    file = router.send("POST", "/llm/v1/files", form, headers).ok
    fields = {"input_file_id": file["id"], "endpoint": "/v1/completions"}
    return send(router, key, "/v1/batches", **fields, completion_window="24h").ok["id"]


def start_anthropic_batch(router, key, bodies):
    requests = [{"custom_id": f"r{n}", "params": body} for n, body in enumerate(bodies)]
    return send(router, key, "/v1/messages/batches", requests=requests).ok["id"]


@pytest.mark.parametrize(
    ("start", "question", "cancelled"),
    [
        (start_openai_batch, {"prompt": "The"}, "cancelled"),
        (start_anthropic_batch, {"messages": [user("The")]}, "canceled"),
    ],
)
def test_a_keys_batch_shows_its_progress_and_is_cancelled(page, router, start, question, cancelled):
    body = {"model": "kept", "max_tokens": 400, "ignore_eos": True, **question}
    others = start(router, ADMIN_KEY, [body | {"max_tokens": 1}])
    sign_in(page, router, KEY)
    show(page, "Requests")
    id = start(router, KEY, [body] * 2000)
    batch = page.locator(".batch", has_text=id)
    after_polls(page, batch.get_by_text(re.compile(r"^[1-9]\d* of 2,000 done")))
    expect(batch.locator(".badge")).to_have_text("in progress")
    expect(page.locator(".batch", has_text=others)).to_have_count(0)
    button(batch, f"Cancel {id}").click()
    after_polls(page, batch.locator(".badge").get_by_text(cancelled))
    expect(batch.get_by_role("button")).to_have_count(0)
