"""A grammar may be as slow as it likes: it costs only its own request."""

import os
import signal

import psutil

from tests.server import Server, eventually, is_running, literal
from tests.tiny import tiny_model

EXPLODES = r"root ::= s" + "\n" + r's ::= [^\n] s "x" | [^\n] s "y" | [^\n] s "z" | "\n"'


def test_a_grammar_that_explodes_within_one_token_fails_alone(smol):
    bad = smol.open(
        "/completion", prompt="The river", grammar=EXPLODES, temperature=0, n_predict=40
    )
    beside = [smol.open("/completion", prompt="a", grammar=literal("fine")) for _ in range(3)]
    assert [stream.reply().ok["content"] for stream in beside] == ["fine"] * 3
    assert "limit of 1 s a token" in bad.reply().error()["message"]
    assert [worker["restarts"] for worker in smol.workers] == [0, 0]


def test_a_huge_schema_with_many_choices_is_no_hang(tiny_path):
    keys = [f"key{n}" for n in range(3000)]
    schema = {"type": "object", "properties": {k: {"type": "null"} for k in keys}, "required": keys}
    with Server("-m", tiny_path, "-np", 32, "-c", 8192, "--worker-timeout", 5) as server:
        replies = server.complete(json_schema=schema, n=32, n_predict=8).ok
        assert ["".join(r["content"].split())[:2] for r in replies] == ['{"'] * 32
        assert server.workers[0]["restarts"] == 0


def test_the_grammar_helper_outlives_its_file_is_replaced_and_ends_with_its_worker(tmp_path):
    with Server("-m", path := tiny_model(tmp_path / "m.gguf")) as server:
        worker = psutil.Process(server.workers[0]["pid"])
        path.unlink()
        for _ in range(2):
            assert server.complete(grammar=literal("one")).ok["content"] == "one"
            [helper] = worker.children()
            eventually(lambda helper=helper: not helper.children())
            helper.kill()
            eventually(lambda helper=helper: not is_running(helper.pid))
        stream = server.open(
            "/completion", prompt="a", grammar='root ::= "1"*', ignore_eos=True, stream=True
        )
        next(stream)
        family = [child.pid for child in worker.children(recursive=True)]
        os.kill(worker.pid, signal.SIGKILL)
        assert eventually(lambda: family and not any(map(is_running, family)))
