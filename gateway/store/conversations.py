"""Conversations: lists of items that precede a response's input, and grow by it."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import (
    Column,
    Connection,
    ForeignKey,
    Integer,
    LargeBinary,
    String,
    Table,
    delete,
    insert,
    select,
    update,
)

from gateway.store import items, objects
from gateway.store.items import ROW_BYTES, Item
from gateway.store.schema import metadata

KIND = "conversation"

conversations = Table(
    "conversations",
    metadata,
    Column("id", String, ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("metadata_json", LargeBinary, nullable=False),
    Column("next_position", Integer, nullable=False),
)


class StoredConversation(NamedTuple):
    """A conversation, without its items."""

    id: str
    created_at: float
    metadata_json: bytes
    next_position: int


def add(
    connection: Connection, id: str, owner: str, metadata_json: bytes, first: Sequence[Item]
) -> None:
    n_bytes = ROW_BYTES + len(metadata_json) + items.size_of(first)
    objects.add(connection, KIND, id, owner, n_bytes)
    row = {"id": id, "metadata_json": metadata_json, "next_position": len(first)}
    connection.execute(insert(conversations), row)
    items.add(connection, id, 0, first)


def find(
    connection: Connection, id: str, owner: str, param: str | None = None
) -> StoredConversation:
    """Return an owner's conversation, or raise a 404."""
    columns = conversations.c
    query = (
        select(
            columns.id, objects.objects.c.created_at, columns.metadata_json, columns.next_position
        )
        .join(objects.objects)
        .where(columns.id == id, objects.objects.c.owner == owner)
    )
    row = connection.execute(query).first() if objects.is_id(id) else None
    if row is None:
        raise objects.not_found(KIND, id, param)
    return StoredConversation(*row)


def set_metadata(connection: Connection, id: str, owner: str, metadata_json: bytes) -> None:
    n_added = len(metadata_json) - len(find(connection, id, owner).metadata_json)
    objects.touch(connection, id, n_added)
    connection.execute(update(conversations).filter_by(id=id).values(metadata_json=metadata_json))


def append(connection: Connection, id: str, new: Sequence[Item]) -> list[Item]:
    """Add items at the end, and return them. A conversation that was deleted takes none."""
    objects.touch(connection, id, items.size_of(new))  # its lock makes other writers wait
    next_position = conversations.c.next_position
    grow = update(conversations).filter_by(id=id).values(next_position=next_position + len(new))
    end = connection.scalar(grow.returning(next_position))
    if end is None:
        return []
    plain = [item._replace(is_output=False) for item in new]
    return items.add(connection, id, end - len(new), plain)


def remove_item(connection: Connection, id: str, owner: str, item_id: str) -> None:
    """Delete one item, or raise a 404. Run this through `Store.erase`."""
    objects.require(connection, KIND, id, owner)
    objects.touch(connection, id)
    position = items.find_position(connection, id, item_id)
    removal = delete(items.items).filter_by(parent_id=id, position=position)
    n_bytes = connection.execute(removal.returning(items.item_size)).scalar_one()
    objects.touch(connection, id, -(ROW_BYTES + n_bytes))
