import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.tiny import tiny_model
from tests.worker.models.standin import Hub
from tests.worker.models.synthetic import write_checkpoint

SPLIT = [f"big/m-F16-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.fixture
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty cache in place of the user's: the folder where converted files will appear."""
    monkeypatch.setenv("SLOTPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def hub(tmp_path: Path, cache: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    root = tmp_path / "hub"
    (root / "me/gguf/big").mkdir(parents=True)
    for seed, file in enumerate(["m-Q4_K_M.gguf", "m-Q8_0.gguf", "a-mmproj-Q4_K_M.gguf", *SPLIT]):
        tiny_model(
            root / "me/gguf" / file, seed=seed, metadata={"split.count": 2 * (file in SPLIT)}
        )
    shutil.copytree(root / "me/gguf", root / "gated/gguf")
    write_checkpoint(root / "me/llama", shards=2)
    with Hub(root) as server:
        # The client reads its environment once, on import.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name in ("LLAMA_CACHE", "HF_HUB_CACHE", "MODEL_ENDPOINT"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
