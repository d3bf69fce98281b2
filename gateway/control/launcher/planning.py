"""The launcher's side of choosing: have probes find the files and place the models."""

from collections.abc import Sequence

from gateway.control.launcher.child import ask
from protocol.launch.backends import NO_GPUS
from protocol.launch.facts import LaunchError, ModelFiles
from protocol.launch.layout import Arrangement, Demand, Machine
from protocol.launch.model import ModelSettings
from protocol.launch.probes import PlacementRequest
from protocol.launch.spec import HeldFile
from protocol.launch.visibility import showing
from worker.models.errors import ModelError
from worker.models.held import hold

_LEAST_PATIENCE = 10.0  # seconds; a probe is silent while Python starts

Fetched = tuple[ModelFiles, tuple[HeldFile, ...]]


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
    question = PlacementRequest(tuple(demands), machine, tuple(held))
    patience = max(_patience(demand.settings) for demand in demands)
    return await ask(Arrangement, "layout", question, showing(question.shown), patience, held)


def _patience(settings: ModelSettings) -> float:
    return max(settings.worker_timeout, _LEAST_PATIENCE)
