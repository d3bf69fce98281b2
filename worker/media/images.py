"""Image files, as the upright RGB pixels that a person would see."""

import io
import warnings
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "TGA")
MOST_PIXELS = 2**26
MOST_ASPECT = 200  # projectors scale the short side of a thinner image to nothing

Image.MAX_IMAGE_PIXELS = None  # our own limit is lower, and its error gives the size
PngImagePlugin.MAX_TEXT_CHUNK = 2**24  # a colour profile, or an editor's notes, may pass its 1 MiB
warnings.filterwarnings("ignore", module="PIL")  # of clients' damaged metadata


class Pixels(NamedTuple):
    width: int
    height: int
    rgb: bytes

    @property
    def is_ordinary(self) -> bool:
        """Neither tiny nor thin."""
        short, long = sorted(self[:2])
        return short >= 64 and long <= 4 * short


def read_image(data: bytes) -> Pixels | None:
    """The first frame. None if it is no image; ValueError if it is a bad one."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if not (problem := _misfit(*image.size)):
            image.load()
            image = _as_rgb(_upright(image))
    except UnidentifiedImageError:
        return None
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise ValueError(f"the image is damaged: {str(error)[:100]}") from None
    if problem:
        raise ValueError(f"the image is {image.width} by {image.height} pixels, {problem}")
    return Pixels(*image.size, image.tobytes())


def _misfit(width: int, height: int) -> str:
    if width * height > MOST_PIXELS:
        return f"over the limit of {MOST_PIXELS} in all; scale it down"
    if max(width, height) > MOST_ASPECT * min(width, height):
        return f"and the limit for its long side is {MOST_ASPECT} times its short one"
    return ""


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # viewers show an image whose EXIF is damaged as it is stored
        return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys to white
        greys = np.asarray(image)
        shown = np.where(greys == image.info.get("transparency", -1), 255, greys >> 8)
        image = Image.fromarray(shown.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
