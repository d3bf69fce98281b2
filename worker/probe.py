"""Short-lived children: fetch and check a model, or list devices.

Either may load the native library, take much memory or crash, so neither runs in the launcher.
"""

import sys
from pathlib import Path

from protocol.codec import encode
from worker.launcher.facts import Gpu, ModelFiles, Sighting
from worker.launcher.host import cores_near
from worker.models.errors import ModelError
from worker.models.header import read_header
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
    if not (settings.draft_model or settings.draft_hf_repo):
        return ModelFiles(str(path), read_header(path))
    draft = find(settings.draft_model, settings.draft_hf_repo)
    return ModelFiles(str(path), read_header(path), str(draft), read_header(draft))


def _devices() -> Sighting:
    from worker.engine import devices  # a cached model is found without the native library

    gpus = (Gpu(d.name, d.description, d.free, cores_near(d.pci_id)) for d in devices.list_gpus())
    return Sighting(tuple(gpus), devices.has_cuda_backend())


def main() -> None:
    wants_model = sys.argv[1] == "model"
    parent = Parent(relayed=not wants_model)
    try:
        answer = _model(parent.read(ModelSettings)) if wants_model else _devices()
    except ModelError as error:
        parent.tell(Signal.FAILED, str(error))
        sys.exit(1)
    parent.tell(Signal.ANSWER, encode(answer).hex())


if __name__ == "__main__":
    main()
