"""The metrics of loading, media and reloads, against what clients did."""

import signal
import time

import pytest

from tests.projectors import image_part, picture, seeing_model
from tests.server import Server, eventually
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (home := tmp_path_factory.mktemp("metrics")).joinpath("models/sees").mkdir(parents=True)
    seeing_model(home / "models/sees", "tiles")
    tiny_model(home / "models/plain.gguf")
    (home / "config.toml").write_text('models-dir = "models"\nmodels-max = 1\nc = 2048\n')
    return home


@pytest.fixture(scope="module")
def router(home):
    with Server("--config", home / "config.toml") as server:
        yield server


def statuses(server):
    samples = server.samples("slotpool_model_status")
    return sorted((each.labels["model"], each.labels["status"]) for each in samples if each.value)


def test_a_load_is_timed_and_only_the_request_that_waited_for_it_is_counted(router):
    assert statuses(router) == [("plain", "unloaded"), ("sees", "unloaded")]
    started = time.monotonic()
    router.complete(model="plain").ok
    elapsed = time.monotonic() - started
    router.complete(model="plain").ok
    assert statuses(router) == [("plain", "loaded"), ("sees", "unloaded")]
    assert [router.metric("slotpool_model_replicas", model=m) for m in ("plain", "sees")] == [1, 0]
    assert router.metric("slotpool_model_wait_seconds_count") == 1
    waited = router.metric("slotpool_model_wait_seconds_sum", model="plain")
    assert 0 < router.metric("slotpool_model_load_seconds_total") <= waited < elapsed


def test_an_image_counts_in_every_request_and_is_encoded_once(router):
    cat, dog = picture(1), picture(2)
    for image in (cat, cat, dog):
        router.chat([image_part(image)], model="sees", max_tokens=1).ok
    assert router.metric("slotpool_media_files_total", model="sees") == 3
    assert router.metric("slotpool_media_bytes_total") == 2 * len(cat) + len(dog)
    each = router.metric("slotpool_media_tokens_total") / 3
    eventually(lambda: router.metric("slotpool_worker_encoded_tokens_total") == 2 * each > 0)
    assert router.metric("slotpool_worker_encode_seconds_total", model="sees") > 0


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": "file://cat.png"}}, "source"),
        (image_part(b"no picture"), "content"),
    ],
)
def test_a_refused_file_counts_by_its_cause(router, part, cause):
    router.chat([part], model="sees").error(400)
    assert router.metric("slotpool_media_rejections_total", cause=cause) == 1


def test_a_failed_reload_shows_until_one_succeeds(router, home):
    sound = (config := home / "config.toml").read_text()
    assert router.metric("slotpool_reload_failed") == 0
    config.write_text(sound + "temp = warm\n")
    router.process.send_signal(signal.SIGHUP)
    eventually(lambda: router.metric("slotpool_reload_failed") == 1)
    config.write_text(sound)
    router.get("/models?reload=1").ok
    assert router.metric("slotpool_reload_failed") == 0
