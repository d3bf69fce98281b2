"""The store's own promises, on SQLite and on PostgreSQL."""

import asyncio
import importlib
import pkgutil
import stat
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import literal, select, text, update

import gateway.store
from gateway.config.command import read_command
from gateway.config.flags import SettingsError
from gateway.config.settings import ServerSettings
from gateway.http.errors import ApiError
from gateway.store import nodes, objects
from gateway.store.errors import StoreOff, StoreUnavailable
from gateway.store.schema import metadata
from gateway.store.store import Store
from gateway.store.upkeep import sweep
from tests.postgres import Postgres

MIB = 2**20


async def add(store, id, owner="ann", n_bytes=1, **options):
    await store.write(lambda c: objects.add(c, "file", id, owner, n_bytes, **options))


async def ids(store):
    return await store.read(lambda c: set(c.scalars(select(objects.objects.c.id))))


async def test_the_migrations_make_the_tables_that_the_code_declares(store):
    for module in pkgutil.iter_modules(gateway.store.__path__, "gateway.store."):
        importlib.import_module(module.name)
    assert (
        await store.read(lambda c: compare_metadata(MigrationContext.configure(c), metadata)) == []
    )


async def test_servers_that_start_together_migrate_once(store_location):
    stores = [Store(store_location) for _ in range(4)]
    await asyncio.gather(*(add(store, f"f{n}") for n, store in enumerate(stores)))
    assert len(await ids(stores[0])) == 4
    await asyncio.gather(*(store.close() for store in stores))


@pytest.mark.parametrize(("id", "owner"), [("f", "bob"), ("g", "ann"), ("f\0", "ann")])
async def test_another_keys_object_is_as_missing_as_any_other(store, id, owner):
    await add(store, "f")
    with pytest.raises(ApiError) as raised:
        await store.erase(lambda c: objects.remove(c, "file", id, owner))
    assert (raised.value.status, await ids(store)) == (404, {"f"})


async def test_what_is_older_than_the_retention_goes(store):
    for id in ("old", "new"):
        await add(store, id)
    aged = (
        update(objects.objects).filter_by(id="old").values(used_at=objects.objects.c.used_at - 9e4)
    )
    await store.write(lambda c: c.execute(aged))
    await sweep(store, ServerSettings(store_days=1))
    assert await ids(store) == {"new"}


async def test_the_key_that_stores_most_loses_its_oldest_but_not_what_is_at_work(store):
    await add(store, "bobs", "bob", MIB)
    await add(store, "running", "ann", MIB, pinned=True)
    for n in range(5):
        await add(store, f"ann{n}", "ann", MIB)
    await sweep(store, ServerSettings(store_mib=4))
    assert await ids(store) == {"bobs", "running", "ann3", "ann4"}


async def test_one_keys_running_work_is_kept_and_flushes_out_no_other_keys_things(store):
    await add(store, "bobs", "bob")
    await add(store, "running", "ann", 5 * MIB, pinned=True)
    await add(store, "anns", "ann")
    await sweep(store, ServerSettings(store_mib=4))
    assert await ids(store) == {"bobs", "running"}
    await sweep(store, ServerSettings(store_days=0))
    assert await ids(store) == {"running"}


async def test_keys_of_one_size_lose_equally_in_few_transactions(store, monkeypatch):
    owners = {f"{owner}{n}": owner for n in range(40) for owner in ("ann", "bob")}
    await store.write(
        lambda c: [objects.add(c, "file", id, owner, MIB) for id, owner in owners.items()]
    )
    writes = []
    write = store.write
    monkeypatch.setattr(store, "write", lambda change: writes.append(change) or write(change))
    await sweep(store, ServerSettings(store_mib=4))
    assert await ids(store) == {"ann38", "ann39", "bob38", "bob39"}
    assert len(writes) == 3  # to expire, to evict and to purge


async def test_a_node_is_dead_once_its_lease_has_ended(store):
    def is_dead(connection):
        return connection.scalar(select(nodes.is_dead(connection, literal("one"))))

    assert await store.read(is_dead)
    await store.write(partial(nodes.renew_lease, node_id="one"))
    assert not await store.read(is_dead)
    await store.write(partial(nodes.end_lease, node_id="one"))
    assert await store.read(is_dead)


async def test_a_later_releases_tables_are_left_alone(store, store_location, caplog):
    await store.write(lambda c: c.execute(text("UPDATE alembic_version SET version_num = '999'")))
    older = Store(store_location)
    with pytest.raises(StoreUnavailable):
        await ids(older)
    assert "a later release" in caplog.text
    await older.close()


async def test_the_file_is_private_and_is_made_at_first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    store = Store("")
    assert (store.exists, list(tmp_path.iterdir())) == (False, [])
    await add(store, "f")
    folder = tmp_path / "slotpool"
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    await store.close()


async def test_what_is_deleted_is_in_no_file(tmp_path):
    def is_on_disk():
        return any(b"secret-id" in path.read_bytes() for path in tmp_path.iterdir())

    store = Store(str(tmp_path / "store.sqlite"))
    await add(store, "secret-id")
    assert is_on_disk()
    await store.erase(lambda c: objects.remove(c, "file", "secret-id", "ann"))
    assert not is_on_disk()
    await store.close()


async def test_a_full_disk_is_named_and_reads_go_on(tmp_path, caplog):
    def fill(connection):
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        objects.add(connection, "file", "g", "x" * MIB, 1)

    store = Store(str(tmp_path / "store.sqlite"))
    await add(store, "f")
    for _ in range(3):
        with pytest.raises(StoreUnavailable, match="its disk is full"):
            await store.write(fill)
        assert await ids(store) == {"f"}
    assert caplog.text.count("the store is unavailable") == 1
    await store.close()


async def test_it_works_again_once_the_database_is_back(monkeypatch):
    monkeypatch.setattr("gateway.store.store._RETRY_SECONDS", 0)
    with Postgres() as postgres:
        store = Store(postgres.new_database())
        await add(store, "f")
        postgres.stop()
        with pytest.raises(StoreUnavailable):
            await ids(store)
        postgres.start()
        assert await ids(store) == {"f"}
        await store.close()


async def test_a_store_that_is_off_refuses():
    with pytest.raises(StoreOff):
        await ids(Store("off"))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://u:hunter2@db/name",
        "mysql://u:hunter2@db/name",
        "postgresql://u:hunter2/name",
        "postgresql://u:a@hunter2@db/name",
    ],
)
def test_a_url_that_cannot_work_is_refused_at_the_start_and_not_quoted(url):
    with pytest.raises(SettingsError, match="postgresql://") as raised:
        read_command(["--store", url], ServerSettings, environment={})
    assert "hunter2" not in str(raised.value)


def test_a_home_folder_that_is_unknown_or_closed_stops_no_server(tmp_path, caplog):
    assert not Store("~nobody-has-this-name/store.sqlite").is_enabled
    assert "give --store" in caplog.text
    assert not Store(str(tmp_path / ("x" * 300))).exists  # even root gets an OSError for this


async def test_a_change_that_is_too_late_for_its_client_is_rolled_back(store):
    late = partial(objects.add, kind="file", id="late", owner="ann", n_bytes=1)
    await store.write_in_time(partial(late, id="early"))
    with pytest.raises(StoreUnavailable):
        await store.write_in_time(late, seconds=0)
    assert await ids(store) == {"early"}
