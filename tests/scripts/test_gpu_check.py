"""Stages, resuming and the report, with shell commands in the stages' place."""

import os
import signal
import sys
import zipfile
from dataclasses import replace

import pytest

from bench.rows import ROWS as BENCH_ROWS
from gateway.engines.sources import bindings_source
from scripts.gpu_check import bundle, prepare
from scripts.gpu_check.plan import plan
from scripts.gpu_check.report import render
from scripts.gpu_check.runner import UNFINISHED
from scripts.gpu_check.stages import Journal, Stage, State
from tests.server import PATIENCE, Command, eventually, is_running

ATTEND = """
import signal, sys
from pathlib import Path
from scripts.gpu_check.runner import Runner
from scripts.gpu_check.stages import Journal, Stage
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
journal = Journal(Path.cwd(), {stages})
sys.exit(Runner(Path.cwd(), journal, False).attend({seconds}, {again}))
"""
HELD = "echo $$ > pid; until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    (tmp_path / "go").touch()  # whatever is still held may end


def stage(name, script="true", *needs):
    return Stage(name, ["sh", "-c", f"echo {name} >> ran; {script}"], needs)


def ran(folder):
    """The stages that have begun since this was last asked."""
    (file := folder / "ran").touch()
    names = file.read_text().split()
    file.unlink()
    return names


def held_pid(folder):
    return int(eventually(lambda: (folder / "pid").exists() and (folder / "pid").read_text()))


def run(folder, *stages):
    (journal := Journal(folder, stages)).run(lambda: None)
    return journal


def attending(*stages, seconds=PATIENCE, again=()):
    script = ATTEND.format(stages=stages, seconds=seconds, again=again)
    return Command(sys.executable, "-c", script, env={"PYTHONPATH": str(bundle.ROOT)})


def attend(*stages, **options):
    with attending(*stages, **options) as command:
        return command.wait()


def test_a_failure_stops_only_what_needs_it_and_is_plain_in_the_report(folder):
    broken = stage("b", "echo half; echo the reason >&2; exit 3", "a")
    stages = stage("a", "echo fine; echo noise >&2"), broken, stage("c", "true", "b")
    journal = run(folder, *stages, stage("d", "true", "c"), stage("e", "true", "a"))
    assert ran(folder) == ["a", "b", "e"]
    text = render(journal, simulated=False)
    assert text.splitlines()[2] == "**FAILED: b. SKIPPED: c, d.**"
    assert "half\nthe reason\nFAILED: it ended with status 3" in text
    assert ("fine" in text, "noise" in text, "simulated" in text.lower()) == (True, False, False)


def test_a_rehearsal_marks_every_figure(folder):
    text = render(run(folder, stage("a", "echo 5230 tokens/s; echo 1.65x; exit 1")), simulated=True)
    figures = [line for line in text.splitlines() if any(map(str.isdigit, line))]
    assert "SIMULATED" in text.splitlines()[0]
    assert "5230 tokens/s  [simulated]" in figures
    assert all(line.endswith("[simulated]") for line in figures)


def test_a_stage_runs_again_only_when_it_or_what_it_needs_has_changed(folder):
    a, b, c = stage("a"), stage("b", "true", "a"), stage("c")
    run(folder, a, b, c), run(folder, a, b, c)
    assert ran(folder) == ["a", "b", "c"]
    changed = stage("a", "true --simulated")
    assert Journal(folder, [changed, b, c]).named(State.PASSED) == ["c"]
    run(folder, changed, b, c)
    assert ran(folder) == ["a", "b"]


def test_a_stage_that_hangs_or_cannot_start_fails(folder):
    journal = run(folder, replace(stage("a", HELD), limit=0.1), Stage("b", ["./absent"]))
    assert "stopped after" in journal.outcome("a").error
    assert "could not start" in journal.outcome("b").error


def test_a_stage_leaves_no_process_behind(folder):
    run(folder, stage("a", f"sh -c '{HELD}' & until [ -s pid ]; do sleep 0.02; done"))
    assert eventually(lambda: not is_running(held_pid(folder)))


