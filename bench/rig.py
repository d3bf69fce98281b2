"""Build contenders that share one model file, the same sizes, and the same cores and devices."""

import multiprocessing
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import NamedTuple, TypeVar

import uvloop

from bench.client import COMPLETION, Client
from bench.processes import SLOTPOOL, Command, serving_all
from bench.prompts import varied_fields
from bench.report import OURS, PEER
from bench.row import Contender, Sample
from bench.traces import TracedRequest
from gateway.control.launcher.allocation import plan_placement
from gateway.control.launcher.cores import CoreClaim, allot_cores
from protocol.launch.facts import Gpu
from protocol.launch.layout import Group
from protocol.launch.model import ModelSettings
from protocol.launch.spec import GatewayAddress, Placement, WorkerSpec
from protocol.launch.values import AUTO
from protocol.launch.visibility import make_placement
from protocol.messages import Status
from worker.models.resolve import resolve
from worker.probe import host
from worker.probe.groups import chosen_gpus

T = TypeVar("T")
Workload = Callable[[Client, Random], Awaitable[Sample]]

LAYOUTS = {"-kvu": True, "-no-kvu": False}  # whether each flag makes the KV cache unified


class ServerShape(NamedTuple):
    """The size of a server: its slots, its context and its workers."""

    n_slots: int
    n_ctx: int  # of one worker
    n_workers: int = 1

    @property
    def flags(self) -> Command:
        return "-np", self.n_slots, "-c", self.n_ctx


def model_file(name: str) -> Path:
    """Return the GGUF file for a path or a hub repository, fetched and converted if need be."""
    on_disk = name.startswith(("/", ".", "~")) or name.endswith(".gguf") or Path(name).exists()
    return resolve(path=name) if on_disk else resolve(repo=name)


@dataclass(frozen=True)
class Rig:
    """What all rows run with: the model, the llama-server program, the devices and the options."""

    model: Path
    embedder: str
    peer: Path
    gpus: Sequence[Gpu]
    threads: int | None  # None leaves the choice to slotpool
    quick: bool
    trace: Sequence[TracedRequest] | None = None  # a sample of the one that the user gave

    def size(self, full: T, quick: T) -> T:
        """Return `quick` under --quick, and otherwise `full`."""
        return quick if self.quick else full

    def placements(self, n_workers: int) -> list[Placement]:
        """Return where slotpool puts `n_workers` workers of a model that fits one GPU."""
        settings = ModelSettings(threads=self.threads or AUTO)
        usable: list[Group] = [(gpu,) for gpu in chosen_gpus(settings, self.gpus) if not gpu.error]
        groups = islice(cycle(usable or [()]), n_workers)
        claims = [CoreClaim(settings, gpus, not gpus) for gpus in groups]
        return [
            replace(make_placement(claim.gpus), cores=cores.cpus, threads=cores.threads)
            for claim, cores in zip(claims, allot_cores(claims, host.available_cpus()), strict=True)
        ]

    def slotpool_command(self, model: Path, n_workers: int, *flags: object) -> Command:
        threads = ("-t", self.threads) if self.threads else ()
        return *SLOTPOOL, "-m", model, "--workers", n_workers, *threads, *flags

    def peer_commands(self, model: Path, n_workers: int, *flags: object) -> list[Command]:
        """Return a llama-server command for each worker, with that worker's cores and devices."""
        commands: list[Command] = []
        for placed in self.placements(n_workers):
            confined = ["env", *map("=".join, placed.environment)]
            confined += ["taskset", "-c", ",".join(map(str, placed.cores))]
            devices = ("-dev", ",".join(placed.devices)) if placed.devices else ()
            commands.append(
                (*confined, self.peer, "-m", model, "-t", placed.threads, *devices, *flags)
            )
        return commands

    def slotpool(self, shape: ServerShape, workload: Workload, *flags: str) -> Contender:
        """Return slotpool as a contender."""
        command = self.slotpool_command(self.model, shape.n_workers, *shape.flags, *flags)
        return server_contender(OURS, "", [command], with_warm_up(workload, shape.n_workers))

    def peers(
        self,
        shape: ServerShape,
        workload: Workload,
        *flags: str,
        family: str = PEER,
        variant: str = "",
    ) -> list[Contender]:
        """Return llama-server as a contender in each of its KV layouts."""
        return [
            server_contender(
                family,
                f"{variant} {layout}".strip(),
                self.peer_commands(self.model, shape.n_workers, *shape.flags, layout, *flags),
                with_warm_up(workload, shape.n_workers),
            )
            for layout in LAYOUTS
        ]

    def spec(self, model: Path, shape: ServerShape, unified: bool | None = None) -> WorkerSpec:
        """Return what the launcher would give a worker of this size."""
        settings = ModelSettings(
            model=str(model), n_slots=shape.n_slots, n_ctx=shape.n_ctx, kv_unified=unified
        )
        choice = uvloop.run(plan_placement([replace(settings, workers=1)]))
        sizes = choice.arrangement.workers[0][0].sizes
        [placed] = self.placements(1)
        status = Status(settings.name, 0, "", placed.label)
        return WorkerSpec(status, GatewayAddress(""), str(model), settings, sizes, placed)


def server_contender(
    family: str, variant: str, commands: Sequence[Command], workload: Workload
) -> Contender:
    """Return a contender that starts these servers and runs the workload on them.

    Each run starts them anew, so it finds no cache and has the device to itself.
    """

    def measure(rng: Random) -> Sample:
        async def drive(client: Client) -> Sample:
            return await workload(client, rng)

        with serving_all(commands) as servers:
            return uvloop.run(drive(Client(servers)))

    return Contender(family, variant, measure)


async def warm_up(client: Client, n_workers: int) -> None:
    """Send a short request for each worker. slotpool and `Client` both use idle ones in turn."""
    for number in range(n_workers):
        await client.post(COMPLETION, {"prompt": f"{number}. Hello"} | varied_fields(Random(0), 4))


def with_warm_up(workload: Workload, n_workers: int = 1) -> Workload:
    async def run(client: Client, rng: Random) -> Sample:
        await warm_up(client, n_workers)
        return await workload(client, rng)

    return run


def run_as_worker(spec: WorkerSpec, job: Callable[..., T], *arguments: object) -> T:
    """Call `job(spec, *arguments)` in a new process, on a worker's cores and devices."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, partial(_apply_placement, spec.placement)) as process:
        return process.submit(job, spec, *arguments).result()


def _apply_placement(placed: Placement) -> None:
    os.environ.update(placed.environment)
    os.sched_setaffinity(0, placed.cores)
