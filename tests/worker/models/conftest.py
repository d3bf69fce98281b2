from pathlib import Path

import pytest


@pytest.fixture
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty cache in place of the user's: the folder where converted files will appear."""
    monkeypatch.setenv("SLOTPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"
