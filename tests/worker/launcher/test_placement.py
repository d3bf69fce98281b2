import pytest

from worker.launcher.facts import Gpu, LaunchError
from worker.launcher.host import Cpus
from worker.launcher.placement import group_gpus, place
from worker.settings.model import ModelSettings, SplitMode
from worker.settings.values import ALL_LAYERS

TWO_SOCKETS = Cpus(tuple((core, core + 16) for core in range(16)), quota=16)
GPUS = [
    Gpu(f"CUDA{n}", selector=f"GPU-{letter}", cores=tuple(range(n // 2 * 8, n // 2 * 8 + 8)))
    for n, letter in enumerate("abcd")
]


def placed(found=GPUS, cpus=TWO_SOCKETS, **flags):
    settings = ModelSettings(**flags)
    return place([(group, settings.threads) for group in group_gpus(settings, found)], cpus)


def test_each_gpu_gets_a_worker_that_sees_it_alone():
    assert [(p.label, p.cuda_visible, p.devices) for p in placed()] == [
        (gpu.name, gpu.selector, ("CUDA0",)) for gpu in GPUS
    ]


def test_a_gpu_worker_gets_a_few_threads_near_its_device():
    first, *_, last = placed()
    assert (first.threads, first.cores) == (4, (*range(8), *range(16, 24)))
    assert last.cores == (*range(8, 16), *range(24, 32))


@pytest.mark.parametrize(
    ("flags", "visible"),
    [
        ({"gpus_per_worker": 2}, ["GPU-a,GPU-b", "GPU-c,GPU-d"]),
        ({"gpus_per_worker": 3}, ["GPU-a,GPU-b,GPU-c"]),
        ({"tensor_split": (3.0, 1.0)}, ["GPU-a,GPU-b", "GPU-c,GPU-d"]),
        ({"devices": ("CUDA3", "cuda1")}, ["GPU-d,GPU-b"]),
        ({"gpus": (0, 2)}, ["GPU-a", "GPU-c"]),
        ({"gpus": (1,), "workers": 2}, ["GPU-b", "GPU-b"]),
        ({"workers": 5}, ["GPU-a", "GPU-b", "GPU-c", "GPU-d", "GPU-a"]),
        ({"devices": ("none",)}, [""]),
        ({"split_mode": SplitMode.NONE, "main_gpu": 0}, ["GPU-a"]),
        ({"n_gpu_layers": 0}, [""]),
    ],
)
def test_flags_choose_and_group_the_gpus(flags, visible):
    assert [placement.cuda_visible for placement in placed(**flags)] == visible


def test_a_bad_gpu_is_kept_out_of_the_groups_that_could_work():
    gpus = [Gpu("CUDA0", selector="0", error="fell off the bus"), *GPUS[1:3]]
    assert [placement.label for placement in placed(gpus, gpus_per_worker=2)] == ["CUDA1,CUDA2"]


def test_gpus_of_another_back_end_are_named_directly():
    assert [p.devices for p in placed([Gpu("Vulkan0"), Gpu("Vulkan1")])] == [
        ("Vulkan0",),
        ("Vulkan1",),
    ]


@pytest.mark.parametrize(
    ("gpus", "flags", "words"),
    [
        (GPUS, {"devices": ("CUDA7",)}, "CUDA7.*offers CUDA0, CUDA1"),
        (GPUS, {"gpus": (4,)}, "--gpus names number 4"),
        (GPUS, {"gpus_per_worker": 5}, "needs 5 GPUs"),
        (GPUS, {"gpus_per_worker": 2, "tensor_split": (1.0, 1.0, 1.0)}, "3 shares"),
        (GPUS, {"split_mode": SplitMode.NONE, "main_gpu": 7}, "--main-gpu names number 7"),
        ([], {"devices": ("CUDA0",)}, "no GPU"),
        ([], {"gpus_per_worker": 2}, "no GPU"),
    ],
)
def test_a_gpu_that_is_not_there_is_an_error(gpus, flags, words):
    with pytest.raises(LaunchError, match=words):
        placed(gpus, **flags)


@pytest.mark.parametrize("layers", [99, ALL_LAYERS])
def test_asking_for_layers_on_a_machine_with_no_gpu_is_not_passed_over(caplog, layers):
    assert [placement.label for placement in placed([], n_gpu_layers=layers)] == ["CPU"]
    assert "no GPU was found" in caplog.text


def test_with_no_gpu_one_worker_has_a_thread_for_each_physical_core():
    assert [(p.threads, len(p.cores)) for p in placed([])] == [(16, 32)]


def test_cpu_workers_get_disjoint_cores_within_the_quota():
    workers = placed([], TWO_SOCKETS._replace(quota=6), workers=3)
    assert sorted(cpu for worker in workers for cpu in worker.cores) == list(range(32))
    assert [worker.threads for worker in workers] == [2, 2, 2]


def test_more_cpu_workers_than_cores_share_them_with_a_warning(caplog):
    assert [p.cores for p in placed([], Cpus(((4,), (5,)), 2), workers=3)] == [(4,), (5,), (4,)]
    assert "must share 2 cores" in caplog.text
