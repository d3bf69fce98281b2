"""What all tables share: their metadata, and the SQL that differs between the two databases."""

from functools import cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Float,
    MetaData,
    Table,
    Update,
    bindparam,
    cast,
    extract,
    func,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite

metadata = MetaData()

_UNIX_EPOCH_JULIAN_DAY = 2440587.5


def database_time(connection: Connection) -> ColumnElement[float]:
    """Return the Unix time by the database's clock, on which all nodes agree."""
    if connection.dialect.name == "sqlite":
        return (func.julianday("now", type_=Float) - _UNIX_EPOCH_JULIAN_DAY) * 86400
    return cast(extract("epoch", func.clock_timestamp()), Float)


def upsert(connection: Connection, table: Table) -> Any:
    """Return an INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table)


@cache
def update_by_key(table: Table) -> Update:
    """Return an UPDATE for many rows, each given as its id under "key" and its new values."""
    return update(table).where(table.c.id == bindparam("key"))
