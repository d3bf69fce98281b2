"""A prefix is computed once, through kills, reloads and restarts of the real processes."""

import os
import re
import shlex
import signal
import sqlite3
import stat
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from random import Random

import pytest

from protocol.tokens import pack
from tests.server import BIN, EXACT, Command, Server, eventually
from tests.tiny import tiny_model

SIZES = ("-np", 2, "-c", 4608, "-kvu", *EXACT)


def text(seed, n):
    return Random(seed).choices(range(256), k=n)


def turn(server, prompt, **fields):
    """The reply's tokens, and how many of the prompt's were cached."""
    reply = server.complete(prompt, n_predict=8, return_tokens=True, **fields).ok
    return reply["tokens"], reply["timings"]["cache_n"]


def last_request(server, n_before):
    lines = eventually(lambda: re.findall(r".*route=/completion.*", server.log)[n_before:])
    return dict(re.findall(r"(\w+)=(\S+)", lines[0]))


def logged_turn(server, prompt, **fields):
    n = server.metric("slotpool_requests_total", route="/completion")
    turn(server, prompt, **fields)
    line = last_request(server, int(n))
    return line.get("cache_tier"), line.get("cache_miss"), line.get("changed_at")


def tier_bytes(server, tier):
    return server.metric("slotpool_cache_tier_used_bytes", tier=tier)


def is_stored(folder, tokens, within="kv-1"):
    """Whether a finished entry ends in these."""
    with closing(sqlite3.connect(folder / within / "index")) as index:
        query = "SELECT 1 FROM entries WHERE checksum NOTNULL AND instr(tokens, ?)"
        return index.execute(query, (pack(tokens),)).fetchone()


def kill_worker(server):
    [before] = server.workers
    os.kill(before["pid"], signal.SIGKILL)
    eventually(lambda: (w := server.workers[0])["pid"] != before["pid"] and w["state"] == "ready")


def after_mounting(arguments):
    """A command's prefix, which gives it mounts of its own."""
    script = f'mount {arguments} && exec "$@"'
    within = "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"
    if subprocess.run([*within, "true"], check=False).returncode:
        pytest.skip("this user cannot make a mount namespace")
    return within


def indexes_in_shared_memory(server):
    folders = Path("/dev/shm").glob("slotpool-cache-*")
    opened = {os.path.realpath(path) for path in Path(f"/proc/{server.process.pid}/fd").iterdir()}
    return [folder for folder in folders if str(folder) in opened]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2"])
def test_five_conversations_on_two_slots_outlive_a_kill_and_a_restart(tmp_path, architecture):
    model = tiny_model(tmp_path / "m.gguf", n_ctx_train=4096, architecture=architecture)
    flags = "-m", model, *SIZES, "--cache-dir", tmp_path / "cache"
    chats, asked = [text(seed, 1960) for seed in range(5)], []

    def take_turns(server, *, warm=True):
        for chat in chats:
            n_old = len(chat)
            chat += text(len(asked) + 10, 40)
            reply, n_cached = turn(server, chat)
            assert n_old - n_cached <= 64 or not warm
            asked.append((chat.copy(), reply))
            chat += reply

    with Server(*flags) as server:
        take_turns(server, warm=False)
        [host], ends = indexes_in_shared_memory(server), [chat[-44:-40] for chat in chats]
        eventually(lambda: all(is_stored(tmp_path / "cache", end) for end in ends))
        eventually(lambda: all(is_stored(host, end, within="") for end in ends))
        kill_worker(server)
        take_turns(server)
        assert server.metric("slotpool_cache_tier_hits_total", tier="host") == 5
    with Server(*flags) as server:
        take_turns(server)
        assert server.metric("slotpool_cache_tier_hits_total", tier="disk") == 5
        for prompt, reply in asked[5:]:
            assert turn(server, prompt, cache_prompt=False) == (reply, 0)
    assert "WARN" not in server.log.upper()


