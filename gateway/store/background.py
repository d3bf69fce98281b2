"""Background responses: who generates each, and its output so far, in numbered steps.

A node generates a response under a `Hold`. Each claim and each release raises the row's epoch, and
every write first locks the row and compares the epoch. So a node that was paused, or a write that
was late, changes nothing. The row is deleted when its response ends, and the steps stay.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import (
    Column,
    Connection,
    Float,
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

from gateway.store import nodes, objects, responses
from gateway.store.items import ROW_BYTES
from gateway.store.schema import metadata, update_by_key, upsert

background = Table(
    "background",
    metadata,
    Column("id", String, ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("model", String, nullable=False),
    Column("holder", String),  # a node's id
    Column("epoch", Integer, nullable=False),
    Column("n_crashes", Integer, nullable=False),  # of its holders, since its last token
    Column("fingerprint", String),  # this and the next three are a `Start`
    Column("n_cached", Integer),
    Column("prompt_seconds", Float),
    Column("task", LargeBinary),
    Column("request", LargeBinary, nullable=False),  # JSON, with its history in `input`
)

steps = Table(
    "response_steps",
    metadata,
    Column("response_id", String, ForeignKey("objects.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("next_sequence", Integer, nullable=False),
    Column("events", LargeBinary, nullable=False),
    Column("tokens", LargeBinary, nullable=False),
    Column("text", LargeBinary, nullable=False),
    Column("mu", Float),
    Column("decode_seconds", Float, nullable=False),
)


class Hold(NamedTuple):
    """The right to write one response."""

    id: str
    epoch: int


class Step(NamedTuple):
    """Some of a response's events, and the output that they were made of."""

    number: int
    next_sequence: int  # the sequence number of the event after its last
    events: bytes  # server-sent events
    tokens: bytes = b""
    text: bytes = b""  # UTF-8
    mu: float | None = None  # the state of Mirostat or adaptive-p after its tokens
    decode_seconds: float = 0.0  # since the response's first token

    @property
    def n_bytes(self) -> int:
        return ROW_BYTES + len(self.events) + len(self.tokens) + len(self.text)


class Start(NamedTuple):
    """What a response's first token was generated from."""

    fingerprint: str  # of the weights and the chat template
    n_cached: int
    prompt_seconds: float
    task: bytes  # a frame of the workers' protocol


class Update(NamedTuple):
    """A response's next step, and what changes with it."""

    hold: Hold
    step: Step
    response: responses.Snapshot | None = None  # if its status has changed
    start: Start | None = None  # with the first tokens under this hold
    n_earlier_bytes: int = 0  # of its steps before this one

    @property
    def is_last(self) -> bool:
        return self.response is not None and self.response.status not in responses.UNFINISHED


class Orphan(NamedTuple):
    """A response whose holder is dead, or that has none."""

    id: str
    epoch: int
    owner: str
    model: str
    created_at: float
    n_crashes: int  # with that of its holder

    @property
    def hold(self) -> Hold:
        """The hold that a claim of it gives."""
        return Hold(self.id, self.epoch + 1)


class Saved(NamedTuple):
    """All that a node needs to go on with a response."""

    request: bytes
    body: bytes
    start: Start | None
    steps: list[Step]


def add(
    connection: Connection, hold: Hold, node_id: str, model: str, request: bytes, first: Step
) -> None:
    nodes.renew_lease(connection, node_id)
    row = {"model": model, "holder": node_id, "n_crashes": 0, "request": request}
    connection.execute(insert(background), hold._asdict() | row)
    connection.execute(insert(steps), {"response_id": hold.id, **first._asdict()})


def read_epochs(
    connection: Connection, ids: Collection[str], *, lock: bool = False
) -> dict[str, int]:
    """Return the epochs of those of the responses that have not ended."""
    query = select(background.c.id, background.c.epoch).where(background.c.id.in_(ids))
    if lock:  # in one order, so that two transactions never deadlock
        query = query.order_by(background.c.id).with_for_update()
    return {row.id: row.epoch for row in connection.execute(query)}


