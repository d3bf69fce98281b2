"""Short-lived children: fetch and check a model, list devices, or place models on them.

Each may load the native library, take much memory or crash, so none runs in the launcher.
Each imports only the libraries that it needs.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from protocol.codec import encode
from protocol.launch.facts import DeviceList, Gpu, LaunchError, ModelFiles
from protocol.launch.header import Header
from protocol.launch.layout import Arrangement
from protocol.launch.model import ModelSettings
from protocol.launch.probes import DownloadNews, DownloadOrder, PlacementRequest
from protocol.model import Pooling, Purpose
from worker.models.errors import ModelError
from worker.models.header import read_header
from worker.parent import Parent, Signal
from worker.probe.arrange import arrange
from worker.probe.host import cores_near


def _model(settings: ModelSettings) -> ModelFiles:
    from worker.models.drafts import resolve_draft
    from worker.models.projectors import resolve_projector
    from worker.models.resolve import resolve

    adapters = tuple(read_header(Path(adapter.path)) for adapter in settings.all_adapters)
    path = resolve(
        path=settings.model,
        repo=settings.hf_repo,
        file=settings.hf_file,
        token=settings.hf_token,
        offline=settings.offline,
    )
    _check_purpose(settings, path, header := read_header(path))
    files = ModelFiles(str(path), header, adapters=adapters)
    if projector := resolve_projector(settings, path):
        files = replace(
            files, projector_path=str(projector), projector_header=read_header(projector)
        )
    if not (draft := resolve_draft(settings, path)):
        return files
    return replace(files, draft_path=str(draft), draft_header=read_header(draft))


def _check_purpose(settings: ModelSettings, path: Path, header: Header) -> None:
    """llama.cpp would run these, and give numbers that mean nothing."""
    ranks = header.pooling == Pooling.RANK
    if settings.purpose is Purpose.RERANK and not header.classifies:
        raise ModelError(f"{path} has no head that gives a score, so it cannot rerank")
    if settings.purpose is Purpose.RERANK and header.lacks_pooler:
        raise ModelError(
            f"{path} lacks the tensor cls.weight, which llama.cpp's converter drops, so its scores"
            " would be noise. Serve the original checkpoint, which slotpool converts whole, as in:"
            " slotpool -hf cross-encoder/ms-marco-MiniLM-L6-v2 --reranking"
        )
    if settings.purpose is Purpose.EMBEDDING and ranks and not settings.pooling:
        raise ModelError(f"{path} is a reranker: use --reranking")
    if settings.generates and not header.causal:
        flag = "--reranking" if ranks else "--embeddings"
        raise ModelError(f"{path} is an encoder, and cannot generate: add {flag}")


def _download(order: DownloadOrder, parent: Parent) -> None:
    from worker.models.downloads import files_to_fetch, name_of
    from worker.models.hub import open_repository
    from worker.models.names import parse_spec
    from worker.models.progress import reporting_bar

    def report(file: str = "", done: int = 0, total: int = 0) -> None:
        parent.tell(Signal.PROGRESS, encode(DownloadNews(name, file, done, total)).hex())

    repository = open_repository(spec := parse_spec(order.repo), order.token, retries=True)
    parts, sidecars = files_to_fetch(spec, repository.files, order.sidecars)
    name = name_of(spec.repo, parts[0])
    report()
    sys.stdin.readline()
    for file in (*sidecars, *parts):  # it is listed once the last is there
        size = repository.fetch(file, reporting_bar(partial(report, file))).stat().st_size
        report(file, size, size)
    repository.write_ref()


def _devices() -> DeviceList:
    from worker.engine import devices
    from worker.engine.native import EngineError

    try:
        seen = devices.list_gpus()
    except EngineError as error:
        raise LaunchError(str(error)) from None
    gpus = (Gpu(**device._asdict(), cores=cores_near(device.pci_id)) for device in seen)
    return DeviceList(tuple(gpus), tuple(devices.backends()))


def _layout(question: PlacementRequest) -> Arrangement:
    from worker.probe.measuring import Measurer

    logging.getLogger("llama.cpp").setLevel(logging.ERROR)  # the workers will say it all again
    return arrange(question.demands, question.machine, Measurer(question.shown, question.held))


def main() -> None:
    topic = sys.argv[1]
    parent = Parent(relayed=topic != "model")
    probes: dict[str, Callable[[], object]] = {
        "model": lambda: _model(parent.read(ModelSettings)),
        "download": lambda: _download(parent.read(DownloadOrder), parent),
        "devices": _devices,
        "layout": lambda: _layout(parent.read(PlacementRequest)),
    }
    try:
        # Only a hung driver makes looking at devices slow. The others may rightly take any time.
        with nullcontext() if topic == "devices" else parent.beating():
            answer = probes[topic]()
    except (ModelError, LaunchError) as error:
        parent.tell(Signal.FAILED, str(error))
        sys.exit(1)
    parent.tell(Signal.ANSWER, encode(answer).hex())