def test_a_run_outlives_its_command_and_the_next_one_joins_it(folder):
    stages = stage("a"), stage("b", HELD, "a"), stage("c", "true", "b")
    assert attend(*stages, seconds=0) == UNFINISHED
    held_pid(folder)
    assert attend(*stages, seconds=0) == UNFINISHED
    assert attend(*stages, again=["a"]) == 1
    assert "**not finished: b, c.**" in (folder / "report.md").read_text()
    (folder / "go").touch()
    assert attend(*stages) == 0
    assert ran(folder) == ["a", "b", "c"]
    assert "Every stage passed" in (folder / "report.md").read_text()
    assert (attend(*stages, again=["b"]), ran(folder)) == (0, ["b", "c"])


def test_a_failure_is_shown_once_and_then_tried_again(folder):
    stages = stage("a"), stage("b", f"{HELD}; [ -e mended ]")
    assert attend(*stages, seconds=0) == UNFINISHED
    (folder / "go").touch()
    eventually(lambda: not is_running(int((folder / "runner.pid").read_text())))
    (folder / "mended").touch()
    assert (attend(*stages), ran(folder)) == (1, ["a", "b"])
    assert (attend(*stages), ran(folder)) == (0, ["b"])


def test_ctrl_c_ends_the_run_and_the_next_begins_at_that_stage(folder):
    stages = stage("a"), stage("b", HELD)
    with attending(*stages) as command:
        pid = held_pid(folder)
        eventually(lambda: "b: started" in command.log)
        command.process.send_signal(signal.SIGINT)
        assert command.wait() == UNFINISHED
    assert not is_running(pid)
    (folder / "go").touch()
    assert (attend(*stages), ran(folder)) == (0, ["a", "b", "b"])


def test_no_figure_of_a_rehearsal_is_kept_for_a_real_check(folder):
    real, rehearsed = (plan(folder, "llama-8b", 1, simulated) for simulated in (False, True))
    names = [stage.name for stage in real]
    assert all(set(stage.needs) <= set(names[:at]) for at, stage in enumerate(real))
    alike = [a.name for a, b in zip(real, rehearsed, strict=True) if a.command == b.command]
    assert alike == ["fetch", "install", "compile"]
    on_the_card = {name for name in BENCH_ROWS if name.startswith("gpu-")}
    assert {name for name in names if name.startswith("gpu-")} == on_the_card


def test_a_bundle_gives_back_its_wheels_and_names_the_python_that_it_lacks(folder, monkeypatch):
    monkeypatch.setattr(bundle, "BUNDLES", folder / "bundles")
    (folder / "in/wheels").mkdir(parents=True)
    (program := zipfile.ZipInfo("bin/cmake")).external_attr = 0o755 << 16
    with zipfile.ZipFile(folder / "in/wheels/a.whl", "w") as wheel:
        wheel.writestr(program, content := os.urandom(100), zipfile.ZIP_DEFLATED)
    bundle.pack(folder / "in", bundle.bundle_for("3.99"))
    with pytest.raises(SystemExit, match=f"--python={bundle.THIS_PYTHON}"):
        prepare.fetch(folder / "out")
    bundle.pack(folder / "in", bundle.bundle_for(bundle.THIS_PYTHON))
    prepare.fetch(folder / "out")
    with zipfile.ZipFile(folder / "out/wheels/a.whl") as wheel:
        assert wheel.read("bin/cmake") == content
        assert wheel.getinfo("bin/cmake").external_attr == program.external_attr


def test_the_pruned_source_keeps_what_is_compiled(folder):
    bundle.copy_pruned(bindings_source(), folder / "pruned", ["cpu", "cuda"])
    tree = folder / "pruned/vendor/llama.cpp"
    kept = (
        "src/models",
        "ggml/src/ggml-cuda",
        "ggml/src/ggml-opt.cpp",
        "tools/server",
        "ui/apps/chat/ui.h.in",
    )
    assert all((tree / path).exists() for path in kept)
    assert not any((tree / path).exists() for path in (".git", "models", "ggml/src/ggml-sycl"))