def apply(connection: Connection, updates: Sequence[Update]) -> dict[str, int]:
    """Make the updates whose holds are valid, and return the epochs that their responses had.

    Many updates take as few statements as one. An update whose commit was not confirmed may be
    repeated.
    """
    epochs = read_epochs(connection, [each.hold.id for each in updates], lock=True)
    step_rows = []
    start_rows = []
    begun = []
    endings = []
    for (id, epoch), step, response, start, n_earlier_bytes in updates:
        if epochs.get(id) != epoch:
            continue
        step_rows.append({"response_id": id, **step._asdict()})
        if start:
            start_rows.append({"key": id, "n_crashes": 0, **start._asdict()})
        if response and response.status in responses.UNFINISHED:
            begun.append(response)
        elif response:
            endings.append(responses.Ending(response, n_earlier_bytes + step.n_bytes))

    if step_rows:
        connection.execute(upsert(connection, steps).on_conflict_do_nothing(), step_rows)
    if start_rows:
        connection.execute(update_by_key(background), start_rows)
    if begun:
        responses.set_bodies(connection, begun)
    if endings:
        ids = [ending.response.id for ending in endings]
        connection.execute(delete(background).where(background.c.id.in_(ids)))
        responses.finish(connection, endings)
    return epochs


def read_steps(
    connection: Connection, id: str, number: int = 0, sequence: int = 0, limit: int | None = None
) -> list[Step]:
    """Return the steps from a number on, without those whose events all precede `sequence`."""
    query = (
        select(*(steps.c[name] for name in Step._fields))
        .where(steps.c.response_id == id, steps.c.number >= number)
        .where(steps.c.next_sequence > sequence)
    )
    return [Step(*row) for row in connection.execute(query.order_by(steps.c.number).limit(limit))]


def has_steps(connection: Connection, id: str) -> bool:
    """Return whether a response was made in the background."""
    first = select(steps.c.number).filter_by(response_id=id, number=0)
    return connection.scalar(first) is not None


def find_holds(connection: Connection, node_id: str) -> list[Hold]:
    query = select(background.c.id, background.c.epoch).filter_by(holder=node_id)
    return [Hold(*row) for row in connection.execute(query)]


def release(connection: Connection, holds: Sequence[Hold]) -> None:
    """Let any node claim these responses at once."""
    for id, epoch in sorted(holds):
        row = update(background).filter_by(id=id, epoch=epoch)
        connection.execute(row.values(holder=None, epoch=epoch + 1))


def find_orphans(connection: Connection) -> list[Orphan]:
    """Return the responses that no living node holds, oldest first."""
    row = background.c
    created_at = objects.objects.c.created_at
    query = (
        select(row.id, row.epoch, objects.objects.c.owner, row.model, created_at)
        .add_columns(row.n_crashes, row.holder)
        .join(objects.objects)
        .where(nodes.is_dead(connection, row.holder))
        .order_by(created_at)
    )
    orphans = []
    for *columns, holder in connection.execute(query):
        orphan = Orphan(*columns)
        orphans.append(orphan._replace(n_crashes=orphan.n_crashes + 1) if holder else orphan)
    return orphans


def claim(connection: Connection, orphan: Orphan, node_id: str) -> bool:
    """Take `orphan.hold` for this node. Return False if another node was first, or is alive."""
    unchanged = select(background.c.id).filter_by(id=orphan.id, epoch=orphan.epoch)
    free = unchanged.where(nodes.is_dead(connection, background.c.holder))
    if connection.scalar(free.with_for_update(skip_locked=True)) is None:
        return False
    nodes.renew_lease(connection, node_id)
    values = {"holder": node_id, "epoch": orphan.hold.epoch, "n_crashes": orphan.n_crashes}
    connection.execute(update(background).filter_by(id=orphan.id).values(values))
    return True


def load(connection: Connection, id: str) -> Saved | None:
    """Return what is stored of a response, or None if it has ended."""
    table = responses.responses
    query = select(background, table.c.body).where(
        background.c.id == id, table.c.id == background.c.id
    )
    row = connection.execute(query).first()
    if row is None:
        return None
    start = Start(*(getattr(row, name) for name in Start._fields)) if row.task else None
    return Saved(row.request, row.body, start, read_steps(connection, id))
