"""Stored responses. Each has only its own items, and names the response that it continues."""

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
    func,
    insert,
    select,
)

from gateway.store import conversations, items, objects
from gateway.store.items import ROW_BYTES, Item
from gateway.store.schema import metadata, update_by_key

KIND = "response"
UNFINISHED = ("queued", "in_progress")
_ANSWERED = ("completed", "incomplete")

responses = Table(
    "responses",
    metadata,
    Column("id", String, ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("status", String, nullable=False),
    Column("previous_id", String),
    Column("conversation_id", String),
    Column("conversation_end", Integer),  # the conversation's items before it were its history
    Column("body", LargeBinary, nullable=False),  # JSON, as a client gets it
)


class Origin(NamedTuple):
    """What a response continues."""

    previous_id: str | None = None
    conversation_id: str | None = None
    conversation_end: int | None = None
    sources: Sequence[str] = ()  # the ids of all that its history came from


class Snapshot(NamedTuple):
    """A response at one time."""

    id: str
    status: str
    body: bytes
    output: Sequence[Item] = ()


class Ending(NamedTuple):
    """A background response with its last status."""

    response: Snapshot
    n_step_bytes: int  # of all its steps


def add(
    connection: Connection, owner: str, response: Snapshot, origin: Origin, given: Sequence[Item]
) -> None:
    """Add a response with its input, and keep its history for as long as it is kept itself."""
    own = [*given, *response.output]
    n_bytes = ROW_BYTES + len(response.body) + items.size_of(own)
    is_running = response.status in UNFINISHED
    objects.add(connection, KIND, response.id, owner, n_bytes, pinned=is_running)
    row = {
        "id": response.id,
        "status": response.status,
        "previous_id": origin.previous_id,
        "conversation_id": origin.conversation_id,
        "conversation_end": origin.conversation_end,
        "body": response.body,
    }
    connection.execute(insert(responses), row)
    added = items.add(connection, response.id, 0, own)
    if origin.conversation_id and response.status in _ANSWERED:
        conversations.append(connection, origin.conversation_id, added)
    if origin.sources:
        objects.refresh(connection, origin.sources)


def set_bodies(connection: Connection, changed: Sequence[Snapshot]) -> None:
    rows = [{"key": each.id, "status": each.status, "body": each.body} for each in changed]
    connection.execute(update_by_key(responses), rows)


def finish(connection: Connection, endings: Sequence[Ending]) -> None:
    """Give unfinished responses their output and their last status, and count their steps' size."""
    parent_id = items.items.c.parent_id
    n_given = select(func.count()).where(parent_id == responses.c.id).scalar_subquery()
    query = select(
        responses.c.id,
        responses.c.conversation_id,
        func.length(responses.c.body).label("n_body_bytes"),
        n_given.label("n_given"),
    ).where(responses.c.id.in_([response.id for response, _ in endings]))
    stored = {row.id: row for row in connection.execute(query)}
    n_added = {}
    item_rows = []
    extended = []
    for response, n_step_bytes in endings:
        before = stored[response.id]
        n_new = n_step_bytes + len(response.body) + items.size_of(response.output)
        n_added[response.id] = n_new - before.n_body_bytes
        item_rows += items.as_rows(response.id, before.n_given, response.output)
        if before.conversation_id and response.status in _ANSWERED:
            extended.append((before.conversation_id, response.id))

    objects.unpin(connection, n_added)
    set_bodies(connection, [response for response, _ in endings])
    if item_rows:
        connection.execute(insert(items.items), item_rows)
    for conversation_id, id in sorted(extended):  # so that two nodes never deadlock
        conversations.append(connection, conversation_id, items.read(connection, parent_id == id))


def read_body(connection: Connection, id: str, owner: str) -> bytes:
    """Return an owner's response as JSON, or raise a 404."""
    query = select(responses.c.body).filter_by(id=id).join(objects.objects).filter_by(owner=owner)
    body: bytes | None = connection.scalar(query) if objects.is_id(id) else None
    if body is None:
        raise objects.not_found(KIND, id)
    return body


def read_status(connection: Connection, id: str, owner: str) -> str:
    """Return the status of an owner's response, or raise a 404."""
    query = select(responses.c.status).filter_by(id=id).join(objects.objects).filter_by(owner=owner)
    status: str | None = connection.scalar(query) if objects.is_id(id) else None
    if status is None:
        raise objects.not_found(KIND, id)
    return status
