"""Batches, from their creation to their end. batches_lines.py has the lines that wait in them.

A transaction that changes a batch or its lines first locks the batch's row. A line's row is deleted
in the transaction that adds its result, so each line gets exactly one.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

from sqlalchemy import (
    Column,
    Connection,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Row,
    String,
    Table,
    delete,
    insert,
    select,
    update,
)

from gateway.store import files, objects
from gateway.store.objects import objects as all_objects
from gateway.store.schema import metadata

_RESULTS = "results"  # the kind of an output file while its batch runs
_PINNED_SHARE = 0.75  # of --store-size; beyond it, results would be evicted as soon as they end


class State(StrEnum):
    """Where a batch is in its life."""

    STAGED = auto()  # its lines are being written
    RUNNING = auto()
    STOPPING = auto()  # its remaining lines are getting the result that its `StopReason` gives
    ENDED = auto()


class StopReason(StrEnum):
    """Why a batch ends before all its lines have run."""

    CANCELLED = auto()
    EXPIRED = auto()
    STORE_FULL = auto()


class Outcome(StrEnum):
    """How a line ended. Each has a count in its batch."""

    SUCCEEDED = auto()
    ERRORED = auto()
    CANCELLED = auto()
    EXPIRED = auto()


class LineResult(NamedTuple):
    """A line's result, as its dialect's JSON with a newline."""

    number: int
    outcome: Outcome
    data: bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """A batch's row."""

    id: str
    endpoint: str
    # The objects whose parts are its results. Anthropic's batches hold their own.
    output_id: str
    error_id: str
    created_at: float
    expires_at: float
    input_file_id: str | None = None
    metadata_json: bytes = b"null"
    output_lifetime: int | None = None  # seconds
    state: State = State.STAGED
    stop_reason: StopReason | None = None
    stopped_at: float | None = None
    ended_at: float | None = None
    n_lines: int = 0
    n_succeeded: int = 0
    n_errored: int = 0
    n_cancelled: int = 0
    n_expired: int = 0

    @property
    def n_failed(self) -> int:
        return self.n_errored + self.n_cancelled + self.n_expired

    @property
    def file_ids(self) -> list[str]:
        """The ids of its output file and its error file, if it has such files."""
        return [] if self.output_id == self.id else [self.output_id, self.error_id]