@pytest.mark.parametrize("architecture", ["gemma2", "lfm2", "qwen35"])
def test_branches_outlive_eviction_a_kill_and_a_restart(tmp_path, architecture, device):
    model = tiny_model(tmp_path / "m.gguf", n_ctx_train=4096, architecture=architecture)
    flags = "-m", model, *SIZES, "--cache-dir", tmp_path / "cache"
    asked = []

    def branch(server):
        asked.append(prompt := text(0, 2000) + text(len(asked) + 1, 40))
        reply, n_cached = turn(server, prompt)
        assert turn(server, prompt, cache_prompt=False, cache_salt="cold") == (reply, 0)
        return n_cached

    with Server(*flags, env=device) as server:
        assert branch(server) == 0
        assert branch(server) >= 2040 - 600
        assert branch(server) == 2000
        eventually(lambda: is_stored(tmp_path / "cache", asked[-1][-4:]))
        for seed in (10, 11):  # these take all slots and cells
            turn(server, text(seed, 2250))
        assert branch(server) == 2000
        kill_worker(server)
        assert branch(server) == 2000
    with Server(*flags, env=device) as server:
        assert branch(server) == 2000
        assert server.metric("slotpool_cache_tier_hits_total", tier="disk") == 1


def test_kills_during_writes_never_give_a_wrong_token(tiny_path, tmp_path):
    flags, random = ("-m", tiny_path, *SIZES, "--cache-dir", tmp_path), Random(0)
    prompts = [text(seed, 2200) for seed in range(4)]
    with Server(*flags, "--workers", 2) as server:
        replies = []
        for prompt in prompts:
            n_files = len([*tmp_path.glob("kv-1/0*")]) + random.randrange(1, 5)
            stream = server.open("/completion", prompt=prompt, n_predict=600, temperature=0)
            eventually(lambda: len([*tmp_path.glob("kv-1/0*")]) >= n_files)  # noqa: B023
            for worker in filter(lambda worker: worker["state"] == "ready", server.workers):
                os.kill(worker["pid"], signal.SIGKILL)
            replies.append(stream.reply().ok["content"])
        for prompt, reply in zip(prompts, replies, strict=True):
            for cached in True, False:
                again = server.complete(prompt, n_predict=600, cache_prompt=cached).ok
                assert again["content"] == reply
        assert server.metric("slotpool_cache_tier_hits_total", tier="host")


def test_a_reload_moves_a_stream_with_its_cache(tiny_path, device):
    with Server("-m", tiny_path, "-c", 65536, "-np", 2, *EXACT, env=device) as server:
        turn(server, idle := text(1, 1000))
        stream = server.open("/completion", prompt=text(2, 1000), temperature=0, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.metric("slotpool_cache_tier_hits_total", tier="host"))
        stream.close()
        assert server.metric("llamacpp:prompt_tokens_total") <= 2000 + 16
        assert turn(server, [*idle, 1])[1] == 1000
        assert [worker["restarts"] for worker in server.workers] == [0]


def test_a_drain_that_runs_out_of_time_moves_a_stream_with_its_cache(tiny_path):
    flags = "-c", 65536, "-np", 1, "--workers", 2, "--drain-timeout", 0.1
    with Server("-m", tiny_path, *flags, *EXACT) as server:
        stream = server.open("/completion", prompt=text(2, 1000), temperature=0, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.metric("slotpool_cache_tier_hits_total", tier="host"))
        stream.close()
        assert server.metric("llamacpp:prompt_tokens_total") <= 1000 + 16


def test_an_operator_sees_each_cause_and_erases_all_tiers(tiny_path, tmp_path):
    flags = "-m", tiny_path, *SIZES, "--cache-dir", tmp_path / "new", "--cache-disk", "1.5 GB"
    with Server(*flags) as server, Server(*flags) as neighbour:
        prompt = text(1, 700)
        assert logged_turn(server, prompt) == (None, "new", None)
        assert logged_turn(server, prompt) == ("device", None, None)
        assert logged_turn(server, prompt[:300] + text(2, 99)) == ("device", "changed", "300")
        assert logged_turn(server, prompt, cache_prompt=False) == (None, "disabled", None)
        eventually(lambda: is_stored(tmp_path / "new", prompt[-4:]))
        assert logged_turn(neighbour, prompt + text(3, 50))[0] == "disk"
        assert logged_turn(neighbour, prompt, cache_salt="own") == (None, "new", None)
        neighbour.process.terminate()
        assert neighbour.wait() == 0

        eventually(lambda: all(tier_bytes(server, tier) for tier in ("device", "host", "disk")))
        assert server.metric("slotpool_cache_tier_limit_bytes", tier="disk") == 1.5 * 2**30
        assert server.metric("slotpool_cache_misses_total", cause="changed") == 1
        paths = [tmp_path / "new", *(tmp_path / "new").rglob("*")]
        assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}

        assert server.send("DELETE", "/cache").ok == {"success": True, "n_workers": 1}
        assert [*tmp_path.glob("new/kv-1/0*")] == []
        eventually(lambda: not any(tier_bytes(server, tier) for tier in ("device", "host")))
        index = [tmp_path / "new/kv-1", *tmp_path.glob("new/kv-1/index*")]
        eventually(lambda: tier_bytes(server, "disk") == sum(p.stat().st_size for p in index))
        assert logged_turn(server, prompt, id_slot=0) == (None, "new", None)
        eventually(lambda: is_stored(tmp_path / "new", prompt[-4:]))
        assert server.post("/slots/0?action=erase").ok["n_erased"] > 700
        assert [*tmp_path.glob("new/kv-1/0*")] == []
        assert logged_turn(server, prompt) == (None, "evicted", None)


