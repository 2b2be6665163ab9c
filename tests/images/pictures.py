"""Pictures that the tests draw, and the messages that hold them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def noise(height, width, seed=0):
    """Blotches, which survive resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (-(-height // 5), -(-width // 5), 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def disc(colour, size=(500, 300)):
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), min(size) / 3, fill=colour)
    return picture


def sign(text, size=(500, 300)):
    picture = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[1] // 3)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), text, "black", font, anchor="mm")
    return picture


def saved(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_base64(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{in_base64(picture)}"


def asking(*parts):
    """A conversation of one message. Strings are text, dicts are parts, and all else is an image."""

    def part(one):
        if isinstance(one, dict):
            return one
        return {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one}

    return [{"role": "user", "content": [*map(part, parts)]}]


WIDE, TALL = noise(90, 170, 1), noise(150, 60, 2)
TWO_IMAGES = asking("look at ", WIDE, " and then at ", TALL, " and tell them apart")
