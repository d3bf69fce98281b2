"""What a projector's file says that it reads."""

import os
from contextlib import suppress
from pathlib import Path

from protocol.launch.model import ModelSettings
from protocol.media import Modality
from worker.models.container import Part, read_part
from worker.models.errors import ModelError

_ENCODERS = {"clip.has_vision_encoder": Modality.IMAGE, "clip.has_audio_encoder": Modality.AUDIO}


def modalities_in(projector: Part) -> tuple[str, ...]:
    return tuple(kind.value for key, kind in _ENCODERS.items() if projector.metadata.get(key))


def declared_modalities(settings: ModelSettings) -> tuple[str, ...]:
    """Of the file that `--mmproj` names. Its faults are told when it is loaded."""
    with suppress(ModelError):
        if settings.finds_projector and settings.projector:
            return modalities_in(read_part(Path(os.path.expanduser(settings.projector))))  # noqa: PTH111
    return ()
