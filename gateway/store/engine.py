"""Connects to SQLite or PostgreSQL, and brings the schema up to date."""

import os
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url, text

N_CONNECTIONS = 4
TIMEOUT_SECONDS = 10
_MIGRATION_LOCK = 0x736C6F74  # PostgreSQL's advisory lock, which one migrating node holds


def is_postgres_url(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def default_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "slotpool" / "store.sqlite"


def open_engine(location: str) -> Engine:
    """Return an engine for a file's path or a PostgreSQL URL, with its tables made."""
    engine = _postgres(location) if is_postgres_url(location) else _sqlite(Path(location))
    try:
        with engine.execution_options(writes=True).begin() as connection:
            _migrate(connection)
    except BaseException:
        engine.dispose()
        raise
    return engine


def _postgres(location: str) -> Engine:
    url = make_url(location).set(drivername="postgresql+psycopg")
    limits = {"connect_timeout": 3, "tcp_user_timeout": 1000 * TIMEOUT_SECONDS}
    engine = create_engine(
        url,
        pool_size=N_CONNECTIONS,
        pool_pre_ping=True,
        hide_parameters=True,  # they hold prompts, and errors are logged
        connect_args={name: value for name, value in limits.items() if name not in url.query},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        # A node that hangs inside a transaction must not keep its locks from the others.
        for setting in ("statement_timeout", "idle_in_transaction_session_timeout"):
            connection.execute(f"SET {setting} = {1000 * TIMEOUT_SECONDS}")
        connection.commit()

    return engine


def _sqlite(path: Path) -> Engine:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():  # closing any descriptor of an open database would drop its locks
        path.touch(mode=0o600)
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        pool_size=N_CONNECTIONS,
        hide_parameters=True,
        connect_args={"timeout": TIMEOUT_SECONDS / 2},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.isolation_level = None  # `begin` below opens the transactions
        for pragma in ("auto_vacuum=INCREMENTAL", "journal_mode=WAL", "synchronous=NORMAL"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute("PRAGMA foreign_keys=ON")
        connection.execute("PRAGMA secure_delete=ON")
        connection.execute("PRAGMA cache_size=-256")  # KiB a connection; the system caches the file

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads first could not wait for the write lock later.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def purge_deleted(engine: Engine) -> bool:
    """Remove deleted rows from SQLite's log, and shrink its file. Return False if it was busy."""
    if engine.dialect.name != "sqlite":
        return True
    connection: Any = engine.raw_connection()
    try:
        connection.executescript("PRAGMA incremental_vacuum")
        is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    finally:
        connection.close()
    return not is_busy


def _migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": _MIGRATION_LOCK})
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "gateway.store:migrations")
    command.upgrade(config, "head")
