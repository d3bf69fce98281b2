"""What all contenders share: one file, the same sizes, and the same cores and devices."""

import multiprocessing
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import NamedTuple, TypeVar

import uvloop

from bench.client import COMPLETION, Client
from bench.processes import SLOTPOOL, serving
from bench.prompts import varied
from bench.report import OURS, PEER
from bench.row import Contender, Sample
from bench.traces import TracedRequest
from gateway.control.launcher.allocation import choose
from gateway.control.launcher.cores import Claim, allot
from protocol.launch.facts import Gpu
from protocol.launch.layout import Group
from protocol.launch.model import ModelSettings
from protocol.launch.spec import GatewayAddress, Placement, Spec
from protocol.launch.values import AUTO
from protocol.launch.visibility import isolated
from protocol.messages import Status
from worker.models.resolve import resolve
from worker.probe import host
from worker.probe.groups import chosen_gpus

T = TypeVar("T")
Workload = Callable[[Client, Random], Awaitable[Sample]]
Command = Sequence[object]

LAYOUTS = {"-kvu": True, "-no-kvu": False}


class Shape(NamedTuple):
    n_slots: int
    n_ctx: int  # of one worker
    n_workers: int = 1

    @property
    def flags(self) -> Command:
        return "-np", self.n_slots, "-c", self.n_ctx


def model_file(name: str) -> Path:
    on_disk = name.startswith(("/", ".", "~")) or name.endswith(".gguf") or Path(name).exists()
    return resolve(path=name) if on_disk else resolve(repo=name)


@dataclass(frozen=True)
class Rig:
    model: Path
    embedder: str
    peer: Path
    gpus: Sequence[Gpu]
    threads: int  # 0 leaves the choice to slotpool
    quick: bool
    trace: Sequence[TracedRequest] | None = None  # a sample of the one that the user gave

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def placements(self, n_workers: int) -> list[Placement]:
        """Where slotpool puts so many workers of a model that one GPU holds."""
        settings = ModelSettings(threads=self.threads or AUTO)
        usable: list[Group] = [(gpu,) for gpu in chosen_gpus(settings, self.gpus) if not gpu.error]
        claims = [Claim(settings, own, not own) for own in islice(cycle(usable or [()]), n_workers)]
        return [
            replace(isolated(claim.gpus), cores=cores.cpus, threads=cores.threads)
            for claim, cores in zip(claims, allot(claims, host.available_cpus()), strict=True)
        ]

    def slotpool_command(self, model: Path, n_workers: int, *flags: object) -> Command:
        threads = ("-t", self.threads) if self.threads else ()
        return *SLOTPOOL, "-m", model, "--workers", n_workers, *threads, *flags

    def peer_commands(self, model: Path, n_workers: int, *flags: object) -> list[Command]:
        """A llama-server in the place of each worker."""
        commands: list[Command] = []
        for placed in self.placements(n_workers):
            confined = ["env", *map("=".join, placed.environment)]
            confined += ["taskset", "-c", ",".join(map(str, placed.cores))]
            devices = ("-dev", ",".join(placed.devices)) if placed.devices else ()
            commands.append(
                (*confined, self.peer, "-m", model, "-t", placed.threads, *devices, *flags)
            )
        return commands

    def slotpool(self, shape: Shape, workload: Workload, *flags: str) -> Contender:
        command = self.slotpool_command(self.model, shape.n_workers, *shape.flags, *flags)
        return served(OURS, "", [command], warmed(workload, shape))

    def peers(
        self, shape: Shape, workload: Workload, *flags: str, family: str = PEER, variant: str = ""
    ) -> list[Contender]:
        """llama-server in each of its KV layouts."""
        return [
            served(
                family,
                f"{variant} {layout}".strip(),
                self.peer_commands(self.model, shape.n_workers, *shape.flags, layout, *flags),
                warmed(workload, shape),
            )
            for layout in LAYOUTS
        ]

    def spec(self, model: Path, shape: Shape, unified: bool | None = None) -> Spec:
        """What the launcher would hand a worker."""
        settings = ModelSettings(
            model=str(model), n_slots=shape.n_slots, n_ctx=shape.n_ctx, kv_unified=unified
        )
        choice = uvloop.run(choose([replace(settings, workers=1)]))
        sizes, [placed] = choice.arrangement.workers[0][0].sizes, self.placements(1)
        status = Status(settings.name, 0, "", placed.label)
        return Spec(status, GatewayAddress(""), str(model), settings, sizes, placed)


def served(family: str, variant: str, commands: Sequence[Command], workload: Workload) -> Contender:
    """Each run starts the servers anew: it finds no cache, and has the device to itself."""

    def measure(rng: Random) -> Sample:
        async def drive(client: Client) -> Sample:
            return await workload(client, rng)

        with ExitStack() as stack:
            servers = [stack.enter_context(serving(command)) for command in commands]
            return uvloop.run(drive(Client(servers)))

    return Contender(family, variant, measure)


def warmed(workload: Workload, shape: Shape) -> Workload:
    async def run(client: Client, rng: Random) -> Sample:
        for number in range(shape.n_workers):  # both sides take idle workers in turn
            await client.post(COMPLETION, {"prompt": f"{number}. Hello"} | varied(Random(0), 4))
        return await workload(client, rng)

    return run


def as_worker(spec: Spec, job: Callable[..., T], *arguments: object) -> T:
    """Call `job(spec, *arguments)` in a new process, on a worker's cores and devices."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, partial(_confine, spec.placement)) as process:
        return process.submit(job, spec, *arguments).result()


def _confine(placed: Placement) -> None:
    os.environ.update(placed.environment)
    os.sched_setaffinity(0, placed.cores)
