"""Decode image files into the upright RGB pixels that a person would see."""

import io
import warnings
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "TGA")
MAX_PIXELS = 2**26
MAX_ASPECT = 200  # projectors scale the short side of a thinner image to nothing

Image.MAX_IMAGE_PIXELS = None  # our own limit is lower, and its error gives the size
PngImagePlugin.MAX_TEXT_CHUNK = 2**24  # a colour profile, or an editor's notes, may pass its 1 MiB
warnings.filterwarnings("ignore", module="PIL")  # it warns of clients' damaged metadata


class Pixels(NamedTuple):
    """A decoded image, with three bytes a pixel."""

    width: int
    height: int
    rgb: bytes

    @property
    def is_ordinary(self) -> bool:
        """Whether it is neither tiny nor thin, so that a projector can surely scale it."""
        short, long = sorted((self.width, self.height))
        return short >= 64 and long <= 4 * short


def read_image(data: bytes) -> Pixels | None:
    """Decode the first frame. Return None if it is no image, and raise ValueError if it is bad."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        problem = _size_problem(*image.size)
        if problem is None:
            image.load()
            image = _convert_to_rgb(_turn_upright(image))
    except UnidentifiedImageError:
        return None
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise ValueError(f"the image is damaged: {str(error)[:100]}") from None
    if problem:
        raise ValueError(f"the image is {image.width} by {image.height} pixels, {problem}")
    return Pixels(*image.size, image.tobytes())


def _size_problem(width: int, height: int) -> str | None:
    if width * height > MAX_PIXELS:
        return f"over the limit of {MAX_PIXELS} in all; scale it down"
    if max(width, height) > MAX_ASPECT * min(width, height):
        return f"and the limit for its long side is {MAX_ASPECT} times its short one"
    return None


def _turn_upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # viewers show an image whose EXIF is damaged as it is stored
        return image


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys to white
        greys = np.asarray(image)
        shown = np.where(greys == image.info.get("transparency", -1), 255, greys >> 8)
        image = Image.fromarray(shown.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
