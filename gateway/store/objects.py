"""The owner, age and size of each stored thing, by which it is found, expired and evicted.

The table of each kind refers to `objects.id` with ON DELETE CASCADE, so that deleting the one row
here deletes all of a thing. Clients' text is kept as bytes, since PostgreSQL's text holds no NUL.
"""

import re
import time
from collections.abc import Collection

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Float,
    Index,
    String,
    Table,
    delete,
    func,
    insert,
    select,
    update,
)

from gateway.http.errors import ApiError
from gateway.store.schema import metadata

objects = Table(
    "objects",
    metadata,
    Column("id", String, primary_key=True),
    Column("kind", String, nullable=False),
    Column("owner", String, nullable=False),  # `Caller.owner`
    Column("created_at", Float, nullable=False),
    Column("used_at", Float, nullable=False),  # its retention counts from here
    Column("n_bytes", BigInteger, nullable=False),
    Column("is_pinned", Boolean, nullable=False),  # work is under way, so it is not evicted
    Index("objects_by_owner", "owner", "kind", "created_at"),
    Index("objects_by_age", "used_at"),
)

_ID = re.compile(r"[\w-]{1,128}", re.ASCII)
_FRESH_SECONDS = 60
_BATCH = 200  # objects that one transaction deletes


def not_found(kind: str, id: str, param: str | None = None) -> ApiError:
    return ApiError(404, f"there is no {kind} with the id {id[:128]!r}", param)


def is_id(text: str) -> bool:
    """Return whether a client's text could be one of our ids, and so is safe to look up."""
    return bool(_ID.fullmatch(text))


def add(
    connection: Connection, kind: str, id: str, owner: str, n_bytes: int, *, pinned: bool = False
) -> None:
    now = time.time()
    row = {"id": id, "kind": kind, "owner": owner, "n_bytes": n_bytes, "is_pinned": pinned}
    connection.execute(insert(objects), row | {"created_at": now, "used_at": now})


def require(
    connection: Connection, kind: str, id: str, owner: str, param: str | None = None
) -> None:
    """Raise a 404 unless this owner has the object. Another key's looks like a missing one."""
    mine = select(objects.c.id).filter_by(id=id, kind=kind, owner=owner)
    if not is_id(id) or connection.scalar(mine) is None:
        raise not_found(kind, id, param)


def touch(connection: Connection, id: str, n_added: int = 0, *, pinned: bool | None = None) -> None:
    """Start an object's retention again, add to its size, and pin or unpin it."""
    values = {"used_at": time.time(), "n_bytes": objects.c.n_bytes + n_added}
    if pinned is not None:
        values["is_pinned"] = pinned
    connection.execute(update(objects).where(objects.c.id == id).values(values))


def refresh(connection: Connection, ids: Collection[str]) -> None:
    """Start the retention of many objects again, but for those that are fresh or being written."""
    now = time.time()
    is_stale = objects.c.id.in_(ids) & (objects.c.used_at < now - _FRESH_SECONDS)
    stale = select(objects.c.id).where(is_stale).with_for_update(skip_locked=True, key_share=True)
    connection.execute(update(objects).where(objects.c.id.in_(stale)).values(used_at=now))


def remove(connection: Connection, kind: str, id: str, owner: str) -> None:
    """Delete an object and all its rows, or raise a 404. Run this through `Store.erase`."""
    require(connection, kind, id, owner)
    connection.execute(delete(objects).where(objects.c.id == id))


def expire(connection: Connection, before: float) -> int:
    """Delete some of the objects that were last used before a time, and return their number."""
    expired = select(objects.c.id).where(objects.c.used_at < before).limit(_BATCH)
    return connection.execute(delete(objects).where(objects.c.id.in_(expired))).rowcount


def evict(connection: Connection, max_bytes: int) -> int:
    """Delete some objects if all are too large together, and return their number.

    The key that stores the most loses its oldest, so that no key can flush out another's.
    """
    size = func.sum(objects.c.n_bytes)
    excess = int(connection.scalar(select(size)) or 0) - max_bytes
    if excess <= 0:
        return 0
    unpinned = ~objects.c.is_pinned
    by_owner = select(objects.c.owner, size).where(unpinned).group_by(objects.c.owner)
    largest = connection.execute(by_owner.order_by(size.desc()).limit(2)).all()
    if not largest:
        return 0
    if len(largest) == 2:  # it loses only its lead, and then the next key's turn may come
        excess = min(excess, max(int(largest[0][1] - largest[1][1]), 1))
    oldest = select(objects.c.id, objects.c.n_bytes).where(unpinned).filter_by(owner=largest[0][0])
    ids = []
    for id, n_bytes in connection.execute(oldest.order_by(objects.c.used_at).limit(_BATCH)).all():
        if excess > 0:
            ids.append(id)
            excess -= n_bytes
    connection.execute(delete(objects).where(objects.c.id.in_(ids)))
    return len(ids)
