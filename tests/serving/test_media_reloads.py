"""An image is computed once, through the unloading of its model and a restart of the server."""

import pytest

from tests.dying.faults import FaultyServer
from tests.projectors import image_part, picture, seeing_model, text_part
from tests.server import EXACT, eventually
from tests.tiny import tiny_model

IMAGE = image_part(picture(1, 200, 192))
SIZES = "-c", 2048, "-np", 1, *EXACT


def ask(server, before="Look: ", **fields):
    """The reply, and how many of the prompt's tokens were computed."""
    parts = [text_part(before * 20), IMAGE, text_part("What is it? " * 10)]
    reply = server.chat(parts, ignore_eos=True, max_tokens=32, **fields).ok
    timings = reply["timings"]
    return reply["choices"][0]["message"], timings["prompt_n"]


def listed(server, name):
    return server.get(f"/v1/models/{name}").ok


def test_a_routers_model_sees_with_the_projector_in_its_folder_each_time_that_it_loads(tmp_path):
    (tmp_path / "seeing").mkdir()
    seeing_model(tmp_path / "seeing", "m-rope")
    tiny_model(tmp_path / "blind.gguf")
    flags = "--models-dir", tmp_path, "--models-max", 1, *SIZES
    with FaultyServer(*flags, env={"LLAMA_CACHE": str(tmp_path / ".cache")}) as router:
        assert listed(router, "seeing")["architecture"]["input_modalities"] == ["text", "image"]
        assert listed(router, "blind")["architecture"]["input_modalities"] == ["text"]
        first, n_cold = ask(router, model="seeing")
        assert (
            "image input is not supported" in router.chat([IMAGE], model="blind").error()["message"]
        )
        eventually(lambda: listed(router, "seeing")["status"]["value"] == "unloaded")
        with router.fault("die-encoding"):
            again, n_warm = ask(router, model="seeing")
            assert again == first and n_warm <= 64 < n_cold
            assert ask(router, "Other words. ", model="seeing")[1] > n_cold
        assert router.metric("slotpool_failovers_total") == 0
        assert router.metric("slotpool_pauses_total") == 0
        router.post("/models/unload", model="seeing").ok
        eventually(lambda: not router.workers)
        assert router.chat([image_part(picture(2))], model="seeing").ok


@pytest.mark.parametrize("kind", ["m-rope", "hybrid m-rope"])
def test_an_image_and_its_encoding_outlive_a_restart_on_the_disk(tmp_path, kind):
    model, projector = seeing_model(tmp_path, kind)
    flags = "-m", model, "-mm", projector, "--cache-dir", tmp_path / "cache", *SIZES
    with FaultyServer(*flags) as server:
        first, n_cold = ask(server)
        server.process.terminate()
        assert server.wait() == 0
    with FaultyServer(*flags) as server, server.fault("die-encoding"):
        again, n_warm = ask(server)
        assert again == first and n_warm <= 64 < n_cold
        assert server.metric("slotpool_cache_tier_hits_total", tier="disk") == 1
        assert ask(server, "Other words. ")[1] > n_cold
        assert server.metric("slotpool_failovers_total") == 0
        assert server.metric("slotpool_pauses_total") == 0
