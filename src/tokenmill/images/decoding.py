"""Decodes an image to upright 8-bit RGB, so that it looks as it does in a viewer."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image

from .. import limits

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow starts a program for some others
_DAMAGE = OSError, SyntaxError, ValueError, EOFError, struct.error
_TOO_LARGE = f"an image may have {limits.IMAGE_PIXELS} pixels, and {limits.IMAGE_SIDE} on a side"
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on those of some cameras.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(source: object) -> Image.Image:
    """Reads only the header of a file's bytes, or takes a Pillow image, and checks its size."""
    if isinstance(source, Image.Image):
        picture = source
    elif not isinstance(source, bytes):
        raise ValueError(f"it must be a Pillow image, a path, a URL or a file's bytes, not {type(source).__name__}")
    elif not source:
        raise ValueError("it is empty")
    else:
        try:
            picture = Image.open(io.BytesIO(source), formats=_FORMATS)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise ValueError(f"it is too large: {_TOO_LARGE}") from None
        except _DAMAGE:
            raise ValueError("it is no PNG, JPEG, WebP, GIF or BMP; convert HEIC, AVIF, TIFF or SVG first") from None
    width, height = picture.size
    if not 0 < width * height <= limits.IMAGE_PIXELS or max(width, height) > limits.IMAGE_SIDE:
        raise ValueError(f"it has {width} x {height} pixels, but {_TOO_LARGE}")
    return picture


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey, which turns nearly all of it white."""
    values = np.asarray(picture)
    grey = ((values.clip(0, 65535).astype(np.uint32) + 128) // 257).astype(np.uint8)
    grey[values == picture.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _over_white(picture: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))


def decode(picture: Image.Image) -> Image.Image:
    """Returns a new RGB image. Colour profiles are ignored, and of an animation only the current frame counts."""
    try:
        picture.load()
    except _DAMAGE as error:
        raise ValueError(f"it is truncated or damaged: {error}") from None
    try:
        turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        turn = None  # viewers show a picture with damaged EXIF as it is stored
    if picture.mode.startswith("I"):
        picture = _to_8_bits(picture)
    elif picture.has_transparency_data:
        picture = _over_white(picture)
    picture = picture.convert("RGB")
    picture.info = {}  # so that decoding the result again changes nothing
    return picture if turn is None else picture.transpose(turn)
