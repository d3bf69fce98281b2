"""/usage: the requests and tokens of each key and user."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web

from gateway.http.errors import invalid
from gateway.http.exchange import Access, Route, reply
from gateway.routes.call import Call
from gateway.routes.respond import sized_reply
from gateway.store.errors import StoreError
from gateway.store.usage import UsageQuery, UsageRow, add_up

_LATEST = 2**40  # as a Unix time
_ROW_BYTES = 200  # of JSON


async def usage(call: Call) -> web.Response:
    """Totals by key and model: the caller's own, or for an admin those of all."""
    service = call.service
    query = _read_query(call)
    try:
        await service.usage.save()
        rows = await service.store.read(partial(add_up, query=query))
    except StoreError:
        if call.http.query:
            raise
        return reply(_usage_since_start(call))
    names = {caller.owner: caller.name for caller in service.keyring.callers.values()}
    since = min((row.first_hour for row in rows), default=query.since or service.started)
    head = {"caller": call.caller.name, "since": since}
    n_bytes = _ROW_BYTES * len(rows)
    return await sized_reply(call, n_bytes, lambda: head | {"data": _as_entries(rows, names)})


def _as_entries(rows: Sequence[UsageRow], names: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the rows of a reply. `names` has the keys' names, by owner."""
    data = []
    for row in rows:
        # A key with no name of its own is stored under a hash, which is not shown.
        name = names.get(row.owner, "key:removed" if row.owner.startswith("key:") else row.owner)
        entry: dict[str, Any] = {"key": name, "model": row.model}
        if row.end_user is not None:
            entry["user"] = row.end_user.decode()
        data.append(entry | asdict(row.totals))
    return data


def _usage_since_start(call: Call) -> dict[str, Any]:
    rows = call.service.usage.seen_by(call.caller)
    data = [{"key": name, "model": model} | asdict(totals) for name, model, totals in rows]
    return {"caller": call.caller.name, "since": call.service.started, "data": data}


def _read_query(call: Call) -> UsageQuery:
    given = call.http.query
    if given.get("group_by", "user") != "user":
        raise invalid("group_by", "the only choice is user; rows are always by key and model")
    user = given.get("user")
    return UsageQuery(
        since=_read_time(call, "since"),
        until=_read_time(call, "until"),
        owner=_read_owner(call),
        end_user=None if user is None else user.encode(errors="replace"),
        by_user=user is not None or "group_by" in given,
    )


def _read_owner(call: Call) -> str | None:
    """Return whose rows are asked for. Only an admin may ask for another key's, or for all."""
    caller = call.caller
    name = call.http.query.get("key", "").strip()
    if not caller.admin and name not in ("", caller.name):
        raise invalid("key", "only an admin may see another key's usage")
    if not caller.admin:
        return caller.owner
    if not name.isprintable():
        raise invalid("key", "it is not a key's name")
    owners = {each.name: each.owner for each in call.service.keyring.callers.values()}
    return owners.get(name, name) or None


def _read_time(call: Call, field: str) -> int | None:
    text = call.http.query.get(field, "").strip()
    if not text:
        return None
    try:
        if text.replace(".", "", 1).isdecimal():
            return min(int(float(text)), _LATEST)
        # A + that was not escaped in the URL arrives as a space.
        moment = datetime.fromisoformat(text[:11] + text[11:].replace(" ", "+"))
    except (ValueError, OverflowError):
        raise invalid(field, "give a Unix time, or a date as in 2026-12-31T09:00Z") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


ROUTES = (Route("GET", ("/usage",), usage, access=Access.READ),)
