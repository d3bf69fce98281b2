"""Reads the stored items that a request names, in a few queries however many they are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, literal, select, tuple_

from gateway.http.errors import ApiError, invalid
from gateway.store import conversations
from gateway.store.items import Location, item_size, items, locate
from gateway.store.objects import is_id, not_found, objects
from gateway.store.responses import KIND, UNFINISHED, Origin, responses

MAX_CHAIN = 4096  # responses that continue each other
_PREVIOUS = "previous_response_id"
_LOCATIONS_A_QUERY = 500


class HistoryQuery(NamedTuple):
    """What a request names in the store."""

    owner: str
    previous_id: str
    conversation_id: str
    references: Mapping[str, str]  # items' ids, by the fields that name them


class History(NamedTuple):
    """The items that were found, as JSON."""

    origin: Origin
    earlier: list[bytes]
    referenced: list[bytes]  # in the order of the references
    n_bytes: int


class HistoryTooLarge(Exception):
    """The items were not read, because they have more bytes than the caller has room for."""

    def __init__(self, n_bytes: int) -> None:
        self.n_bytes = n_bytes


class _Sources(NamedTuple):
    origin: Origin
    conversation_end: int = 0  # unless it is 0, the first source is a conversation


def read_history(connection: Connection, query: HistoryQuery, max_bytes: int) -> History:
    """Return the items, or raise a 404 if any is missing: a shorter history would be wrong."""
    origin, conversation_end = _find_sources(connection, query)
    locations = _locate_references(connection, query)
    is_earlier: ColumnElement[bool] = items.c.parent_id.in_(origin.sources)
    if conversation_end:
        is_response = items.c.parent_id != origin.sources[0]
        is_earlier &= is_response | (items.c.position < conversation_end)
    n_bytes = int(connection.scalar(select(func.sum(item_size)).where(is_earlier)) or 0)
    n_bytes += sum(location.n_bytes for location in locations)
    if n_bytes > max_bytes:
        raise HistoryTooLarge(n_bytes)

    ranks = {id: rank for rank, id in enumerate(origin.sources)}
    selected = select(items.c.parent_id, items.c.position, items.c.data).where(is_earlier)
    rows = sorted(connection.execute(selected), key=lambda row: (ranks[row[0]], row[1]))
    # On PostgreSQL, each query sees the deletions that were made since the one before.
    n_left = connection.scalar(select(func.count()).where(objects.c.id.in_(origin.sources)))
    if n_left != len(origin.sources):
        raise _broken_chain_error(_PREVIOUS if query.previous_id else "conversation")
    referenced = _read_referenced(connection, query, locations)
    return History(origin, [row.data for row in rows], referenced, n_bytes)


def _find_sources(connection: Connection, query: HistoryQuery) -> _Sources:
    if query.previous_id:
        return _follow_chain(connection, query.previous_id, query.owner)
    if not query.conversation_id:
        return _Sources(Origin())
    found = conversations.find(connection, query.conversation_id, query.owner, "conversation")
    end = found.next_position
    return _Sources(Origin(None, found.id, end, [found.id] if end else []), end)


def _follow_chain(connection: Connection, id: str, owner: str) -> _Sources:
    """Find a response and all that it continues, with one recursive query."""
    columns = [column for column in responses.c if column is not responses.c.body]
    last = select(*columns, literal(1).label("depth")).join(objects)
    chain = last.where(responses.c.id == id, objects.c.owner == owner).cte(recursive=True)
    earlier = select(*columns, chain.c.depth + 1).where(responses.c.id == chain.c.previous_id)
    chain = chain.union_all(earlier.where(chain.c.depth < MAX_CHAIN))
    oldest_first = select(chain).order_by(chain.c.depth.desc())
    rows = connection.execute(oldest_first).all() if is_id(id) else []
    if not rows:
        raise not_found(KIND, id, _PREVIOUS)
    if rows[-1].status in UNFINISHED:
        raise invalid(_PREVIOUS, f"that response is still {rows[-1].status}; wait for its end")
    if len(rows) == MAX_CHAIN:
        problem = f"the limit is a chain of {MAX_CHAIN} responses; begin another with its items"
        raise invalid(_PREVIOUS, problem)
    first = rows[0]
    if first.previous_id:
        raise _broken_chain_error(_PREVIOUS)
    sources = [row.id for row in rows]
    if first.conversation_end:
        sources.insert(0, first.conversation_id)
    return _Sources(Origin(id, sources=sources), first.conversation_end or 0)


def _broken_chain_error(param: str) -> ApiError:
    problem = "a part of its history has been deleted, or has expired; send the items in input"
    return ApiError(404, f"{param}: {problem}", param)


def _locate_references(connection: Connection, query: HistoryQuery) -> list[Location]:
    if not query.references:
        return []
    found = locate(connection, set(query.references.values()), query.owner)
    for field, id in query.references.items():
        if id not in found:
            raise not_found("item", id, field)
    return [found[id] for id in query.references.values()]


def _read_referenced(
    connection: Connection, query: HistoryQuery, locations: Sequence[Location]
) -> list[bytes]:
    keys = [(each.parent_id, each.position) for each in locations]
    columns = items.c.parent_id, items.c.position
    found = {}
    for start in range(0, len(keys), _LOCATIONS_A_QUERY):
        some = keys[start : start + _LOCATIONS_A_QUERY]
        parents = {parent_id for parent_id, _ in some}  # SQLite finds its index only by these
        wanted = items.c.parent_id.in_(parents), tuple_(*columns).in_(some)
        for row in connection.execute(select(*columns, items.c.data).where(*wanted)):
            found[row.parent_id, row.position] = row.data
    for (field, id), key in zip(query.references.items(), keys, strict=True):
        if key not in found:
            raise not_found("item", id, field)
    return [found[key] for key in keys]
