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
    update,
)

from gateway.store import conversations, items, objects
from gateway.store.items import ROW_BYTES, Item
from gateway.store.schema import metadata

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


def set_body(connection: Connection, response: Snapshot) -> None:
    values = {"status": response.status, "body": response.body}
    connection.execute(update(responses).filter_by(id=response.id).values(values))


def finish(connection: Connection, response: Snapshot, n_step_bytes: int) -> None:
    """Give an unfinished response its output and its last status, and count its steps' size."""
    id = response.id
    is_own = items.items.c.parent_id == id
    n_items = select(func.count()).where(is_own).scalar_subquery()
    query = select(responses.c.conversation_id, func.length(responses.c.body), n_items)
    conversation_id, n_replaced, n_given = connection.execute(
        query.where(responses.c.id == id)
    ).one()
    n_added = n_step_bytes + len(response.body) - n_replaced + items.size_of(response.output)
    objects.touch(connection, id, n_added, pinned=False)
    set_body(connection, response)
    items.add(connection, id, n_given, response.output)
    if conversation_id and response.status in _ANSWERED:
        conversations.append(connection, conversation_id, items.read(connection, is_own))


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
