"""Files, and the parts in which their content and a batch's results are kept.

What takes several transactions to write is first *staged*. No client can see a staged object, and
one that a dead server left behind is deleted.
"""

import secrets
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Select,
    String,
    Table,
    delete,
    func,
    insert,
    select,
    update,
)

from gateway.http.errors import ApiError
from gateway.store import objects
from gateway.store.objects import objects as all_objects
from gateway.store.schema import metadata

S = TypeVar("S", bound=Select[Any])

FILE = "file"
PART_BYTES = 2**18
ROW_BYTES = 100  # that a row is taken to cost beside its content
_STAGED = "staged"
_NEW_WORK_SHARE = 0.5  # of --store-size; the rest is for results, and for all that is finished
_PARTS_A_READ = 1000

files = Table(
    "files",
    metadata,
    Column("id", ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("filename", LargeBinary, nullable=False),
    Column("purpose", String, nullable=False),
    Column("n_bytes", BigInteger, nullable=False),
    Column("expires_at", Float),
    Index("files_by_expiry", "expires_at"),
)

parts = Table(
    "file_parts",
    metadata,
    Column("object_id", ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),  # in their order, from 1, perhaps with gaps
    Column("data", LargeBinary, nullable=False),
)

Index("objects_by_pin", all_objects.c.is_pinned)


class File(NamedTuple):
    """What is known of a file, beside its content."""

    id: str
    filename: bytes
    purpose: str
    n_bytes: int
    expires_at: float | None
    created_at: float


class Part(NamedTuple):
    """A piece of a file."""

    number: int
    data: bytes


class Page(NamedTuple):
    """Which part of a list to read. The ids need not exist any more."""

    limit: int
    after: str = ""
    oldest_first: bool = False


_FILES = select(files, all_objects.c.created_at).join_from(files, all_objects)


def make_id(prefix: str) -> str:
    """Return a new id. Ids sort by age, so a list can go on after one that was deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def stage(connection: Connection, id: str, owner: str) -> None:
    objects.add(connection, _STAGED, id, owner, ROW_BYTES, pinned=True)


def publish(connection: Connection, id: str, kind: str, *, pinned: bool) -> None:
    """Give a staged object the kind under which it is found."""
    values = {"kind": kind, "is_pinned": pinned, "used_at": time.time()}
    if not connection.execute(update(all_objects).filter_by(id=id).values(values)).rowcount:
        raise ApiError(408, "the upload paused for so long that it was dropped")


def discard_staged(connection: Connection, ids: Sequence[str]) -> None:
    connection.execute(delete(all_objects).filter_by(kind=_STAGED).where(all_objects.c.id.in_(ids)))


def count_pinned_bytes(connection: Connection) -> int:
    """Return the size of all work that is under way, which cannot be evicted."""
    size = select(func.sum(all_objects.c.n_bytes)).filter_by(is_pinned=True)
    return int(connection.scalar(size) or 0)


def check_room(connection: Connection, n_bytes: int, store_mib: int) -> None:
    """Raise a 413 unless new work of this size fits beside the work that is under way."""
    limit = _NEW_WORK_SHARE * store_mib
    if count_pinned_bytes(connection) + n_bytes > limit * 2**20:
        problem = f"uploads and unfinished batches may take {limit:g} MiB, half of --store-size"
        raise ApiError(413, f"the store has no room for this: {problem}")


def add_parts(connection: Connection, id: str, added: Sequence[Part]) -> None:
    objects.touch(connection, id, sum(len(part.data) + ROW_BYTES for part in added))
    if added:
        connection.execute(insert(parts), [part._asdict() | {"object_id": id} for part in added])


def count_bytes(connection: Connection, id: str) -> int:
    size = select(func.sum(func.length(parts.c.data))).filter_by(object_id=id)
    return int(connection.scalar(size) or 0)


def read_parts(connection: Connection, id: str, after: int) -> list[Part]:
    """Return the parts that follow a number, as many as make about `PART_BYTES`."""
    following = (parts.c.object_id == id) & (parts.c.number > after)
    sizes = select(func.length(parts.c.data)).where(following).order_by(parts.c.number)
    ends = accumulate(connection.scalars(sizes.limit(_PARTS_A_READ)).all())
    n_parts = 1 + sum(end < PART_BYTES for end in ends)
    found = select(parts.c.number, parts.c.data).where(following).order_by(parts.c.number)
    return [Part(*row) for row in connection.execute(found.limit(n_parts))]


def publish_file(
    connection: Connection, id: str, filename: str, purpose: str, lifetime: int | None
) -> None:
    """Make a file of an object's parts. With a `lifetime`, it is deleted after so many seconds."""
    publish(connection, id, FILE, pinned=False)
    row = {"id": id, "filename": filename.encode(errors="replace"), "purpose": purpose}
    expires_at = time.time() + lifetime if lifetime else None
    n_bytes = count_bytes(connection, id)
    connection.execute(insert(files), row | {"n_bytes": n_bytes, "expires_at": expires_at})


def find_file(connection: Connection, id: str, owner: str, param: str | None = None) -> File:
    """Return an owner's file, or raise a 404."""
    objects.require(connection, FILE, id, owner, param)
    row = connection.execute(_FILES.where(files.c.id == id)).first()
    if row is None:
        raise objects.not_found(FILE, id, param)
    return File(*row)


def list_files(connection: Connection, owner: str, page: Page, purpose: str) -> list[File]:
    """Return a page of an owner's files, and one more if there is one."""
    found = _FILES.where(all_objects.c.owner == owner, all_objects.c.kind == FILE)
    if purpose:
        found = found.where(files.c.purpose == purpose)
    return [File(*row) for row in connection.execute(limit_to_page(found, page))]


def limit_to_page(found: S, page: Page) -> S:
    """Make a query of objects give one page, and one more row if there is one."""
    id = all_objects.c.id
    if page.after:
        found = found.where(id > page.after if page.oldest_first else id < page.after)
    return found.order_by(id if page.oldest_first else id.desc()).limit(page.limit + 1)


def delete_overdue(connection: Connection, staged_seconds: float) -> int:
    """Delete expired files, and staged objects that nobody has added to for so long."""
    now = time.time()
    has_expired = all_objects.c.id.in_(select(files.c.id).where(files.c.expires_at < now))
    n_expired = connection.execute(delete(all_objects).where(has_expired)).rowcount
    staged = delete(all_objects).filter_by(is_pinned=True, kind=_STAGED)
    abandoned = staged.where(all_objects.c.used_at < now - staged_seconds)
    return n_expired + connection.execute(abandoned).rowcount
