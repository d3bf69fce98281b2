import json
import shutil
from contextlib import ExitStack, closing
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.deploy.console.relay import Relay
from tests.deploy.console.steps import ADMIN_KEY, KEY, MARKUP, OTHER_HOST, card, open_chat
from tests.projectors import seeing_model
from tests.server import PATIENCE, Server, eventually
from tests.simgpu.device import SimulatedGpus
from tests.tiny import CHATML

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {OTHER_HOST} 127.0.0.1",
]
SCREENS = {
    "desktop": {"viewport": {"width": 1200, "height": 640}},
    "phone": {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True},
}
ALTERNATING = (
    "{% for m in messages[1:] %}{% if m.role == messages[loop.index0].role %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
)
FORGET = """async () => {
    addEventListener("pagehide", () => (localStorage.clear(), sessionStorage.clear()));
    indexedDB.deleteDatabase("slotpool");
}"""

expect.set_options(timeout=PATIENCE * 1000)


def _config(path, **arrays):
    path.write_text(
        "".join(
            f"[[{name}]]\n" + "".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in t.items())
            for name, tables in arrays.items()
            for t in tables
        )
    )
    return path


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="package")
def servers(tiny_path, folder):
    """They start side by side, and alongside the browser."""
    seeing, projector = seeing_model(folder, "tiles")
    thinking = "{# <think> #}" + ALTERNATING + CHATML
    fixed = [
        {"m": tiny_path, "alias": "tiny", "c": 65536, "np": 2},
        {"m": tiny_path, "alias": MARKUP, "c": 512, "np": 1, "chat_template": thinking},
        {"m": tiny_path, "alias": "embedder", "c": 256, "np": 128, "embeddings": True}
        | {"pooling": "mean"},
        {"m": seeing, "alias": "seeing", "c": 4096, "np": 1, "mmproj": projector},
    ]
    on_demand = [
        {"m": tiny_path, "alias": "kept", "c": 512, "np": 2, "pin": True, "workers": 1},
        {"m": tiny_path, "alias": "spare", "c": 8192, "np": 1, "workers": 1},
    ]
    keys = [
        {"name": "team", "key": KEY},
        {"name": "ops", "key": ADMIN_KEY, "admin": True},
        {"name": "narrow", "key": "only-spare", "models": ["spare"]},
    ]
    router = "--config", _config(folder / "router.toml", models=on_demand, keys=keys)
    router += "--models-max", 2, "--api-prefix", "/llm", "--no-slots", "--cache-dir", folder / "kv"
    gpus, admin = SimulatedGpus().environment, {"x-api-key": ADMIN_KEY}
    with ExitStack() as stack:

        def start(*flags, **options):
            return stack.enter_context(Server(*flags, wait=False, **options))

        yield {
            "pool": start("--config", _config(folder / "pool.toml", models=fixed)),
            "router": start(*router, env=gpus, headers=admin),
        }


@pytest.fixture
def pool(servers):
    """Four fixed models, and no key."""
    servers["pool"].wait_until_ready()
    return servers["pool"]


@pytest.fixture
def router(servers):
    """Under /llm, with named keys and a simulated GPU."""
    servers["router"].wait_until_ready()
    return servers["router"]


@pytest.fixture(scope="package")
def tabs(servers):
    """One of each width for all the tests, because a new one costs more than most of them do."""
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=OFFLINE)) as browser,
    ):
        clipboard = ["clipboard-read", "clipboard-write"]
        yield {
            width: browser.new_context(permissions=clipboard, **screen).new_page()
            for width, screen in SCREENS.items()
        }


@pytest.fixture
def width():
    return "desktop"


@pytest.fixture
def page(tabs, width, servers):
    """Every test also shows that no script fails, and that nothing leaves the page's origin."""
    tab, origins, faults, streams = tabs[width], set(), [], set()

    def note_request(request):
        origins.add(request.url.split("/")[2])
        streams.add(request.headers.get("x-conversation-id"))

    listeners = {
        "request": note_request,
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        "dialog": lambda dialog: (
            dialog.type == "alert" and faults.append(dialog.message),
            dialog.accept(),
        ),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_default_timeout(PATIENCE * 1000)
    tab.set_viewport_size(SCREENS[width]["viewport"])
    tab.emulate_media(color_scheme="light", reduced_motion="reduce")
    yield tab
    origin = tab.url.split("/")[2]
    tab.unroute_all(behavior="ignoreErrors")
    tab.evaluate(FORGET)
    tab.goto("about:blank")
    tab.context.set_offline(False)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    for stream in filter(None, streams):  # they outlive their page
        servers["pool"].send("DELETE", f"/v1/stream?conv_id={quote(stream)}")
    assert origins == {origin}
    assert faults == []


@pytest.fixture
def console(page, pool):
    page.goto(pool.url)
    expect(page.locator("#health")).to_have_text("Ready")
    return page


@pytest.fixture
def chat(page, pool):
    return open_chat(page, pool.url)


@pytest.fixture
def other_tab(chat):
    """A second tab of the same browser."""
    faults = []
    with closing(chat.context.new_page()) as tab:
        tab.set_default_timeout(PATIENCE * 1000)
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("dialog", lambda dialog: dialog.accept())
        yield open_chat(tab, chat.url.removesuffix("/#chat"))
        if not tab.is_closed():
            tab.goto("about:blank")  # so that it writes nothing after the first tab has forgotten
    assert faults == []


@pytest.fixture
def relay(pool):
    with Relay(pool.port) as relay:
        yield relay


@pytest.fixture
def spare(page, router):
    """The card of the model that is not pinned, which is unloaded again after the test."""
    yield card(page, "spare")
    router.post("/llm/models/unload", model="spare")
    eventually(lambda: router.get("/llm/v1/models/spare").ok["state"] == "unloaded")
