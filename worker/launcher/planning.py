"""The launcher's side of choosing: have probes find the files and place the models."""

from collections.abc import Sequence
from dataclasses import dataclass

from worker.launcher.child import ask
from worker.launcher.facts import Gpu, LaunchError, ModelFiles
from worker.launcher.placement.layout import Arrangement, Demand, Machine
from worker.launcher.visibility import showing
from worker.models.errors import ModelError
from worker.models.held import hold
from worker.settings.backends import NO_GPUS
from worker.settings.model import ModelSettings
from worker.settings.spec import HeldFile

_LEAST_PATIENCE = 10.0  # seconds; a probe is silent while Python starts

Fetched = tuple[ModelFiles, tuple[HeldFile, ...]]


@dataclass(frozen=True, slots=True)
class Question:
    demands: tuple[Demand, ...]
    machine: Machine
    held: tuple[HeldFile, ...]

    @property
    def shown(self) -> list[Gpu]:
        return [gpu for gpu in self.machine.gpus if not gpu.error]


async def fetch(settings: ModelSettings) -> Fetched:
    """The caller releases what is held."""
    files = await ask(ModelFiles, "model", settings, NO_GPUS, _patience(settings))
    headers = [
        (files.path, files.header),
        (files.draft_path, files.draft_header),
        (files.projector_path, files.projector_header),
        *zip((adapter.path for adapter in settings.all_adapters), files.adapters, strict=True),
    ]
    try:
        return files, tuple(hold(path, header.fingerprint) for path, header in headers if header)
    except ModelError as error:
        raise LaunchError(str(error)) from None


async def arranged(
    demands: Sequence[Demand], machine: Machine, held: Sequence[HeldFile]
) -> Arrangement:
    question = Question(tuple(demands), machine, tuple(held))
    patience = max(_patience(demand.settings) for demand in demands)
    return await ask(Arrangement, "layout", question, showing(question.shown), patience, held)


def _patience(settings: ModelSettings) -> float:
    return max(settings.worker_timeout, _LEAST_PATIENCE)
