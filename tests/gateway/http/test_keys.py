"""Reading keys, and what they allow."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.cli import parse
from gateway.config.flags import SettingsError, build
from gateway.config.settings import ServerSettings
from gateway.http.caller import Caller
from gateway.http.keyring import Keyring
from gateway.http.keys import digest, read_keys
from gateway.http.quota import OverLimit, Quota
from gateway.store.store import Store
from gateway.telemetry.usage import REMOVED_KEYS, UsageTable

SAMPLE = Path(__file__).with_name("keys.toml")
MODEL = ["-m", "m.gguf", "-a", "chat"]
CI = '[[keys]]\nname = "ci"\nkey = "hunter2"\n'


def refusal(*arguments):
    with pytest.raises(SettingsError) as raised:
        parse([*MODEL, *map(str, arguments)])
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


def test_the_sample_is_read_beside_a_model_on_the_command_line():
    command = parse([*MODEL, "--config", str(SAMPLE)])
    assert len(command.models) == 1
    limits = {"models": {"chat"}, "max_requests": 4, "tokens_per_minute": 60000}
    assert read_keys(command.config.document["keys"], ServerSettings(), ["chat"]) == [
        Caller("chat-ui", 3, 1, private_cache=True, digest=digest("chat-secret")),
        Caller("ci", **limits, digest=digest("ci-secret")),
        Caller("ops", admin=True, digest=digest("ops-secret")),
    ]


@pytest.mark.parametrize(
    ("text", "words", "line"),
    [
        (f"{CI}weight = 0\nadmin = true", "keys[0].weight: Input should be greater", 4),
        (f"{CI}weight = nan", "keys[0].weight", 4),
        (f"{CI}max_requests = 'hunter2'", "keys[0].max_requests", 4),
        (f"{CI}models = [\n'chat',\n'hunter2',\n]\n", "not served; choose from chat", 4),
        (f"{CI}hunter2 = true", "no such field; choose from name, key, hash", 4),
        (f"{CI}\n{CI}", "keys[1]: keys[0] has the same key", 5),
        (f"{CI}{CI.replace('2', '3')}", "keys[1].name: keys[0] has the same name", 5),
        (CI.replace("key =", "hash ="), "keys[0].hash: write sha256:", 3),
        (CI.replace("hunter2", "sha256:" + "0" * 64), "call the field hash", 3),
        (CI.replace("hunter2", " "), "give either key or hash", 1),
        (CI.replace("hunter2", "flagged"), "a flag or key file has the same key", 1),
        (CI.replace("ci", "hunter2"), "keys[0].name: it is also a key", 2),
        (CI.replace("ci", "key:1"), "keys[0].name: write up to 64", 2),
        (CI.replace("ci", "anonymous"), "choose another", 2),
        ("\n[[keys]]\nkey = 'hunter2'", "keys[0].name: Field required", 2),
        ("keys = ['hunter2']", "give each key a [[keys]] table", 1),
        (f"\nport = 'x'\n{CI}", "port: --port 'x'", 2),
        ("api-key = '# hunter2'", "it holds no key", 1),
        (CI.replace('"hunter2"', "hunter2"), "Invalid value", 3),
        (f"{CI}hash = 'hunter2", "Expected", 4),
        ("[hunter2]\n[hunter2]\n", "Cannot declare", 2),
        ("a = {hunter2 = 1, hunter2 = 2}\n", "Duplicate", 1),
    ],
)
def test_an_error_names_its_line_and_quotes_no_key(tmp_path, text, words, line):
    (path := tmp_path / "keys.toml").write_text(text)
    message = refusal("--config", path, "--api-key", "flagged")
    assert words in message
    assert f"(at line {line}" in message


@pytest.mark.parametrize(
    "flags", ["--api-key hunter2\udcff", "--admin-key #hunter2", "--api-key one hunter2"]
)
def test_an_error_in_a_flag_quotes_no_key(flags):
    assert flags.split()[0] in refusal(*flags.split())


@pytest.mark.parametrize("flag", ["--api-key-file", "--config"])
def test_an_emptied_file_does_not_start_an_open_server(tmp_path, flag):
    (path := tmp_path / "keys").write_text("# hunter2\n")
    assert " no " in refusal(flag, path, "--admin-key", "root")


def test_a_name_is_the_same_however_its_accents_are_encoded():
    [caller] = read_keys([{"name": "cafe\u0301", "key": "hunter2"}], ServerSettings(), [])
    assert caller.name == "caf\xe9"


def test_a_key_file_that_is_a_pipe_keeps_its_keys_when_read_again():
    reading, writing = os.pipe()
    os.write(writing, b"piped\n")
    os.close(writing)
    commands = [parse([*MODEL, "--api-key-file", f"/dev/fd/{reading}"]) for _ in range(2)]
    os.close(reading)
    assert [build(ServerSettings, c.shared).file_keys for c in commands] == [("piped",)] * 2


def test_an_unnamed_key_keeps_its_number_and_no_other_inherits_it():
    keyring = Keyring()
    keyring.replace(ServerSettings(file_keys=("a", "b")), [])
    assert not keyring.replace(ServerSettings(file_keys=("b", "a", "b")), [])
    assert keyring.replace(ServerSettings(file_keys=("c", "b")), [])
    assert [keyring.find([key]).name for key in "bc"] == ["key:2", "key:3"]
    assert keyring.find(["a", ""]) is None


@given(st.text("\0ab", max_size=5), st.text("\0ab", max_size=5))
def test_no_salt_reaches_a_private_cache(one, other):
    private, *others = (
        Caller("a", cache_owner="a"),
        Caller("ab", cache_owner="ab"),
        Caller("b"),
    )
    assert private.salt(one) not in {c.salt(s) for c in others for s in (other, private.salt(one))}
    assert all((c.salt(one) == c.salt(other)) == (one == other) for c in (private, *others))


class Running:
    caller = Caller("ci", tokens_per_minute=600)
    n_computed = 0


def test_a_running_requests_tokens_count_and_retry_after_is_the_first_second_that_works():
    now = 0
    quota, stream = Quota(lambda: now), Running()
    quota.admit(stream)
    stream.n_computed = 905
    with pytest.raises(OverLimit) as refused:
        quota.admit(Running())
    quota.release(stream)
    now = refused.value.retry_after - 1
    with pytest.raises(OverLimit, match="600 tokens a minute"):
        quota.admit(Running())
    now += 1
    quota.admit(Running())
    assert (now, len(quota.running)) == (31, 1)


def test_a_long_stream_under_the_rate_leaves_no_debt():
    now = 0
    quota, stream = Quota(lambda: now), Running()
    quota.admit(stream)
    now, stream.n_computed = 600, 5000
    quota.release(stream)
    quota.admit(Running())
    assert len(quota.running) == 1


def test_only_the_latest_removed_keys_keep_their_totals():
    usage, names = UsageTable(Store("off")), [f"job-{n}" for n in range(3 * REMOVED_KEYS)]
    for name in ["ci", *names]:
        usage.add_request(Caller(name), "", "chat", refused=False)
        usage.forget_removed_keys({"ci"})
    shown = [name for name, _, _ in usage.seen_by(Caller("ops", admin=True))]
    assert shown == ["ci", *names[-REMOVED_KEYS:]]
