"""Usage in the store, when the database is slow or the users are many."""

from functools import partial

import pytest

from gateway.http.caller import ANONYMOUS
from gateway.http.errors import ApiError
from gateway.store.errors import StoreUnavailable
from gateway.store.usage import UsageQuery, add_up
from gateway.telemetry.usage import UsageTable


@pytest.mark.parametrize("is_committed", [True, False])
async def test_a_save_that_seemed_to_fail_counts_once(store, monkeypatch, is_committed):
    async def write_and_fail(change, write=store.write):
        if is_committed:
            await write(change)
        raise StoreUnavailable("it took too long")

    table = UsageTable(store)
    table.add_request(ANONYMOUS, "", "model", refused=False)
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(store, "write", write_and_fail)
        await table.save()
    table.add_request(ANONYMOUS, "", "model", refused=False)
    await table.save()
    [row] = await store.read(partial(add_up, query=UsageQuery()))
    assert row.totals.requests == 2


async def test_a_sum_with_too_many_rows_is_refused_and_not_cut(store, monkeypatch):
    monkeypatch.setattr("gateway.store.usage.MAX_ROWS", 2)
    table = UsageTable(store)
    for user in "abc":
        table.add_request(ANONYMOUS, user, "model", refused=False)
    await table.save()
    assert len(await store.read(partial(add_up, query=UsageQuery()))) == 1
    with pytest.raises(ApiError, match="limit is 2 rows"):
        await store.read(partial(add_up, query=UsageQuery(by_user=True)))
