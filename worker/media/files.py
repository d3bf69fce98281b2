"""Decode a file as an image or as audio. Its bytes decide which, whatever its media type says."""

from collections.abc import Collection

from protocol.media import Modality
from worker.media import audio, images
from worker.media.audio import Sound
from worker.media.images import Pixels

_FORMATS = {Modality.IMAGE: images.FORMATS, Modality.AUDIO: audio.FORMATS}
_UNSUPPORTED = {  # by a signature among a file's first bytes
    b"ftyphei": "a HEIC image",
    b"ftypmif1": "a HEIF image",
    b"ftypjp2": "a JPEG 2000 image",
    b"ftypM4A": "M4A audio",
    b"ftyp": "an MP4 file, and video is not supported",
    b"\x1a\x45\xdf\xa3": "a WebM file: video is not supported, and nor is WebM audio",
    b"AVI LIST": "an AVI file, and video is not supported",
    b"%PDF": "a PDF",
    b"<svg": "an SVG drawing",
    b"<html": "a web page",
}


def read_file(data: bytes, modalities: Collection[str]) -> Pixels | Sound:
    """Decode a file. Raise ValueError if it is bad, or not among the model's `modalities`."""
    content = images.read_image(data) or audio.read_sound(data)
    if content is None:
        kinds = (kind for signature, kind in _UNSUPPORTED.items() if signature in data[:1000])
        formats = [name for kind, names in _FORMATS.items() if kind in modalities for name in names]
        raise ValueError(
            f"it is {next(kinds, 'no image or audio that can be read')}; "
            f"send one of {', '.join(formats)}"
        )
    modality = Modality.IMAGE if isinstance(content, Pixels) else Modality.AUDIO
    if modality not in modalities:
        raise ValueError(f"the file is {modality} input, which this model's projector cannot read")
    return content