def test_the_folder_stays_within_its_limit_with_its_index(tiny_path, tmp_path):
    def n_bytes():
        sizes = []
        for path in tmp_path.glob("kv-1/*"):
            with suppress(FileNotFoundError):
                sizes.append(path.stat().st_size)
        return sum(sizes)

    with Server("-m", tiny_path, *SIZES, "--cache-dir", tmp_path, "--cache-disk", "4M") as server:
        sizes = []
        for seed in range(40):
            turn(server, prompt := text(seed, 700))
            eventually(lambda: is_stored(tmp_path, prompt[-4:]))
            sizes.append(n_bytes())
    assert 3 * 2**20 < max(sizes) <= 4 * 2**20


def test_a_killed_gateway_leaves_its_turns_on_disk_and_nothing_in_memory(tiny_path, tmp_path):
    flags, prompt = ("-m", tiny_path, *SIZES, "--cache-dir", tmp_path), text(1, 1000)
    with Server(*flags) as server:
        reply, _ = turn(server, prompt)
        eventually(lambda: is_stored(tmp_path, prompt[-4:]))
        [left] = indexes_in_shared_memory(server)
        server.process.kill()
    *_, third, _ = sorted(tmp_path.glob("kv-1/0*"))
    third.write_bytes(bytes(third.stat().st_size))
    with Server(*flags) as server:
        assert turn(server, prompt) == (reply, 512)
        [own] = indexes_in_shared_memory(server)
    assert not (left.exists() or own.exists())


@pytest.mark.parametrize("mount", ["-t tmpfs -o size=1m none {0}", "--bind -o ro {0} {0}"])
def test_a_full_or_read_only_disk_gets_one_warning(tiny_path, tmp_path, mount):
    within = after_mounting(mount.format(shlex.quote(str(tmp_path))))
    flags, read_only = ("-m", tiny_path, *SIZES, "--cache-dir", tmp_path), "ro" in mount.split()
    if read_only:
        with Server(*flags) as server:
            turn(server, text(0, 2000))
    with Server(*flags, "--workers", 2, within=within) as server:
        assert [turn(server, text(seed, 2000))[1] for seed in range(4)] == [
            1999 * read_only,
            0,
            0,
            0,
        ]
        eventually(lambda: server.metric("slotpool_cache_tier_unwritable_workers") == 2)
        assert turn(server, text(1, 2000))[1] == 1999
        server.process.terminate()
        assert server.wait() == 0
    assert server.log.count("cannot write to --cache-dir") == 1


@pytest.mark.parametrize("cause", ["/dev/shm", "ulimit -f"])
def test_with_no_host_tier_a_warning_says_why_and_the_disk_serves(tiny_path, tmp_path, cause):
    within = "prlimit", f"--fsize={2**30}"
    if cause == "/dev/shm":
        within = after_mounting("-t tmpfs -o ro none /dev/shm")
    with Server("-m", tiny_path, *SIZES, "--cache-dir", tmp_path, within=within) as server:
        reply, _ = turn(server, prompt := text(1, 1000))
        eventually(lambda: is_stored(tmp_path, prompt[-4:]))
        kill_worker(server)
        assert turn(server, prompt) == (reply, 999)
    [warning] = re.findall("the host tier is off.*", server.log)
    assert cause in warning


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--cache-disk", "10G"), "--cache-disk needs --cache-dir"),
        (("--cache-dir", ".", "--cache-disk", "lots"), "write a size above 0, as in 500M"),
        (("--cache-dir", __file__), "is not a folder"),
    ],
)
def test_bad_flags_name_their_fault(tiny_path, flags, message):
    with Command(BIN / "slotpool", "-m", tiny_path, "--port", 0, *flags) as command:
        assert command.wait() == 1
        assert message in command.log
