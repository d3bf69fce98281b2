"""Where the projector comes from."""

import pytest

from protocol.launch.model import ModelSettings
from tests.projectors import tiny_projector
from tests.tiny import tiny_model
from tests.worker.models.test_hub import go_down
from worker.models.errors import ModelError
from worker.models.names import choose_projector
from worker.models.projectors import resolve_projector
from worker.models.resolve import resolve


@pytest.fixture
def seeing(hub):
    (folder := hub.root / "me/seeing").mkdir()
    tiny_model(folder / "m-Q4_K_M.gguf")
    for seed, name in enumerate(["mmproj-F16.gguf", "mmproj-Q8_0.gguf"]):
        tiny_projector(folder / name, seed=seed)
    return hub


def found(repo="", **settings):
    model = resolve(repo=repo or "me/seeing", offline=settings.get("offline", False))
    return resolve_projector(ModelSettings(hf_repo=repo, **settings), model)


@pytest.mark.parametrize(
    ("model", "chosen"),
    [
        ("m-BF16.gguf", "mmproj-f16.gguf"),
        ("Q4/m-Q4_0.gguf", "m.mmproj-Q8_0.gguf"),
        ("a/m.gguf", "a/mmproj.gguf"),
    ],
)
def test_the_nearest_folder_and_then_the_nearest_bits_win(model, chosen):
    files = ["a/mmproj.gguf", "b/mmproj-Q4_0.gguf", "mmproj-f16.gguf", "m.mmproj-Q8_0.gguf"]
    assert choose_projector([model, *files], model) == chosen


def test_it_comes_with_the_model_and_is_there_without_the_hub(seeing):
    assert found("me/seeing", finds_projector=False) is None
    assert found("me/seeing", offline=True) is None
    assert (path := found("me/seeing")).name == "mmproj-Q8_0.gguf"
    assert seeing.downloads == ["m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"]
    go_down(seeing)
    assert found("me/seeing") == found("me/seeing", offline=True) == path


def test_a_model_without_a_usable_one_is_served_as_text(seeing, caplog):
    assert found("me/llama") is None and not caplog.text
    assert found("me/gguf") is None and "is not a projector" in caplog.text


def test_a_url_is_downloaded_once(seeing):
    url, original = (
        f"{seeing.url}/me/seeing/resolve/main/mmproj-F16.gguf",
        seeing.root / "me/seeing",
    )
    path = found(projector_url=url)
    assert path.read_bytes() == (original / "mmproj-F16.gguf").read_bytes()
    assert found(projector_url=url, offline=True) == path
    assert (
        found(projector_url="hf.co/me/seeing/blob/main/mmproj-Q8_0.gguf").name == "mmproj-Q8_0.gguf"
    )
    with pytest.raises(ModelError, match=r"cannot download a projector.*404"):
        found(projector_url=f"{seeing.url}/missing")
