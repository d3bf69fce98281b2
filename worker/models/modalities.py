"""Reads which kinds of input, images or audio, a multimodal projector accepts."""

from contextlib import suppress

from protocol.launch.model import ModelSettings
from protocol.media import Modality
from worker.models.errors import ModelError
from worker.models.gguf_file import Part, read_part
from worker.models.source import expand_path

_ENCODERS = {"clip.has_vision_encoder": Modality.IMAGE, "clip.has_audio_encoder": Modality.AUDIO}


def modalities_in(projector: Part) -> tuple[str, ...]:
    return tuple(kind.value for key, kind in _ENCODERS.items() if projector.metadata.get(key))


def declared_modalities(settings: ModelSettings) -> tuple[str, ...]:
    """Return the modalities of the `--mmproj` file. A bad file has none, and fails at its load."""
    with suppress(ModelError):
        if settings.finds_projector and settings.projector:
            return modalities_in(read_part(expand_path(settings.projector)))
    return ()
