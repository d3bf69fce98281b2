"""The command: how it fails, and how it is installed."""

import os
import re
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.checkpoints import EMBEDDER, RERANKER
from tests.server import BIN, Command, Server, eventually, free_port, literal
from tests.tiny import tiny_model
from worker.models.resolve import resolve


def failure(*flags):
    """The command's one line, after any table and load. A mark finds the children left behind."""
    mark = str(free_port())
    with Command(BIN / "slotpool", "--port", mark, *flags, env={"TEST_MARK": mark}) as command:
        assert command.wait() != 0
    assert not [
        p
        for p in psutil.process_iter(["environ"])
        if (p.info["environ"] or {}).get("TEST_MARK") == mark
    ]
    after_table = re.sub(r"(?s)^model  .*keep conversations.\n", "", command.log)
    [line] = re.sub(r".* I (loading|loaded) \S+ on CPU.*\n", "", after_table).splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "name a model"),
        (["-m", "/no/such.gguf"], "/no/such.gguf does not exist"),
        (["-m", "x", "--rpc", "y"], "--rpc is not supported"),
        (["-m", "x", "--host", "a..b"], "--host a..b"),
        (["-m", "t\udcff.gguf"], "-m 't"),
        (["-m", "x", "--override-kv", f"a=int:{2**70}"], "64 bits"),
        (["-hf", EMBEDDER], "add --embeddings"),
        (["-hf", EMBEDDER, "--reranking"], "cannot rerank"),
        (["-hf", RERANKER, "--embeddings"], "use --reranking"),
        (["-m", "x", "-c", "lots"], "-c 'lots': write a whole number"),
    ],
)
def test_a_bad_command_line_is_named(flags, words):
    if "-hf" in flags:
        resolve(repo=flags[1])  # a first download has lines of its own
    assert words in failure(*flags)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--logit-bias", "99999+1"), ("--grammar", "root ::= ("), ("--json-schema", '{"not": {}}')],
)
def test_a_default_that_would_fail_every_request_is_named(tiny_path, flag, value):
    assert failure("-m", tiny_path, "-c", 256, flag, value).startswith(f"slotpool: {flag}: ")


def test_a_requests_own_constraint_replaces_the_default(tiny_path):
    for default in (["--grammar", literal("3")], ["--json-schema", '{"const": 3}']):
        with Server("-m", tiny_path, "-c", 256, *default) as server:
            asked = ({}, {"grammar": literal("1")}, {"json_schema": {"const": 2}})
            assert [server.chat(**own).ok["choices"][0]["message"]["content"] for own in asked] == [
                "3",
                "1",
                "2",
            ]


def test_a_truncated_model_is_named(tiny_path, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(tiny_path.read_bytes()[:-5000])
    assert "truncated" in failure("-m", cut)


def test_an_unsupported_model_is_named(tiny_path, tmp_path):
    (odd := tmp_path / "odd.gguf").write_bytes(tiny_path.read_bytes().replace(b"llama", b"alpac"))
    assert "unknown model architecture: 'alpac'" in failure("-m", odd, "--workers", 2)


def test_a_port_in_use_is_named(tiny_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: it is already in use" in failure("-m", tiny_path, "--port", port)


def test_too_little_memory_is_named(tiny_path):
    assert "too little memory" in failure(
        "-m", tiny_path, "-c", 2_000_000_000, "-ctk", "f32", "-ctv", "f32", "-ngl", 0
    )


def test_native_lines_carry_the_workers_id_and_flags_reach_the_model(tmp_path):
    path = tiny_model(
        tmp_path / "m.gguf", metadata={"general.sampling.temp": 0.25, "general.sampling.top_k": 7}
    )
    flags = (
        "-v --top-k 9 -fa off -ctk q8_0 -b 128 -ub 64 --rope-freq-base 5000 --no-mmap -ot ffn=CPU"
    )
    overrides = "llama.context_length=int:512,tokenizer.ggml.add_bos_token=bool:true"
    with Server(
        *flags.split(), "--override-kv", overrides, env={"LLAMA_ARG_MODEL": str(path)}
    ) as server:
        defaults = server.get("/props").ok["default_generation_settings"]
        assert (
            defaults["n_ctx"],
            defaults["params"]["temperature"],
            defaults["params"]["top_k"],
        ) == (512, 0.25, 9)
        assert server.complete("a").ok["prompt"] == "<|endoftext|>a"
        log = " ".join(server.log.split())
    for line in ("n_batch = 128", "n_ubatch = 64", "flash_attn = disabled", "freq_base = 5000.0"):
        assert f"[worker 0] llama_context: {line}" in log
    assert "K (q8_0)" in log


def test_an_installed_wheel_serves_from_a_folder_that_has_a_worker_py(tiny_path, tmp_path):
    def run(*command):
        subprocess.run(
            list(map(str, command)), check=True, capture_output=True, cwd=Path(__file__).parents[2]
        )

    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    # The dependencies are borrowed. Their folder's own .pth files, and so this checkout, are not.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-index"]
    run(*pip, "--no-deps", "--ignore-installed", next(tmp_path.glob("*.whl")))
    for name in ("worker.py", "protocol.py", "gateway.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    port = free_port()
    with Command(
        venv / "bin/slotpool",
        "-m",
        os.path.relpath(tiny_path, tmp_path),
        "--port",
        port,
        cwd=tmp_path,
    ) as command:
        eventually(lambda: "curl" in command.log or command.process.poll())
        assert f"curl http://127.0.0.1:{port}/v1/chat/completions" in command.log
        for name in ("index.html", "vendor/highlight.js", "vendor/highlight.LICENSE"):
            assert list(venv.glob(f"lib/*/site-packages/gateway/console/{name}"))
