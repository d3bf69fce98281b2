"""Another engine, and engines that are damaged or do not match."""

import ctypes
import os
import re
import shutil
import subprocess
import tomllib
from contextlib import nullcontext
from dataclasses import replace

import pytest

from gateway.engines.build import assemble_engine
from gateway.engines.cache import BuildError
from gateway.engines.cli import check_engine
from gateway.engines.shim import compile_shim
from gateway.engines.sources import pinned_source
from protocol.launch.engine import find_engine
from tests.server import BIN, Server
from tests.tiny import tiny_model
from worker.engine import library
from worker.engine.abi import Abi


def edited_engine(folder, edits):
    """The installed libraries, with a shim that is compiled against edited headers."""
    pinned, tree = pinned_source(), folder / "source"
    for part in ("include", "src", "ggml/include", "tools/mtmd"):
        for header in (pinned.tree / part).glob("*.h"):
            (tree / part).mkdir(parents=True, exist_ok=True)
            shutil.copy(header, tree / part)
    for name, pattern, new in edits:
        text, n = re.subn(pattern, new, (tree / name).read_text())
        assert n
        (tree / name).write_text(text)
    source = replace(pinned, tree=tree, commit="abc1234", name="llama.cpp edited")
    assemble_engine(source, find_engine().path, compile_shim(tree, folder), folder / "engine")
    return folder / "engine"


def run(*arguments, **environment):
    command = [BIN / "slotpool", *map(str, arguments)]
    env = os.environ | environment
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def refusal(*arguments):
    done = run(*arguments, "--port", 0)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def other_engine(tmp_path_factory):
    """Its samplers' hooks have changed, and it lacks a function that slotpool does not call."""
    edits = [
        ("include/llama.h", r"\(\*backend_reset\)", "(*backend_clear)"),
        ("include/llama.h", r"LLAMA_API [^;]* llama_print_system_info\(void\);", ""),
    ]
    return edited_engine(tmp_path_factory.mktemp("other"), edits)


def test_another_engine_serves_and_is_named(other_engine, tiny_path, device):
    with Server("-m", tiny_path, "-c", 256, "--engine", other_engine, env=device) as server:
        assert server.post("/completion", prompt="Hi", n_predict=3, ignore_eos=True).ok
        assert "llama.cpp abc1234" in server.get("/props").ok["build_info"]
        assert b'llama_cpp="abc1234"' in server.get("/metrics").raw
        assert ("built without top-k on the device" in server.log) == bool(device)
    assert "llama.cpp abc1234" in run("--version", "--engine", other_engine).stdout
    assert "llama.cpp abc1234" in run("--version", SLOTPOOL_ENGINE=str(other_engine)).stdout
    assert f"llama.cpp {find_engine().commit}" in run("--version").stdout


def test_two_engines_never_share_a_saved_state(other_engine, tiny_path, tmp_path):
    def n_cached(*flags):
        with Server("-m", tiny_path, "-c", 1024, "--cache-dir", tmp_path, *flags) as server:
            reply = server.post("/completion", prompt=[5] * 600, n_predict=1).ok
        return reply["timings"]["cache_n"]

    assert [n_cached(), n_cached("--engine", other_engine)] == [0, 0]
    assert n_cached() > 500


def test_a_changed_struct_is_refused_by_name(tmp_path, tiny_path):
    edit = "include/llama.h", r"(?=uint32_t n_ubatch;)", "uint32_t n_added; "
    engine = edited_engine(tmp_path, [edit])
    problem = "in its struct llama_context_params, n_ubatch is int32 at byte 12"
    with pytest.raises(BuildError, match=problem):
        check_engine(engine)
    for flags in ([], ["-ngl", 0], ["--device", "none", "--fit", "off", "-c", 256, "-np", 1]):
        assert problem in refusal("-m", tiny_path, "--engine", engine, *flags)
    assert problem in refusal("--models-dir", tiny_path.parent, "-ngl", 0, "--engine", engine)


def test_other_changes_to_the_headers_are_each_named(tmp_path):
    edits = [
        ("include/llama.h", r"llama_n_ubatch\s*\(", "llama_n_ubatch(float scale, "),
        ("include/llama.h", r"int8_t(\s*\*\s*logits)", r"int32_t\1"),
        ("include/llama.h", r"float( \* llama_get_logits\()", r"double\1"),
        ("include/llama.h", "LLAMA_CONTEXT_TYPE_MTP", "LLAMA_CONTEXT_TYPE_NEXT"),
        ("ggml/include/ggml.h", r"(?<=\(\*ggml_log_callback\)\()", "int added, "),
    ]
    shim = ctypes.CDLL(edited_engine(tmp_path, edits) / "libslotpool.so")
    shim.slotpool_abi_table.restype = ctypes.c_char_p
    differences = "\n".join(library.compare_bindings(Abi(shim.slotpool_abi_table().decode())))
    assert "llama_n_ubatch is int32(float32,pointer), and slotpool calls int32(p" in differences
    assert "struct llama_batch, logits is int32*" in differences
    assert "llama_get_logits is float64*(pointer)" in differences
    assert "no constant LLAMA_CONTEXT_TYPE_MTP" in differences
    assert "llama_log_set is void(void(int32,int32,int8*,pointer)*,pointer)" in differences


@pytest.mark.parametrize(
    ("name", "is_used"), [("vocab_fim_rep", True), ("print_system_info", False)]
)
def test_a_library_may_lack_only_a_function_that_is_not_used(tmp_path, name, is_used):
    path = shutil.copytree(find_engine().path, tmp_path / "engine") / "libllama.so"
    old = f"llama_{name}\0".encode()
    path.write_bytes(path.read_bytes().replace(old, b"x" + old[1:]))
    refused = pytest.raises(BuildError, match=f"no function llama_{name}")
    with refused if is_used else nullcontext():
        check_engine(path.parent)


def test_an_empty_flag_is_refused_as_its_build_has_failed(tiny_path):
    assert "--engine names no folder" in refusal("-m", tiny_path, "--engine", "")


def test_a_source_that_the_shim_does_not_compile_with_is_refused_by_name(tmp_path):
    edit = "src/llama-ext.h", "llama_get_memory_breakdown", "llama_memory_use"
    with pytest.raises(BuildError, match="'llama_get_memory_breakdown' was not declared"):
        edited_engine(tmp_path, [edit])


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("file", "damage", "problem"),
    [
        (".", shutil.rmtree, "there is no such folder"),
        ("engine.toml", os.unlink, "it has no engine.toml"),
        ("engine.toml", overwrite, "its manifest cannot be read"),
        ("libmtmd.so", os.unlink, "libmtmd.so is missing"),
        ("libllama.so", cut, "libllama.so is incomplete"),
        ("libllama.so", overwrite, "invalid ELF header"),
    ],
)
def test_a_damaged_engine_gets_one_line(tmp_path, tiny_path, file, damage, problem):
    engine = shutil.copytree(find_engine().path, tmp_path / "engine")
    damage(engine / file)
    assert problem in refusal("-m", tiny_path, "--engine", engine)


def test_the_manifest_keeps_its_first_format():
    manifest = tomllib.loads((find_engine().path / "engine.toml").read_text())
    assert (manifest["format"], set(manifest)) == (1, {"format", "commit", "source", "sizes"})
    assert manifest["source"] == "llama-cpp-python 0.3.38"  # the disk cache's entries name it


def test_an_unknown_architecture_says_what_to_do(tmp_path):
    path = tiny_model(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes().replace(b"llama", b"zebra"))
    line = refusal("-m", path)
    assert "unknown model architecture: 'zebra'" in line
    assert "slotpool-engine" in line
