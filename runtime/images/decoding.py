"""Decoding an image's file to upright RGB pixels, and cutting it into views. No other runtime module uses Pillow."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from ...engines.bundle.image_sizing import Layout, Size
from ...engines.bundle.vision import Pixels
from ...errors import ForedraftError

MOST_PIXELS = 70_000_000  # a phone's 64 megapixels fit

# The only formats that are read. Pillow knows many more, and reads some of them by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_END_OF_JPEG = b"\xff\xd9"

_changing_warnings = threading.Lock()


def checked_size(content: object, name: str) -> Size:
    """Return an image's width and height, before any EXIF rotation.

    Without decoding the pixels, this refuses an image that is too large or is cut short. `name` is used in errors.
    """
    if not isinstance(content, bytes | Image.Image):
        raise ForedraftError(
            f"{name} is of type {type(content).__name__}: expected a path, bytes or a Pillow image. For an array, use "
            "`PIL.Image.fromarray`."
        )
    with _explaining(name):
        image = _opened(content)
        width, height = image.size
        if not 0 < width * height <= MOST_PIXELS:
            raise _wrong_size(name, f"{width} x {height}")
        if isinstance(content, bytes):
            _check_whole(image, content)
    return width, height


def upright(content: bytes | Image.Image, name: str) -> Image.Image:
    """Decode an image to an RGB copy as a viewer would show it: rotated by its EXIF tag, and on a white background.

    An animation gives its first frame.
    """
    with _explaining(name):
        image = ImageOps.exif_transpose(_opened(content))
        if image.mode.startswith("I;16"):  # 16 bits of grey, which `convert` would clip to white
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        if image.mode in ("F", "I"):
            raise ForedraftError(f"{name} holds 32-bit numbers, which have no agreed range. Convert it to 8 bits.")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def views_of(image: Image.Image, layout: Layout, resample: int) -> list[Pixels]:
    for size in layout.steps:
        image = image.resize(size, resample)
    if not (side := layout.tile):
        return [np.asarray(image)]
    corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
    tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
    return [np.asarray(view) for view in (*tiles, image.resize((side, side), resample))]


def _opened(content: bytes | Image.Image) -> Image.Image:
    if isinstance(content, Image.Image):
        return content
    with _changing_warnings, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        return Image.open(io.BytesIO(content), formats=_FORMATS)


def _check_whole(image: Image.Image, content: bytes) -> None:
    """Raise if an image's file is cut short, which a decoder would notice only on reaching the end.

    Pillow's `verify` reads a PNG's checksums but nothing of a JPEG, so a JPEG is searched for its end marker.
    """
    if isinstance(image, JpegImageFile) and image.fp and content.find(_END_OF_JPEG, image.fp.tell()) < 0:
        raise OSError("image file is truncated")
    image.verify()


def _wrong_size(name: str, found: str) -> ForedraftError:
    return ForedraftError(f"{name} has {found} pixels, and the limit is {MOST_PIXELS // 10**6} million. Resize it.")


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (ForedraftError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _wrong_size(name, "too many") from None
    except UnidentifiedImageError:
        raise ForedraftError(
            f"{name} is damaged, or is in none of the formats that are read: {', '.join(_FORMATS)}. If it is in "
            "another, such as an iPhone's HEIC, save it as a JPEG."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ForedraftError(f"{name} is damaged or cut short ({str(error)[:100]}). Save or send it again.") from None
