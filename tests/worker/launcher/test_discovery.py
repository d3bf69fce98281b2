import os

import pytest

from worker.launcher.discovery import count_nvidia_gpus, find_gpus, selectors
from worker.launcher.facts import Gpu, LaunchError, Sighting
from worker.launcher.host import available_cpus, available_memory, cpu_quota


@pytest.mark.parametrize(
    ("inherited", "visible"),
    [
        (None, ["0", "1", "2", "3"]),
        ("2, 0", ["2", "0"]),
        ("GPU-5f1c,MIG-77ab", ["GPU-5f1c", "MIG-77ab"]),
        ("1,-1,2", ["1"]),
        ("3,4,0", ["3"]),
        ("", []),
    ],
)
def test_an_inherited_list_is_read_as_cuda_reads_it(inherited, visible):
    assert selectors(inherited, 4) == visible


def test_gpus_are_counted_though_the_tool_fails_on_one(tmp_path, monkeypatch):
    listing = "GPU 0: A (UUID: GPU-a)\n  MIG 1g Device 0: (UUID: MIG-m)\nGPU 1: B (UUID: GPU-b)"
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\nexit 15\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert count_nvidia_gpus() == 2


async def test_a_bad_gpu_fails_alone():
    async def look(selector):
        if selector == "GPU-bad":
            raise LaunchError("it was killed by SIGABRT")
        return Sighting((Gpu("CUDA0", "H100", 80),) if selector in ("2", "GPU-ok") else (), True)

    gpus = await find_gpus(["2", "GPU-bad", "GPU-ok", "3"], look)
    assert [(gpu.name, gpu.selector, gpu.free, bool(gpu.error)) for gpu in gpus] == [
        ("CUDA0", "2", 80, False),
        ("CUDA1", "GPU-bad", 0, True),
        ("CUDA2", "GPU-ok", 80, False),
        ("CUDA3", "3", 0, True),
    ]


async def test_a_build_without_cuda_says_that_it_leaves_the_gpu_unused(caplog):
    async def look(_):
        return Sighting((), cuda_build=False)

    assert await find_gpus(["0"], look) == []
    assert "built without CUDA" in caplog.text


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_the_tightest_limits_of_cgroup_2_hold(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/box/memory.max": "5000",
        "sys/fs/cgroup/pod/box/memory.stat": "anon 1000\nfile 3000",
    }
    root = lay_out(tmp_path, files)
    assert (cpu_quota(root), available_cpus(root).quota, available_memory(root)) == (1.5, 1, 4000)


def test_a_quota_of_cgroup_1_holds(tmp_path):
    files = {
        "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    assert cpu_quota(lay_out(tmp_path, files)) == 3


def test_only_cores_within_the_affinity_are_offered(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 5})
    siblings = {1: "1,5", 2: "2,6", 5: "1,5"}
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": text
        for cpu, text in siblings.items()
    }
    assert available_cpus(lay_out(tmp_path, files)) == (((1, 5), (2,)), 2)
