"""Where a draft model or an MTP head comes from."""

import pytest

from protocol.launch.model import ModelSettings
from protocol.launch.values import SpecType
from tests.tiny import tiny_model
from tests.worker.models.test_hub import go_down
from worker.models.drafts import resolve_draft
from worker.models.resolve import resolve

MTP = {"speculation": (SpecType.DRAFT_MTP,)}


@pytest.fixture
def headed(hub):
    (folder := hub.root / "me/headed").mkdir()
    parts = {"m-Q4_K_M": "trunk", "m-Q8_0": "", "mtp-m-F16": "head", "mtp-m-Q4_0": "head"}
    for name, only in parts.items():
        tiny_model(folder / f"{name}.gguf", architecture="qwen35", only=only)
    return hub


def found(repo="me/headed", **settings):
    model = resolve(repo=repo, offline=settings.get("offline", False))
    path = resolve_draft(ModelSettings(hf_repo=repo, **settings), model)
    return path and path.name


def test_a_head_comes_with_a_model_that_lacks_one_and_is_there_without_the_hub(headed):
    assert found() is found("me/headed:Q8_0", **MTP) is found("me/gguf", **MTP) is None
    assert not any("mtp" in file for file in headed.downloads)
    assert found(**MTP) == "mtp-m-Q4_0.gguf"
    go_down(headed)
    assert found(**MTP) == found(**MTP, offline=True) == "mtp-m-Q4_0.gguf"


def test_a_draft_repository_gives_its_head_only_if_that_is_asked_for(headed):
    assert found("me/gguf", draft_hf_repo="me/headed", **MTP) == "mtp-m-Q4_0.gguf"
    assert found("me/gguf", draft_hf_repo="me/headed") == "m-Q4_K_M.gguf"
