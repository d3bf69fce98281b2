import os
import re

import pytest

from gateway.control.launcher.discovery import find_gpus, nvidia_devices, visible_selectors
from protocol.launch.facts import DeviceList, Gpu, LaunchError
from worker.probe.host import available_cpus, available_memory, cpu_quota, gpu_vendors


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
    assert visible_selectors(inherited, "0123") == visible


@pytest.mark.parametrize(
    ("slices", "found"),
    [
        ("", ["0", "1"]),
        (
            "  MIG 1g Device 0: (UUID: MIG-m)\n  MIG 3g Device 1: (UUID: MIG-n)\n",
            ["MIG-m", "MIG-n", "GPU-b"],
        ),
    ],
)
def test_gpus_and_slices_are_found_though_the_tool_fails_on_one(
    tmp_path, monkeypatch, slices, found
):
    listing = f"GPU 0: A (UUID: GPU-a)\n{slices}GPU 1: B (UUID: GPU-b)"
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\nexit 15\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert nvidia_devices() == found


async def test_a_bad_gpu_fails_alone(monkeypatch):
    async def look(environment):
        selector = environment["CUDA_VISIBLE_DEVICES"]
        if selector == "GPU-bad":
            raise LaunchError("it was killed by SIGABRT")
        seen = (Gpu("CUDA0", "H100", 80),) if selector in ("2", "GPU-ok") else ()
        return DeviceList(seen, ("CUDA", "CPU"))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-bad,GPU-ok,3")
    gpus = await find_gpus("0123", {"NVIDIA"}, look)
    assert [(gpu.name, gpu.selector, gpu.free, bool(gpu.error)) for gpu in gpus] == [
        ("CUDA0", "2", 80, False),
        ("CUDA1", "GPU-bad", 0, True),
        ("CUDA2", "GPU-ok", 80, False),
        ("CUDA3", "3", 0, True),
    ]


@pytest.mark.parametrize(
    ("maker", "built", "variables", "words"),
    [
        ("NVIDIA", (), {}, "built without CUDA.*CUDA toolkit.*slotpool-engine"),
        ("AMD", ("CUDA",), {}, "built without ROCm or Vulkan.*ROCm.*slotpool-engine"),
        ("Intel", (), {}, "built without Vulkan.*glslc.*slotpool-engine"),
        ("NVIDIA", ("CUDA",), {}, "CUDA finds no device. Check the driver"),
        ("NVIDIA", ("CUDA",), {"CUDA_VISIBLE_DEVICES": "7"}, "CUDA_VISIBLE_DEVICES=7 names no GPU"),
        ("AMD", ("ROCm",), {"HIP_VISIBLE_DEVICES": "-1"}, "HIP_VISIBLE_DEVICES=-1 names no GPU"),
    ],
)
async def test_a_gpu_is_never_left_unused_in_silence(
    caplog, monkeypatch, maker, built, variables, words
):
    async def look(_):
        return DeviceList((), (*built, "CPU"))

    monkeypatch.setattr(os, "environ", variables)
    assert await find_gpus([], {maker}, look) == []
    assert re.search(f"has an {maker} GPU.*{words}", caplog.text)


async def test_a_driver_that_is_too_old_is_named(caplog):
    problem = "CUDA driver version is insufficient for CUDA runtime version"

    async def look(_):
        return DeviceList((), ("CUDA", "CPU"), (problem,))

    assert await find_gpus([], {"NVIDIA"}, look) == []
    assert f"{problem}. Install or upgrade the GPU's driver" in caplog.text
    [gpu] = await find_gpus(["0"], {"NVIDIA"}, look)
    assert problem in gpu.error


def vulkan_driver(*cards):
    """None is a software device, which ggml shows only when it is asked for by number."""

    async def look(environment):
        listed = environment.get("GGML_VK_VISIBLE_DEVICES")
        shown = filter(None, cards)
        if listed is not None:
            shown = [cards[n] for n in map(int, re.findall(r"\d", listed)) if n < len(cards)]
        gpus = [Gpu(f"Vulkan{n}", backend="Vulkan", pci_id=id or "") for n, id in enumerate(shown)]
        if environment.get("CUDA_VISIBLE_DEVICES"):
            gpus.append(Gpu("CUDA0", pci_id="0A"))
        return DeviceList(tuple(gpus), ("CUDA", "Vulkan"))

    return look


async def test_vulkans_devices_are_found_among_those_that_ggml_passes_over(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    gpus = await find_gpus([], {"AMD"}, vulkan_driver(None, "0b", "0c"))
    assert [(gpu.name, gpu.selector) for gpu in gpus] == [("Vulkan0", "1"), ("Vulkan1", "2")]


async def test_a_card_that_two_back_ends_offer_counts_once(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    gpus = await find_gpus(["0"], {"NVIDIA", "AMD"}, vulkan_driver("0a", "0b"))
    assert [gpu.name for gpu in gpus] == ["CUDA0", "Vulkan1"]


def test_cards_are_found_on_the_bus_without_a_driver(tmp_path):
    cards = {"a": ("0x030000", "0x1002"), "b": ("0x020000", "0x8086"), "c": ("0x030000", "0x1a03")}
    files = {
        f"sys/bus/pci/devices/{card}/{name}": text
        for card, texts in cards.items()
        for name, text in zip(("class", "vendor"), texts, strict=True)
    }
    assert gpu_vendors(lay_out(tmp_path, files)) == {"AMD"}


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
