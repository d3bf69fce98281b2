"""A probe's entry point. It fetches and checks a model, lists devices, or places models.

Each probe may load the native library, take much memory or crash, so none runs in the launcher.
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
from protocol.launch.engine import EngineError
from protocol.launch.facts import DeviceList, Gpu, LaunchError, ModelFiles
from protocol.launch.header import Header
from protocol.launch.layout import Arrangement
from protocol.launch.model import ModelSettings
from protocol.launch.probes import DownloadProgress, DownloadRequest, PlacementRequest
from protocol.model import Pooling, Purpose
from worker.models.errors import ModelError, reading
from worker.models.header import read_header
from worker.parent import Parent, Signal
from worker.probe.arrange import arrange
from worker.probe.host import cores_near


def _fetch_model(settings: ModelSettings) -> ModelFiles:
    """Fetch a model with its projector and draft model, and read their headers."""
    from worker.models.drafts import resolve_draft
    from worker.models.projectors import resolve_projector
    from worker.models.resolve import resolve

    adapters = tuple(_read_adapter(Path(adapter.path)) for adapter in settings.all_adapters)
    path = resolve(
        path=settings.model,
        repo=settings.hf_repo,
        file=settings.hf_file,
        token=settings.hf_token,
        offline=settings.offline,
    )
    header = read_header(path)
    _check_purpose(settings, path, header)
    files = ModelFiles(str(path), header, adapters=adapters)
    if projector := resolve_projector(settings, path):
        files = replace(
            files, projector_path=str(projector), projector_header=read_header(projector)
        )
    if draft := resolve_draft(settings, path):
        files = replace(files, draft_path=str(draft), draft_header=read_header(draft))
    return files


def _read_adapter(path: Path) -> Header:
    """Read a LoRA adapter's header. For an adapter in PEFT's format, say how to convert it."""
    with reading(path):
        is_folder = path.is_dir()
        is_peft_file = path.suffix in (".safetensors", ".bin", ".json") and path.is_file()
        folder = path if is_folder else path.parent
        is_peft = (is_folder or is_peft_file) and (folder / "adapter_config.json").is_file()
    if is_peft:
        raise ModelError(
            f"{path} is a PEFT adapter, but llama.cpp loads only GGUF. Convert it with llama.cpp's"
            f" `convert_lora_to_gguf.py {folder}`, and give the .gguf file that this writes"
        )
    if is_folder:
        raise ModelError(f"{path} is a folder: give the LoRA adapter's .gguf file")
    return read_header(path)


def _check_purpose(settings: ModelSettings, path: Path, header: Header) -> None:
    """Refuse a model that cannot do what the flags ask. llama.cpp would run it and give noise."""
    is_reranker = header.pooling == Pooling.RANK
    if settings.purpose is Purpose.RERANK and not header.classifies:
        raise ModelError(f"{path} has no head that gives a score, so it cannot rerank or classify")
    if settings.purpose is Purpose.RERANK and header.lacks_pooler:
        raise ModelError(
            f"{path} lacks the tensor cls.weight, which llama.cpp's converter drops, so its scores"
            " would be noise. Serve the original checkpoint, which slotpool converts whole, as in:"
            " slotpool -hf cross-encoder/ms-marco-MiniLM-L6-v2 --reranking"
        )
    if settings.purpose is Purpose.EMBEDDING and is_reranker and not settings.pooling:
        raise ModelError(f"{path} is a reranker or a classifier: use --reranking")
    if settings.generates and not header.causal:
        flag = "--reranking" if is_reranker else "--embeddings"
        raise ModelError(f"{path} is an encoder, and cannot generate: add {flag}")


def _download(order: DownloadRequest, parent: Parent) -> None:
    """Download a model and its sidecars, and report the progress to the launcher."""
    from worker.models.downloads import download_name, files_to_fetch
    from worker.models.hub import open_repository
    from worker.models.names import parse_spec
    from worker.models.progress import reporting_bar

    def report(file: str = "", done: int = 0, total: int = 0) -> None:
        parent.send_line(Signal.PROGRESS, encode(DownloadProgress(name, file, done, total)).hex())

    spec = parse_spec(order.repo)
    repository = open_repository(spec, order.token, retries=True)
    parts, sidecars = files_to_fetch(spec, repository.files, order.sidecars)
    name = download_name(spec.repo, parts[0])
    report()
    sys.stdin.readline()  # The launcher checks the name before any file is touched.
    for file in (*sidecars, *parts):  # The model is listed once its last part is there.
        path = repository.fetch(file, reporting_bar(partial(report, file)))
        size = path.stat().st_size
        report(file, size, size)
    repository.write_ref()


def _list_devices() -> DeviceList:
    from worker.engine import devices, native

    found = devices.list_gpus()
    gpus = (Gpu(**device._asdict(), cores=cores_near(device.pci_id)) for device in found)
    return DeviceList(tuple(gpus), tuple(devices.backends()), tuple(native.start()))


def _place_models(request: PlacementRequest) -> Arrangement:
    from worker.probe.measuring import Measurer

    logging.getLogger("llama.cpp").setLevel(logging.ERROR)  # The workers log the same warnings.
    return arrange(request.demands, request.machine, Measurer(request.shown, request.held))


def main() -> None:
    """Run the probe that the first argument names, and send its answer to the launcher."""
    topic = sys.argv[1]
    parent = Parent(relayed=topic != "model")
    probes: dict[str, Callable[[], object]] = {
        "model": lambda: _fetch_model(parent.read(ModelSettings)),
        "download": lambda: _download(parent.read(DownloadRequest), parent),
        "devices": _list_devices,
        "layout": lambda: _place_models(parent.read(PlacementRequest)),
    }
    try:
        # Listing devices sends no heartbeat, as only a hung driver makes it slow.
        with nullcontext() if topic == "devices" else parent.reporting_alive():
            answer = probes[topic]()
    except (EngineError, ModelError, LaunchError) as error:
        parent.send_line(Signal.FAILED, str(error))
        sys.exit(1)
    parent.send_line(Signal.ANSWER, encode(answer).hex())
