"""Files as cameras, editors and recorders write them, and as nobody should."""

import struct
import zlib
from contextlib import suppress
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.projectors import picture, saved, tone
from worker.media.files import read_file
from worker.media.images import Pixels

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

BOTH = ("image", "audio")
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def flag():
    """Red on the left, blue on the right."""
    image = Image.new("RGB", (64, 32), RED)
    image.paste(BLUE, (32, 0, 64, 32))
    return image


def shown(data):
    width, height, rgb = read_file(data, BOTH)
    return np.frombuffer(rgb, np.uint8).reshape(height, width, 3).astype(int)


def png(width, height, depth=8, colour=2, rows=b""):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


FLAGS = {
    **{format: saved(flag(), format) for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")},
    **{format: saved(flag(), format) for format in ("AVIF", "PPM", "TGA")},
    "two views": saved(flag(), "MPO", save_all=True, append_images=[Image.new("RGB", (64, 32))]),
    "large profile": saved(flag(), icc_profile=bytes(2**21)),
    "progressive": saved(flag(), "JPEG", progressive=True),
    "CMYK": saved(flag().convert("CMYK"), "JPEG"),
    "palette": saved(flag().convert("P")),
    "animated": saved(flag(), "GIF", save_all=True, append_images=[Image.new("RGB", (64, 32))]),
    "16-bit": png(64, 32, 16, 2, (b"\0" + b"\xff\0\0\0\0\0" * 32 + b"\0\0\0\0\xff\0" * 32) * 32),
    "damaged EXIF": saved(flag(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
}


@pytest.mark.parametrize("name", FLAGS)
def test_every_format_shows_the_same_picture(name):
    pixels = shown(FLAGS[name])
    assert pixels.shape == (32, 64, 3)
    assert abs(pixels[16, [8, 56]] - [RED, BLUE]).max() < 12


@pytest.mark.parametrize(("orientation", "top"), [(6, RED), (8, BLUE)])
def test_a_photograph_is_turned_upright(orientation, top):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = shown(saved(flag(), "JPEG", exif=exif))
    assert pixels.shape == (64, 32, 3) and abs(pixels[8, 16] - top).max() < 12


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (
            saved(Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "WEBP", lossless=True),
            (255, 127, 127),
        ),
        (saved(Image.new("LA", (8, 8), (0, 0))), WHITE),
        (saved(Image.new("P", (8, 8), 0), "GIF", transparency=0), WHITE),
        (saved(Image.new("RGB", (8, 8), BLUE), transparency=BLUE), WHITE),
        (saved(Image.new("I;16", (8, 8), 0x4000)), (64, 64, 64)),
        (saved(Image.new("1", (8, 8), 1)), WHITE),
    ],
    ids=["alpha", "half", "grey alpha", "GIF", "keyed", "16-bit grey", "1-bit"],
)
def test_transparency_lies_on_white_and_depth_is_scaled(data, colour):
    assert tuple(shown(data)[4, 4]) == colour


@pytest.mark.parametrize(
    ("size", "words"), [((60000, 60000), "60000 by 60000 pixels, over"), ((4000, 1), "200 times")]
)
def test_the_size_is_checked_before_any_pixel_is_decoded(monkeypatch, size, words):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(ValueError, match=words):
        read_file(png(*size), BOTH)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_stereo_sound_becomes_mono_with_its_pitch(format):
    rate, blocks = read_file(tone(440, 1, 44100, format, channels=2), BOTH)
    samples = np.concatenate([*blocks])
    assert (rate, len(samples)) == (44100, 44100)
    assert abs(np.fft.rfft(samples)).argmax() == 440


@pytest.mark.parametrize(
    ("data", "modalities", "words"),
    [
        (b"hello", ("image",), "no image or audio that can be read; send one of JPEG.*TGA$"),
        (picture(0)[:-900], BOTH, "the image is damaged"),
        (b"\0\0\0\x18ftypmp42" + bytes(99), BOTH, "video is not supported"),
        (b"\0\0\0\x18ftypheic" + bytes(99), BOTH, "a HEIC image; send"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", BOTH, "no image"),
        (tone(), ("image",), "audio input"),
        (picture(0), ("audio",), "image input"),
        (tone(seconds=0.01), BOTH, "lasts 0.01 s"),
        (tone(0, 1801, 4000, "FLAC"), BOTH, "lasts 1801.00 s"),
        (tone(rate=1000), BOTH, "1000 samples a second"),
    ],
    ids=range(10),
)
def test_a_refusal_says_what_is_wrong(data, modalities, words):
    with pytest.raises(ValueError, match=words):
        read_file(data, modalities)


def test_a_damaged_file_is_read_or_refused():
    random, n_read = Random(0), 0
    files = [*FLAGS.values(), *(tone(seconds=0.2, format=each) for each in ("WAV", "FLAC", "MP3"))]
    for data in map(bytearray, files * 12):
        for _ in range(3):
            data[random.randrange(min(len(data), 200))] = random.randrange(256)
        with suppress(ValueError):
            content = read_file(bytes(data[: random.choice([None, len(data) // 2])]), BOTH)
            if isinstance(content, Pixels):
                assert len(content.rgb) == 3 * content.width * content.height
            else:
                assert all(abs(block).max() <= 1 for block in content.blocks)
            n_read += 1
    assert 0 < n_read < 12 * len(files)
