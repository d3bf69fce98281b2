"""The unanswered lines of batches, which nodes claim, run and answer.

A line names the node that holds it, as nodes.py describes. Only that node can answer it.
"""

import time
from collections.abc import Callable, Collection, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    String,
    Table,
    delete,
    exists,
    func,
    select,
    tuple_,
    update,
)

from gateway.store import batches, files, nodes, objects
from gateway.store.batches import Batch, LineResult, State, StopReason
from gateway.store.batches import batches as all_batches
from gateway.store.objects import objects as all_objects
from gateway.store.schema import metadata, upsert

T = TypeVar("T")

_LINES_A_STOP = 500  # that one transaction ends

lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("custom_id", LargeBinary, nullable=False),
    Column("model", String, nullable=False),
    Column("sort_key", LargeBinary, nullable=False),
    Column("holder", String),
    Column("body", LargeBinary, nullable=False),
    Index("batch_lines_by_custom_id", "batch_id", "custom_id", unique=True),
    Index("batch_lines_in_order", "batch_id", "model", "sort_key", "number"),
)

models = Table(
    "batch_models",
    metadata,
    Column("batch_id", ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("model", String, primary_key=True),
)

_BACKLOG_COLUMNS = all_objects.c.owner, models.c.model, all_batches.c.endpoint

LineId = tuple[str, int]  # its batch's id, and its number


class NewLine(NamedTuple):
    """A line that is ready to be stored."""

    number: int
    custom_id: bytes  # as JSON
    model: str
    sort_key: bytes  # lines run in this order
    body: bytes


class Line(NamedTuple):
    """A line that a node has claimed."""

    batch_id: str
    endpoint: str
    number: int
    custom_id: bytes
    body: bytes

    @property
    def id(self) -> LineId:
        return self.batch_id, self.number


class Backlog(NamedTuple):
    """The lines of all of one owner's batches for one model and route."""

    owner: str
    model: str
    endpoint: str


class Room(NamedTuple):
    """How much a node would claim. The line that passes `n_bytes` is its last."""

    n_lines: int
    n_bytes: int


def add(connection: Connection, batch_id: str, new: Sequence[NewLine]) -> list[NewLine]:
    """Add the next lines to a staged batch. Skip and return those whose custom_id is taken."""
    added: set[int] = set()
    if new:
        rows = [line._asdict() | {"batch_id": batch_id} for line in new]
        # With RETURNING, each number of rows would leave a large statement in the driver's cache.
        connection.execute(upsert(connection, lines).on_conflict_do_nothing(), rows)
        numbers = select(lines.c.number).filter_by(batch_id=batch_id)
        added = set(connection.scalars(numbers.where(lines.c.number >= new[0].number)))
        rows = [{"batch_id": batch_id, "model": model} for model in {line.model for line in new}]
        connection.execute(upsert(connection, models).on_conflict_do_nothing(), rows)
    sizes = [len(line.body) + files.ROW_BYTES for line in new if line.number in added]
    objects.touch(connection, batch_id, sum(sizes))
    return [line for line in new if line.number not in added]


def find_backlogs(connection: Connection, node_id: str) -> list[Backlog]:
    """Return the backlogs with lines that this node holds or may claim, the oldest first."""
    found = _select_running(_is_free(connection, node_id), *_BACKLOG_COLUMNS)
    grouped = found.group_by(*_BACKLOG_COLUMNS)
    oldest_first = grouped.order_by(func.min(all_batches.c.created_at))
    return [Backlog._make(row) for row in connection.execute(oldest_first)]


def claim(
    connection: Connection, node_id: str, backlog: Backlog, room: Room, known: Collection[LineId]
) -> list[Line]:
    """Take the next lines of a backlog, from its oldest batches.

    `known` are the lines that the node is working on. It takes its other lines again, since it may
    have missed the answer to an earlier claim.
    """
    is_new = tuple_(lines.c.batch_id, lines.c.number).not_in(_pad(known))
    is_wanted = _is_free(connection, node_id) & is_new
    found = _select_running(is_wanted, all_batches.c.id).where(_is_of(backlog))
    in_order = found.order_by(all_batches.c.created_at, all_batches.c.id).limit(room.n_lines)
    claimed: list[Line] = []
    for batch_id in connection.scalars(in_order).all():
        n_bytes = sum(len(line.body) for line in claimed)
        left = Room(room.n_lines - len(claimed), room.n_bytes - n_bytes)
        if min(left) <= 0:
            break
        batch = batches.lock(connection, batch_id)
        if batch and batch.state is State.RUNNING:
            of_model = is_wanted & (lines.c.model == backlog.model)
            claimed += _claim_in_batch(connection, node_id, batch, of_model, left)
    if claimed:
        nodes.renew_lease(connection, node_id)
    return claimed


def answer(
    connection: Connection, node_id: str, batch_id: str, results: Sequence[LineResult]
) -> None:
    """Store the results of the lines that this node still holds, and drop the others."""
    batch = batches.lock(connection, batch_id)
    if batch is None or batch.state is State.ENDED:
        return
    numbers = [result.number for result in results]
    held = _remove(
        connection, batch_id, (lines.c.holder == node_id) & lines.c.number.in_(_pad(numbers))
    )
    batches.add_results(connection, batch, [each for each in results if each.number in held])


def find_lost(connection: Connection, node_id: str, known: Collection[LineId]) -> set[LineId]:
    """Return those of a node's lines that another node has taken, or whose batch has stopped."""
    held = select(lines.c.batch_id, lines.c.number).filter_by(holder=node_id).where(_among(known))
    return set(known) - {(row.batch_id, row.number) for row in connection.execute(held)}


def release(connection: Connection, node_id: str, backlog: Backlog) -> None:
    """Give all of a backlog's lines that this node holds back."""
    is_held = (lines.c.holder == node_id) & (lines.c.model == backlog.model)
    found = _select_running(is_held, all_batches.c.id).where(_is_of(backlog))
    in_order = found.order_by(all_batches.c.created_at, all_batches.c.id)
    for batch_id in connection.scalars(in_order).all():
        batches.lock(connection, batch_id)
        held = update(lines).filter_by(batch_id=batch_id).where(is_held)
        connection.execute(held.values(holder=None))


def end_some(
    connection: Connection, batch_id: str, write_result: Callable[[Batch, int, bytes], LineResult]
) -> bool:
    """End some lines of a batch that is due to stop. Return whether more are left.

    `write_result` is given the batch, and a line's number and custom_id.
    """
    batch = batches.stop(connection, batch_id, StopReason.EXPIRED)
    if batch is None or batch.state is not State.STOPPING:
        return False
    remaining = select(lines.c.number, lines.c.custom_id).filter_by(batch_id=batch_id)
    rows = connection.execute(remaining.limit(_LINES_A_STOP)).all()
    _remove(connection, batch_id, lines.c.number.in_([row.number for row in rows]))
    results = [write_result(batch, row.number, row.custom_id) for row in rows]
    return batches.add_results(connection, batch, results).state is not State.ENDED


def _is_free(connection: Connection, node_id: str) -> ColumnElement[bool]:
    return (lines.c.holder == node_id) | nodes.is_dead(connection, lines.c.holder)


def _pad(values: Collection[T]) -> list[T]:
    """Repeat values up to a power of two, as the driver caches a statement for each length."""
    n_padded = 2 ** (len(values) - 1).bit_length()
    return list(islice(cycle(values), n_padded))


def _is_of(backlog: Backlog) -> ColumnElement[bool]:
    return tuple_(*_BACKLOG_COLUMNS) == backlog


def _among(ids: Collection[LineId]) -> ColumnElement[bool]:
    """Return a condition that these lines meet, and that SQLite can look up by the primary key."""
    batch_ids = {batch_id for batch_id, _ in ids}
    return lines.c.batch_id.in_(batch_ids) & lines.c.number.in_(_pad({number for _, number in ids}))


def _select_running(has: ColumnElement[bool], *columns: ColumnElement[str]) -> Any:
    """Select from the running batches, with each of their models that has such a line."""
    of_model = (lines.c.batch_id == models.c.batch_id) & (lines.c.model == models.c.model)
    joined = all_batches.join(all_objects).join(models)
    is_running = (all_batches.c.state == State.RUNNING) & (all_batches.c.expires_at > time.time())
    return select(*columns).select_from(joined).where(is_running, exists().where(of_model, has))


def _claim_in_batch(
    connection: Connection, node_id: str, batch: Batch, is_wanted: ColumnElement[bool], room: Room
) -> list[Line]:
    sizes = select(lines.c.number, func.length(lines.c.body)).filter_by(batch_id=batch.id)
    first = sizes.where(is_wanted).order_by(lines.c.sort_key, lines.c.number).limit(room.n_lines)
    numbers = []
    n_bytes = 0
    for number, size in connection.execute(first).all():
        if n_bytes < room.n_bytes:
            numbers.append(number)
            n_bytes += size
    chosen = update(lines).filter_by(batch_id=batch.id).where(lines.c.number.in_(_pad(numbers)))
    taken = chosen.values(holder=node_id).returning(lines.c.number, lines.c.custom_id, lines.c.body)
    rows = {row.number: row for row in connection.execute(taken)}
    return [Line(batch.id, batch.endpoint, *rows[number]) for number in numbers]


def _remove(connection: Connection, batch_id: str, which: ColumnElement[bool]) -> set[int]:
    """Delete lines of a batch, and return their numbers."""
    removed = delete(lines).filter_by(batch_id=batch_id).where(which)
    rows = connection.execute(removed.returning(lines.c.number, func.length(lines.c.body))).all()
    objects.touch(connection, batch_id, -sum(size + files.ROW_BYTES for _, size in rows))
    return {number for number, _ in rows}
