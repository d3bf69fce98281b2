"""Decode audio files into mono samples."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

FORMATS = ("WAV", "MP3", "FLAC", "Ogg", "AIFF")
MIN_SECONDS, MAX_SECONDS = 0.1, 1800
_RATES = range(4000, 192_001)
_BLOCK_SAMPLES = 2**20
_UNKNOWN_LENGTH = 2**62
_UNRECOGNISED = 1  # libsndfile's error code


class Sound(NamedTuple):
    """Mono audio, which is decoded as its blocks are read."""

    rate: int  # samples a second
    blocks: Iterator[NDArray[np.float32]]  # reading them may raise ValueError


def read_sound(data: bytes) -> Sound | None:
    """Open an audio file. Return None if it is not audio, and raise ValueError if it is bad."""
    try:
        file = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        if error.code == _UNRECOGNISED:
            return None
        raise ValueError(f"the audio is damaged: {error.error_string}") from None
    if file.samplerate not in _RATES:
        limits = f"{_RATES[0]} to {_RATES[-1]}"
        raise ValueError(f"the audio has {file.samplerate} samples a second; give it {limits}")
    if file.frames < _UNKNOWN_LENGTH:
        _check_length(file.frames / file.samplerate)
    return Sound(file.samplerate, _read_mono_blocks(file))


def _read_mono_blocks(file: soundfile.SoundFile) -> Iterator[NDArray[np.float32]]:
    """Yield the samples in blocks. A header's length may be wrong, so they are counted too."""
    size = _BLOCK_SAMPLES // file.channels
    n_frames = 0
    try:
        while len(block := file.read(size, "float32", always_2d=True)):
            n_frames += len(block)
            _check_length(max(n_frames / file.samplerate, MIN_SECONDS))
            yield np.nan_to_num(block).clip(-1, 1).mean(axis=1, dtype=np.float32)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"the audio is damaged: {error.error_string}") from None
    _check_length(n_frames / file.samplerate)


def _check_length(seconds: float) -> None:
    if not MIN_SECONDS <= seconds <= MAX_SECONDS:
        limits = f"{MIN_SECONDS} s and {MAX_SECONDS} s"
        raise ValueError(f"the audio lasts {seconds:.2f} s, and the limits are {limits}")
