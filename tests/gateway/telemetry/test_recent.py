"""The ring of recent requests: whose it shows, what it shows, and its limits."""

from gateway.http.caller import Caller
from gateway.telemetry.recent import MAX_OWNERS, MAX_REQUESTS, RecentRequests

QUIET, BUSY, ADMIN = Caller("quiet"), Caller("busy"), Caller("ops", admin=True)


def ids(recent, caller):
    return [entry["id"] for entry in recent.seen_by(caller)]


def test_a_busy_key_displaces_only_its_own_requests():
    recent = RecentRequests()
    recent.add(QUIET, {"id": "early"})
    for n in range(3 * MAX_REQUESTS):
        recent.add(BUSY, {"id": n})
    recent.add(QUIET, {"id": "late"})
    newest = list(reversed(range(2 * MAX_REQUESTS, 3 * MAX_REQUESTS)))
    assert ids(recent, QUIET) == ["late", "early"]
    assert ids(recent, BUSY) == newest
    assert ids(recent, ADMIN) == ["late", *newest[:-1]]


def test_the_keys_that_have_been_silent_for_longest_are_forgotten():
    recent = RecentRequests()
    recent.add(BUSY, {"id": "first"})
    recent.add(QUIET, {"id": "only"})
    recent.add(BUSY, {"id": "second"})
    for n in range(MAX_OWNERS - 1):
        recent.add(Caller(f"k{n}"), {"id": n})
    assert (ids(recent, QUIET), ids(recent, BUSY)) == ([], ["second", "first"])


def test_an_entry_has_its_phases_in_order_and_no_id_that_finds_a_reply():
    recent = RecentRequests()
    recent.add(Caller("quiet", is_batch=True), {"id": "a batch's line"})
    fields = {"id": "a", "reply_id": "resp_1", "total_ms": 3.0, "queue_ms": 1.0, "decode_ms": 2.0}
    recent.add(QUIET, fields)
    [entry] = recent.seen_by(QUIET)
    assert list(entry.pop("phases_ms").items()) == [("queue", 1.0), ("decode", 2.0)]
    assert entry.keys() == {"id", "total_ms", "number", "ended_at"}
