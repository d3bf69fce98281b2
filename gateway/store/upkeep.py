"""The store's timers: this node's lease, retention, and the limit on size."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from sqlalchemy import Connection

from gateway.config.settings import ServerSettings
from gateway.store import nodes, objects, usage
from gateway.store.errors import StoreError
from gateway.store.store import Store

_SWEEP_SECONDS = 5.0
_DAY = 86400


class NodeLease:
    """Renews this node's lease for as long as it holds any work."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._n_holders = 0
        self._was_renewed = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the lease alive during the block. The claim itself calls `nodes.renew_lease`."""
        self._n_holders += 1
        self._was_renewed = True
        try:
            yield
        finally:
            self._n_holders -= 1

    async def run(self) -> None:
        while True:
            await asyncio.sleep(nodes.RENEW_SECONDS)
            if self._n_holders:
                with suppress(StoreError):
                    await self._store.write(partial(nodes.renew_lease, node_id=self._store.node_id))

    async def end(self) -> None:
        if self._was_renewed:
            with suppress(StoreError):
                await self._store.write(partial(nodes.end_lease, node_id=self._store.node_id))


async def sweep_for_ever(store: Store, settings: Callable[[], ServerSettings]) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        if store.exists:
            with suppress(StoreError):
                await sweep(store, settings())


async def sweep(store: Store, settings: ServerSettings) -> None:
    """Delete what is older than --store-days, and then what is beyond --store-size."""

    def expire_some(connection: Connection) -> int:
        now = time.time()
        usage.expire(connection, now)
        return objects.expire(connection, now - settings.store_days * _DAY)

    has_deleted = False
    while await store.write(expire_some):
        has_deleted = True
    # Choosing reads every row, so it must not hold SQLite's one write lock.
    choose = partial(objects.choose_evicted, max_bytes=settings.store_mib * 2**20)
    while ids := await store.read(choose):
        for start in range(0, len(ids), objects.DELETED_AT_ONCE):
            some = ids[start : start + objects.DELETED_AT_ONCE]
            await store.write(partial(objects.evict, ids=some))
        has_deleted = True
    if has_deleted:
        await store.erase(lambda _: None)
