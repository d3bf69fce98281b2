"""Usage that lasts: over a restart, over nodes, and by time, key and user."""

import time

from tests.server import Server


def serve(tiny_path, store, *keys):
    flags = "--store", store, "--api-key", ",".join(keys), "--admin-key", "root"
    return Server("-m", tiny_path, "-a", "m", "-c", 256, *flags, headers={"X-Api-Key": "root"})


def complete(server, key, **fields):
    server.headers["X-Api-Key"] = key
    assert server.post("/completion", prompt="Hi", n_predict=2, ignore_eos=True, **fields).ok


def generated(server, key, query=""):
    server.headers["X-Api-Key"] = key
    rows = server.get(f"/usage{query}").ok["data"]
    return {(row["key"], row.get("user")): row["generated_tokens"] for row in rows}


def test_totals_outlast_a_server_and_follow_their_key(tiny_path, store_location):
    with serve(tiny_path, store_location, "a", "b") as first:
        complete(first, "a", user="zoë\0")
        complete(first, "b")
    with serve(tiny_path, store_location, "b", "a") as second:  # so a is key:2 here
        complete(second, "a", user="bob")
        assert generated(second, "a") == {("key:2", None): 4}
        assert generated(second, "root") == {("key:2", None): 4, ("key:1", None): 2}
        by_user = generated(second, "root", "?key=key:2&group_by=user")
        assert by_user == {("key:2", "zoë\0"): 2, ("key:2", "bob"): 2}
        assert generated(second, "a", "?user=bob") == {("key:2", "bob"): 2}
        assert generated(second, "a", "?since=2020-01-01T00:00+01:00") == {("key:2", None): 4}
        assert generated(second, "a", "?until=2020-01-01") == {}
        assert generated(second, "a", f"?since={time.time() + 7200}") == {}
        assert second.get("/usage?key=key:1").error()["param"] == "key"
        assert second.get("/usage?since=yesterday").error()["param"] == "since"
        assert b'key="key:2",model="m"} 2.0' in second.get("/metrics").raw


def test_without_a_database_completions_go_on_and_totals_are_since_the_start(tiny_path):
    for store, status in (("off", 501), ("postgresql://u:hunter2@127.0.0.1:1/db", 503)):
        with serve(tiny_path, store, "a") as server:
            complete(server, "a")
            assert generated(server, "a") == {("key:1", None): 2}
            assert "the store" in server.get("/usage?since=1").error(status)["message"]
            assert "hunter2" not in server.log
