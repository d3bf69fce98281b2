"""Keeps the figures of each key's latest requests for GET /requests, and none of their text."""

import heapq
import time
from collections import deque
from collections.abc import Mapping
from itertools import count, islice
from typing import Any, NamedTuple

from gateway.http.caller import Caller
from gateway.telemetry.phases import Phase

MAX_REQUESTS = 100  # of one key, and in one listing
MAX_OWNERS = 256

# These are the log's fields, but for `reply_id` and `trace_id`. Clients that have no key share an
# owner, and a reply's id would let one of them read another's stored response.
_SHOWN = (
    *("id", "method", "route", "status", "outcome", "error", "param", "caller", "model", "worker"),
    *("prompt_tokens", "cached_tokens", "generated_tokens", "total_ms", "first_token_ms"),
    *("cache_tier", "cache_miss", "changed_at", "paused_by", "lost_worker"),
)
_PHASE_LABELS = {f"{phase.label}_ms": phase.label for phase in Phase}


class _Entry(NamedTuple):
    number: int
    ended_at: float  # a Unix time
    fields: Mapping[str, Any]


class RecentRequests:
    """A ring of requests for each key, so that a busy key does not displace a quiet key's."""

    def __init__(self) -> None:
        self._rings: dict[str, deque[_Entry]] = {}  # by owner, the least recently used first
        self._numbers = count(1)

    def add(self, caller: Caller, fields: Mapping[str, Any]) -> None:
        """Keep the fields of a request's log line. A batch's lines would displace all others."""
        if caller.is_batch:
            return
        owner = caller.owner
        ring = self._rings.pop(owner, None) or deque(maxlen=MAX_REQUESTS)
        ring.append(_Entry(next(self._numbers), time.time(), fields))
        self._rings[owner] = ring
        if len(self._rings) > MAX_OWNERS:
            del self._rings[next(iter(self._rings))]

    def seen_by(self, caller: Caller) -> list[dict[str, Any]]:
        """Return the caller's own requests, or for an admin those of all. The newest is first."""
        rings = [
            reversed(ring)
            for owner, ring in self._rings.items()
            if caller.admin or owner == caller.owner
        ]
        newest_first = heapq.merge(*rings, reverse=True)
        return [_entry_json(entry) for entry in islice(newest_first, MAX_REQUESTS)]


def _entry_json(entry: _Entry) -> dict[str, Any]:
    fields = entry.fields
    shown = {name: fields[name] for name in _SHOWN if name in fields}
    phases = {_PHASE_LABELS[name]: ms for name, ms in fields.items() if name in _PHASE_LABELS}
    return shown | {"number": entry.number, "ended_at": entry.ended_at, "phases_ms": phases}
