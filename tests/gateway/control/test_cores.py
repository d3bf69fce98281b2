import pytest

from gateway.control.launcher.cores import CoreClaim, allot_cores
from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.model import ModelSettings, Numa
from worker.probe.host import Cpus

TWO_SOCKETS = Cpus(tuple((core, core + 16) for core in range(16)), quota=16)
GPUS = [Gpu(f"CUDA{n}", cores=tuple(range(8 * n, 8 * n + 8))) for n in range(2)]


def on_cpu(n=1, cpus=TWO_SOCKETS, **flags):
    return allot_cores([CoreClaim(ModelSettings(**flags), (), True)] * n, cpus)


def test_a_gpu_worker_stays_near_its_device_unless_numa_is_asked_for():
    first, last = allot_cores(
        [CoreClaim(ModelSettings(), (gpu,), False) for gpu in GPUS], TWO_SOCKETS
    )
    assert (first.cpus, last.cpus) == ((*range(8), *range(16, 24)), (*range(8, 16), *range(24, 32)))
    [spread] = allot_cores(
        [CoreClaim(ModelSettings(numa=Numa.DISTRIBUTE), (GPUS[0],), False)], TWO_SOCKETS
    )
    assert len(spread.cpus) == 32


@pytest.mark.parametrize("gpus", [(), (GPUS[0],)], ids=["no GPU", "spilled"])
def test_a_worker_that_computes_has_a_thread_for_each_physical_core(gpus):
    assert allot_cores([CoreClaim(ModelSettings(), gpus, True)], TWO_SOCKETS) == [
        (tuple(range(32)), 16)
    ]


def test_cpu_workers_get_disjoint_cores_within_the_quota():
    workers = on_cpu(3, TWO_SOCKETS._replace(quota=6))
    assert sorted(cpu for worker in workers for cpu in worker.cpus) == list(range(32))
    assert [worker.threads for worker in workers] == [2, 2, 2]


def test_more_cpu_workers_than_cores_share_them_with_a_warning(caplog):
    assert [each.cpus for each in on_cpu(3, Cpus(((4,), (5,)), 2))] == [(4,), (5,), (4,)]
    assert "must share 2 cores" in caplog.text


def test_a_mask_and_a_range_add_up():
    assert on_cpu(2, cpu_mask=(0, 16), cpu_range=(1, 2, 3)) == [((0, 1, 16), 2), ((2, 3), 2)]
    with pytest.raises(LaunchError, match="name none of this process's CPUs: 0,1,"):
        on_cpu(cpu_range=(99,))
