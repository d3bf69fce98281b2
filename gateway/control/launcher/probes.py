"""Run probes: short-lived children that list devices, fetch files or place models."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gateway.control.launcher.child import Child
from protocol.codec import decode
from protocol.launch.backends import NO_GPUS
from protocol.launch.facts import DeviceList, LaunchError, ModelFiles
from protocol.launch.layout import Arrangement, Demand, Machine
from protocol.launch.model import ModelSettings
from protocol.launch.probes import DownloadProgress, DownloadRequest, PlacementRequest
from protocol.launch.spec import HeldFile
from protocol.launch.visibility import visibility_environment
from worker.models.downloads import downloads_folder
from worker.models.errors import ModelError
from worker.models.held import hold, release
from worker.parent import Signal

T = TypeVar("T")

_N_TRIES = 2
# Seconds of silence after which a probe is killed.
_LEAST_TIMEOUT = 10.0  # it is silent while Python starts
_DOWNLOAD_TIMEOUT = 60
_DEVICES_TIMEOUT = 120


class FetchedFiles(NamedTuple):
    """A model's files on this host, with their headers. They are held open until closed."""

    files: ModelFiles
    held: tuple[HeldFile, ...]

    def close(self) -> None:
        for file in self.held:
            release(file)


async def probe_devices(environment: Mapping[str, str]) -> DeviceList:
    """Return the devices that a process sees in this environment."""
    return await _run_probe(DeviceList, "devices", None, environment, _DEVICES_TIMEOUT)


async def fetch_files(settings: ModelSettings) -> FetchedFiles:
    """Find, download or convert a model's files, and open them. The caller closes them."""
    files = await _run_probe(ModelFiles, "model", settings, NO_GPUS, _timeout(settings))
    headers = [
        (files.path, files.header),
        (files.draft_path, files.draft_header),
        (files.projector_path, files.projector_header),
        *zip((adapter.path for adapter in settings.all_adapters), files.adapters, strict=True),
    ]
    try:
        held = tuple(hold(path, header.fingerprint) for path, header in headers if header)
    except ModelError as error:
        raise LaunchError(str(error)) from None
    return FetchedFiles(files, held)


async def arrange_models(
    demands: Sequence[Demand], machine: Machine, held: Sequence[HeldFile]
) -> Arrangement:
    """Return the GPUs and sizes of each model's workers."""
    request = PlacementRequest(tuple(demands), machine, tuple(held))
    timeout = max(_timeout(demand.settings) for demand in demands)
    return await _run_probe(
        Arrangement, "layout", request, visibility_environment(request.shown), timeout, held
    )


async def download_model(order: DownloadRequest) -> AsyncGenerator[DownloadProgress, None]:
    """Yield a download's progress. The first item names the model, before any file is touched.

    Raises LaunchError.
    """
    environment = {"HF_XET_CACHE": str(downloads_folder() / ".xet")}
    child = await Child.spawn("worker.probe download", "download", environment)
    child.send_request(order)
    try:
        while message := await child.read_message(_DOWNLOAD_TIMEOUT):
            if message.signal is Signal.ANSWER:
                return
            if message.signal is Signal.PROGRESS:
                progress = decode(DownloadProgress, message.frame)
                yield progress
                if not progress.file:
                    child.proceed()
    finally:
        reason = await child.kill()
    raise LaunchError(reason)


async def _run_probe(
    answer_type: type[T],
    topic: str,
    request: object,
    environment: Mapping[str, str],
    timeout: float,  # noqa: ASYNC109
    held: Sequence[HeldFile] = (),
) -> T:
    """Return a probe's answer, or raise LaunchError. A probe that is killed runs once more."""
    descriptors = [descriptor for file in held for descriptor in file.descriptors]
    relays_log = topic != "model"  # the progress bars of a download go straight to the user
    for _ in range(_N_TRIES):
        child = await Child.spawn(
            f"worker.probe {topic}", "probe", environment, descriptors, relays_log=relays_log
        )
        child.send_request(request)
        try:
            while message := await child.read_message(timeout):
                if message.signal is Signal.ANSWER:
                    return decode(answer_type, message.frame)
        finally:
            reason = await child.kill()
        if not child.was_killed_from_outside:
            break
    raise LaunchError(reason if child.gave_reason else f"looking for the {topic} failed: {reason}")


def _timeout(settings: ModelSettings) -> float:
    return max(settings.worker_timeout, _LEAST_TIMEOUT)
