import pytest

from gateway.store.store import Store


@pytest.fixture
async def store(store_location):
    store = Store(store_location)
    yield store
    await store.close()
