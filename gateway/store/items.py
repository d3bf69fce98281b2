"""The items of responses and of conversations: messages, reasoning, calls and their results."""

import secrets
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Connection,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    String,
    Table,
    func,
    insert,
    select,
)

from gateway.store.objects import is_id, not_found, objects
from gateway.store.schema import metadata

ROW_BYTES = 200  # that a row and its indexes take beside its data
_PAGE_BYTES = 2**20

items = Table(
    "items",
    metadata,
    Column("parent_id", String, ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("id", String, nullable=False),  # no other item of its parent has it
    Column("is_output", Boolean, nullable=False),  # of a response
    Column("data", LargeBinary, nullable=False),  # JSON, as it was sent
    Index("items_by_id", "id"),
)
item_size = func.length(items.c.data)


class Item(NamedTuple):
    """One item. One whose id is empty, or taken in its parent, gets a new id when it is added."""

    id: str
    data: bytes
    is_output: bool = False


class PageQuery(NamedTuple):
    """Which items to list."""

    after: str | None
    limit: int
    is_ascending: bool


class Page(NamedTuple):
    """Some of a parent's items."""

    items: list[Item]
    has_more: bool


class Location(NamedTuple):
    """Where an item is stored, and its size."""

    parent_id: str
    position: int
    n_bytes: int


def size_of(some: Sequence[Item]) -> int:
    return sum(ROW_BYTES + len(item.data) for item in some)


def add(connection: Connection, parent_id: str, start: int, new: Sequence[Item]) -> list[Item]:
    """Add items at the positions from `start` on, and return them with the ids that they got."""
    taken: set[str] = set()
    if start:
        taken.update(connection.scalars(select(items.c.id).filter_by(parent_id=parent_id)))
    added = []
    for item in new:
        is_usable = is_id(item.id) and item.id not in taken
        id = item.id if is_usable else f"item_{secrets.token_hex(12)}"
        taken.add(id)
        added.append(item._replace(id=id))
    if added:
        connection.execute(insert(items), as_rows(parent_id, start, added))
    return added


def as_rows(parent_id: str, start: int, new: Sequence[Item]) -> list[dict[str, Any]]:
    """Return the rows of items whose ids are free in their parent."""
    return [
        {"parent_id": parent_id, "position": position, **item._asdict()}
        for position, item in enumerate(new, start)
    ]


def read(connection: Connection, *conditions: ColumnElement[bool]) -> list[Item]:
    """Return the items of one parent that meet the conditions, in order."""
    query = select(items.c.id, items.c.data, items.c.is_output).where(*conditions)
    return [Item(*row) for row in connection.execute(query.order_by(items.c.position))]


def find_position(connection: Connection, parent_id: str, id: str, param: str | None = None) -> int:
    """Return the position of one of a parent's items, or raise a 404."""
    query = select(items.c.position).filter_by(parent_id=parent_id, id=id)
    position: int | None = connection.scalar(query) if is_id(id) else None
    if position is None:
        raise not_found("item", id, param)
    return position


def find(connection: Connection, parent_id: str, id: str) -> Item:
    """Return one of a parent's items, or raise a 404."""
    wanted = items.c.parent_id == parent_id, items.c.id == id
    found = read(connection, *wanted) if is_id(id) else []
    if not found:
        raise not_found("item", id)
    return found[0]


def read_page(connection: Connection, parent_id: str, page: PageQuery) -> Page:
    """Return a page of a conversation's items, or of a response's input.

    A page of large items has fewer than its limit, and at least one.
    """
    position = items.c.position
    listed = (items.c.parent_id == parent_id) & ~items.c.is_output
    query = select(position, item_size).where(listed).limit(page.limit + 1)
    if page.after is not None:
        after = find_position(connection, parent_id, page.after, "after")
        query = query.where(position > after if page.is_ascending else position < after)
    order = position.asc() if page.is_ascending else position.desc()
    rows = connection.execute(query.order_by(order)).all()
    totals = accumulate(n_bytes for _, n_bytes in rows[: page.limit])
    n_shown = max(sum(total <= _PAGE_BYTES for total in totals), 1)
    found = read(connection, listed, position.in_([row.position for row in rows[:n_shown]]))
    return Page(found if page.is_ascending else found[::-1], has_more=len(rows) > n_shown)


def locate(connection: Connection, ids: Collection[str], owner: str) -> dict[str, Location]:
    """Find an owner's items by their ids, and leave out those that it does not have.

    An item is copied into each input that has it. The model's own output counts before any copy.
    """
    query = (
        select(items.c.id, items.c.parent_id, items.c.position, item_size)
        .join(objects)
        .where(items.c.id.in_(list(filter(is_id, ids))), objects.c.owner == owner)
        .order_by(items.c.is_output, objects.c.created_at)
    )
    return {id: Location(*location) for id, *location in connection.execute(query)}
