"""Short-lived children: fetch and check a model, or list devices.

Either may load the native library, take much memory or crash, so neither runs in the launcher.
"""

import sys
from pathlib import Path

from protocol.codec import encode
from protocol.model import Pooling, Purpose
from worker.launcher.facts import Gpu, LaunchError, ModelFiles, Sighting
from worker.launcher.host import cores_near
from worker.models.errors import ModelError
from worker.models.header import Header, read_header
from worker.models.resolve import resolve
from worker.parent import Parent, Signal
from worker.settings.model import ModelSettings


def _model(settings: ModelSettings) -> ModelFiles:
    def find(path: str, repo: str, file: str = "") -> Path:
        return resolve(
            path=path, repo=repo, file=file, token=settings.hf_token, offline=settings.offline
        )

    for adapter in settings.all_adapters:
        read_header(Path(adapter.path))
    path = find(settings.model, settings.hf_repo, settings.hf_file)
    _check_purpose(settings, path, header := read_header(path))
    if not (settings.draft_model or settings.draft_hf_repo):
        return ModelFiles(str(path), header)
    draft = find(settings.draft_model, settings.draft_hf_repo)
    return ModelFiles(str(path), header, str(draft), read_header(draft))


def _check_purpose(settings: ModelSettings, path: Path, header: Header) -> None:
    """llama.cpp would run these, and give numbers that mean nothing."""
    ranks = header.pooling == Pooling.RANK
    if settings.purpose is Purpose.RERANK and not header.classifies:
        raise ModelError(f"{path} has no head that gives a score, so it cannot rerank")
    if settings.purpose is Purpose.EMBEDDING and ranks and not settings.pooling:
        raise ModelError(f"{path} is a reranker: use --reranking")
    if settings.generates and not header.causal:
        flag = "--reranking" if ranks else "--embeddings"
        raise ModelError(f"{path} is an encoder, and cannot generate: add {flag}")


def _devices() -> Sighting:
    from worker.engine import devices  # a cached model is found without the native library
    from worker.engine.native import EngineError

    try:
        seen = devices.list_gpus()
    except EngineError as error:
        raise LaunchError(str(error)) from None
    gpus = (
        Gpu(d.name, d.description, d.free, cores_near(d.pci_id), kv_rows=d.kv_rows) for d in seen
    )
    return Sighting(tuple(gpus), devices.has_cuda_backend())


def main() -> None:
    wants_model = sys.argv[1] == "model"
    parent = Parent(relayed=not wants_model)
    try:
        answer = _model(parent.read(ModelSettings)) if wants_model else _devices()
    except (ModelError, LaunchError) as error:
        parent.tell(Signal.FAILED, str(error))
        sys.exit(1)
    parent.tell(Signal.ANSWER, encode(answer).hex())


if __name__ == "__main__":
    main()
