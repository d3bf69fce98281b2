"""Which of the servers that share a store are alive, so that others take over a dead one's work.

A row of work names its holder, which is a `Store.node_id`. Any node may claim a row whose holder
`is_dead`. Every later write names the holder in its WHERE clause, so a node that was only slow
finds that it has lost the row, and two nodes never both go on with it.
"""

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Float,
    String,
    Table,
    delete,
    exists,
    update,
)

from gateway.store.schema import database_time, metadata, upsert

RENEW_SECONDS = 1.0
LEASE_SECONDS = 5.0

nodes = Table(
    "nodes",
    metadata,
    Column("id", String, primary_key=True),
    Column("alive_until", Float, nullable=False),  # by the database's clock
)


def renew_lease(connection: Connection, node_id: str) -> None:
    """Say that a node is alive. Call this in the transaction in which it claims work, too."""
    alive_until = database_time(connection) + LEASE_SECONDS
    renewed = {"alive_until": alive_until}
    # SQLAlchemy compiles an upsert anew each time, so that is only for a node's first lease.
    if connection.execute(update(nodes).filter_by(id=node_id).values(renewed)).rowcount:
        return
    statement = upsert(connection, nodes).values(id=node_id, alive_until=alive_until)
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=renewed))


def end_lease(connection: Connection, node_id: str) -> None:
    """Let other nodes take a node's work at once, and forget the nodes that have died."""
    has_died = nodes.c.alive_until < database_time(connection)
    connection.execute(delete(nodes).where((nodes.c.id == node_id) | has_died))


def is_dead(connection: Connection, holder: ColumnElement[str]) -> ColumnElement[bool]:
    """Return the condition that a column names no living node. NULL names none."""
    return ~exists().where(nodes.c.id == holder, nodes.c.alive_until > database_time(connection))