batches = Table(
    "batches",
    metadata,
    Column("id", ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("endpoint", String, nullable=False),
    Column("output_id", String, nullable=False),
    Column("error_id", String, nullable=False),
    Column("created_at", Float, nullable=False),
    Column("expires_at", Float, nullable=False),
    Column("input_file_id", String),
    Column("metadata_json", LargeBinary, nullable=False),
    Column("output_lifetime", Integer),
    Column("state", String, nullable=False),
    Column("stop_reason", String),
    Column("stopped_at", Float),
    Column("ended_at", Float),
    Column("n_lines", Integer, nullable=False),
    *(Column(f"n_{outcome}", Integer, nullable=False) for outcome in Outcome),
    Index("batches_by_state", "state"),
)


def stage(connection: Connection, batch: Batch, owner: str) -> None:
    for id in (batch.id, *batch.file_ids):
        files.stage(connection, id, owner)
    objects.touch(connection, batch.id, len(batch.metadata_json))
    connection.execute(insert(batches), asdict(batch))


def start(connection: Connection, id: str, kind: str, n_lines: int) -> Batch:
    """Show a staged batch to its owner, and let its lines run."""
    files.publish(connection, id, kind, pinned=True)
    batch = _change(connection, id, state=State.RUNNING, n_lines=n_lines)
    for file_id in batch.file_ids:
        files.publish(connection, file_id, _RESULTS, pinned=True)
    return _end_if_answered(connection, batch)


def find(connection: Connection, kind: str, id: str, owner: str) -> Batch:
    """Return an owner's batch, or raise a 404."""
    objects.require(connection, kind, id, owner)
    row = connection.execute(select(batches).filter_by(id=id)).first()
    if row is None:
        raise objects.not_found(kind, id)
    return _as_batch(row)


def list_batches(connection: Connection, kind: str, owner: str, page: files.Page) -> list[Batch]:
    """Return a page of an owner's batches, and one more if there is one."""
    found = select(batches).join(all_objects).filter_by(owner=owner, kind=kind)
    return list(map(_as_batch, connection.execute(files.limit_to_page(found, page))))


def lock(connection: Connection, id: str) -> Batch | None:
    """Keep other nodes from changing a batch until the transaction ends, and return it."""
    row = connection.execute(select(batches).filter_by(id=id).with_for_update()).first()
    return _as_batch(row) if row else None


def stop(connection: Connection, id: str, reason: StopReason) -> Batch | None:
    """Let no more of a batch's lines start, unless it has stopped already."""
    batch = lock(connection, id)
    if batch is None or batch.state is not State.RUNNING:
        return batch
    return _change(connection, id, state=State.STOPPING, stop_reason=reason, stopped_at=time.time())


def find_due_to_stop(connection: Connection) -> list[str]:
    """Return the batches that are stopping, or whose time is over."""
    has_expired = (batches.c.state == State.RUNNING) & (batches.c.expires_at < time.time())
    due = select(batches.c.id).where((batches.c.state == State.STOPPING) | has_expired)
    return list(connection.scalars(due))


def stop_if_store_is_full(connection: Connection, store_mib: int) -> None:
    """Stop the batch with the most results, if work under way is about to fill the store."""
    if files.count_pinned_bytes(connection) <= _PINNED_SHARE * store_mib * 2**20:
        return
    if connection.scalar(select(batches.c.id).filter_by(state=State.STOPPING).limit(1)):
        return  # its end may make enough room
    running = select(batches.c.id).filter_by(state=State.RUNNING)
    with_output = running.join(all_objects, all_objects.c.id == batches.c.output_id)
    if id := connection.scalar(with_output.order_by(all_objects.c.n_bytes.desc()).limit(1)):
        stop(connection, id, StopReason.STORE_FULL)


def keep_unfinished(connection: Connection) -> None:
    """Keep the batches that wait for capacity, and their results, from outliving --store-days."""
    ids = select(batches.c.id, batches.c.output_id, batches.c.error_id)
    rows = connection.execute(ids.filter_by(state=State.RUNNING)).all()
    objects.refresh(connection, {id for row in rows for id in row})


def add_results(connection: Connection, batch: Batch, results: Sequence[LineResult]) -> Batch:
    """Add results to a batch that is locked or staged, and end it if they were its last."""
    outputs = []
    errors = []
    for result in results:
        part = files.Part(result.number, result.data)
        if result.outcome is Outcome.SUCCEEDED:
            outputs.append(part)
        else:
            errors.append(part)
    files.add_parts(connection, batch.output_id, outputs)
    files.add_parts(connection, batch.error_id, errors)
    if not results:
        return batch
    counts = Counter(f"n_{result.outcome}" for result in results)
    sums = {name: batches.c[name] + n for name, n in counts.items()}
    return _end_if_answered(connection, _change(connection, batch.id, **sums))


def _end_if_answered(connection: Connection, batch: Batch) -> Batch:
    if batch.state is State.STAGED or batch.n_succeeded + batch.n_failed < batch.n_lines:
        return batch
    objects.touch(connection, batch.id, pinned=False)
    kinds = ("output", batch.n_succeeded), ("error", batch.n_failed)
    for id, (name, n_results) in zip(batch.file_ids, kinds, strict=False):
        if n_results:
            filename = f"{batch.id}_{name}.jsonl"
            files.publish_file(connection, id, filename, "batch_output", batch.output_lifetime)
        else:
            connection.execute(delete(all_objects).filter_by(id=id))
    return _change(connection, batch.id, state=State.ENDED, ended_at=time.time())


def _change(connection: Connection, id: str, **values: Any) -> Batch:
    changed = update(batches).filter_by(id=id).values(values).returning(batches)
    return _as_batch(connection.execute(changed).one())


def _as_batch(row: Row[Any]) -> Batch:
    fields = row._asdict()
    fields["state"] = State(row.state)
    fields["stop_reason"] = StopReason(row.stop_reason) if row.stop_reason else None
    return Batch(**fields)
