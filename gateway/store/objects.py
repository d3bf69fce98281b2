"""The owner, age and size of each stored thing, by which it is found, expired and evicted.

The table of each kind refers to `objects.id` with ON DELETE CASCADE, so that deleting the one row
here deletes all of a thing. Clients' text is kept as bytes, since PostgreSQL's text holds no NUL.
"""

import re
import time
from collections.abc import Collection, Mapping

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Float,
    Index,
    String,
    Table,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from gateway.http.errors import ApiError
from gateway.store.schema import metadata, update_by_key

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
DELETED_AT_ONCE = 200  # objects, by one transaction of a sweep
_CHOSEN_A_KEY = 10_000  # objects to evict, for each time that all sizes are added up
_LONGEST_WORK_SECONDS = 2 * 86400  # a batch, or a response that no node takes, ends after one day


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


def unpin(connection: Connection, n_added: Mapping[str, int]) -> None:
    """Start the retention of objects whose work has ended, and add to the size of each."""
    grown = objects.c.n_bytes + bindparam("n_added")
    statement = update_by_key(objects).values(is_pinned=False, used_at=time.time(), n_bytes=grown)
    connection.execute(statement, [{"key": id, "n_added": n} for id, n in n_added.items()])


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
    is_abandoned = objects.c.used_at < time.time() - _LONGEST_WORK_SECONDS
    is_due = (objects.c.used_at < before) & (~objects.c.is_pinned | is_abandoned)
    some = select(objects.c.id).where(is_due).limit(DELETED_AT_ONCE)
    return connection.execute(delete(objects).where(objects.c.id.in_(some), is_due)).rowcount


def choose_evicted(connection: Connection, max_bytes: int) -> list[str]:
    """Return some of the objects to delete, if all are too large together.

    A key loses its oldest only while it has more than its share, so none can flush out another's.
    """
    size = func.sum(objects.c.n_bytes)
    excess = int(connection.scalar(select(size)) or 0) - max_bytes
    if excess <= 0:
        return []
    by_owner = select(objects.c.owner, size).group_by(objects.c.owner).order_by(size.desc())
    sizes = {owner: int(n_bytes) for owner, n_bytes in connection.execute(by_owner)}
    share = _fair_share(sizes.values(), max_bytes)
    unpinned = select(objects.c.id, objects.c.n_bytes).where(~objects.c.is_pinned)
    oldest = unpinned.order_by(objects.c.used_at).limit(_CHOSEN_A_KEY)
    ids = []
    for owner, n_held in sizes.items():
        if n_held <= share or excess <= 0:
            break
        for id, n_bytes in connection.execute(oldest.filter_by(owner=owner)).all():
            if n_held <= share or excess <= 0:
                break
            ids.append(id)
            n_held -= n_bytes
            excess -= n_bytes
    return ids


def _fair_share(sizes: Collection[int], max_bytes: int) -> int:
    """Return the size to which the largest must be cut, so that all fit together."""
    n_left = max_bytes
    for index, size in enumerate(sorted(sizes)):
        share = n_left // (len(sizes) - index)
        if size > share:
            return share
        n_left -= size
    return max_bytes


def evict(connection: Connection, ids: Collection[str]) -> None:
    """Delete chosen objects, but for those on which work has begun since."""
    connection.execute(delete(objects).where(objects.c.id.in_(ids), ~objects.c.is_pinned))
