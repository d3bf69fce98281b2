import pytest


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory):
    """Every run converts anew. Only the downloads are kept."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLOTPOOL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
