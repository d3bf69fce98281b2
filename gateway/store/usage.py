"""What each key and user has used of each model, by the hour, summed over all nodes."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Float,
    LargeBinary,
    String,
    Table,
    delete,
    func,
    select,
)

from gateway.http.errors import ApiError
from gateway.store.schema import metadata, upsert

HOUR = 3600
MAX_ROWS = 50_000  # of one sum; clients choose their users' names, and so the number of rows
_KEPT_SECONDS = 400 * 24 * HOUR


@dataclass(slots=True)
class Totals:
    """The sums over some requests."""

    requests: int = 0
    refusals: int = 0
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    generated_tokens: int = 0
    waiting_seconds: float = 0.0

    def add(self, other: "Totals") -> None:
        for name in _COUNTERS:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Bucket(NamedTuple):
    """Whose requests a row counts, and when they ended."""

    hour: int  # the Unix time at which it began
    owner: str
    end_user: bytes
    model: str


class UsageQuery(NamedTuple):
    """Which rows to add up. None leaves that open."""

    since: int | None = None
    until: int | None = None
    owner: str | None = None
    end_user: bytes | None = None
    by_user: bool = False


class UsageRow(NamedTuple):
    """One sum. `end_user` is None unless the query was by user."""

    owner: str
    model: str
    end_user: bytes | None
    first_hour: int
    totals: Totals


_COUNTERS = [field.name for field in fields(Totals)]

usage = Table(
    "usage",
    metadata,
    Column("hour", BigInteger, primary_key=True),
    Column("owner", String, primary_key=True),
    Column("end_user", LargeBinary, primary_key=True),
    Column("model", String, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in _COUNTERS[:-1]),
    Column("waiting_seconds", Float, nullable=False),
)


saves = Table(
    "usage_saves",
    metadata,
    Column("node_id", String, primary_key=True),
    Column("number", BigInteger, nullable=False),  # of its last save
    Column("saved_at", Float, nullable=False),
)


def add(
    connection: Connection, node_id: str, number: int, buckets: Mapping[Bucket, Totals]
) -> None:
    """Add the totals of a node's numbered save. A save that is repeated counts once."""
    save = {"number": number, "saved_at": time.time()}
    recording = upsert(connection, saves).values(node_id=node_id, **save)
    if_newer = recording.on_conflict_do_update(
        index_elements=["node_id"], set_=save, where=saves.c.number < number
    )
    if connection.scalar(if_newer.returning(saves.c.number)) is None:
        return
    statement = upsert(connection, usage)
    sums = {name: usage.c[name] + statement.excluded[name] for name in _COUNTERS}
    # In one order, so that two nodes never deadlock.
    rows = [bucket._asdict() | asdict(buckets[bucket]) for bucket in sorted(buckets)]
    connection.execute(
        statement.on_conflict_do_update(index_elements=Bucket._fields, set_=sums), rows
    )


def add_up(connection: Connection, query: UsageQuery) -> list[UsageRow]:
    groups = [usage.c.owner, usage.c.model]
    if query.by_user:
        groups.append(usage.c.end_user)
    sums = [func.sum(usage.c[name]).label(name) for name in _COUNTERS]
    statement = select(*groups, func.min(usage.c.hour).label("first_hour"), *sums)
    if query.since is not None:
        statement = statement.where(usage.c.hour > query.since - HOUR)
    if query.until is not None:
        statement = statement.where(usage.c.hour < query.until)
    if query.owner is not None:
        statement = statement.where(usage.c.owner == query.owner)
    if query.end_user is not None:
        statement = statement.where(usage.c.end_user == query.end_user)
    rows = []
    for row in connection.execute(
        statement.group_by(*groups).order_by(*groups).limit(MAX_ROWS + 1)
    ):
        counts = [int(getattr(row, name)) for name in _COUNTERS[:-1]]
        totals = Totals(**dict(zip(_COUNTERS, counts, strict=False)))
        totals.waiting_seconds = row.waiting_seconds
        end_user = row.end_user if query.by_user else None
        rows.append(UsageRow(row.owner, row.model, end_user, row.first_hour, totals))
    if len(rows) > MAX_ROWS:
        problem = f"the limit is {MAX_ROWS} rows; ask for fewer with since, until, key or user"
        raise ApiError(400, problem)
    return rows


def expire(connection: Connection, now: float) -> None:
    connection.execute(delete(usage).where(usage.c.hour < now - _KEPT_SECONDS))
    connection.execute(delete(saves).where(saves.c.saved_at < now - _KEPT_SECONDS))
