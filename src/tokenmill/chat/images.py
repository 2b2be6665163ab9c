"""Expands the marker that a chat template writes for each image, and finds its slots among the prompt's tokens."""

import itertools
from collections.abc import Callable, Sequence

from ..images import ImagePart, ImageReader, PreparedImage, PromptImage
from ..limits import PromptTooLong
from .messages import InvalidChat


def read_images(reader: ImageReader, parts: Sequence[ImagePart], max_tokens: int | None) -> list[PreparedImage]:
    """Returns the images, or raises an error that names the first bad one."""
    images: list[PreparedImage] = []
    try:
        images.extend(reader.read(parts, max_tokens))
    except PromptTooLong:
        raise
    except ValueError as error:
        name = parts[len(images)].name
        raise InvalidChat(name, f"the image {name} cannot be used: {error}") from None
    return images


def expand(prompt: str, marker: str, images: Sequence[PreparedImage], mark: Callable[[str], str]) -> str:
    """Replaces each marked `marker` by the text around its image's spans, with one more marker in each span's place.

    This comes before tokenising, since the newlines that it adds merge with their neighbours.
    """
    first, *others = prompt.split(mark(marker))
    texts = ("".join(marker if isinstance(one, int) else one for one in image.layout.pieces) for image in images)
    return first + "".join(mark(text) + after for text, after in zip(texts, others, strict=True))


def place_slots(
    ids: Sequence[int], marker: str, marker_id: int, slot_id: int, images: Sequence[PreparedImage]
) -> tuple[list[int], list[PromptImage]]:
    """Takes the tokens of an expanded prompt, and returns them with all slots, and where each image's lie."""
    tokens: list[int] = []
    rest = iter(ids)
    placed = []
    for image in images:
        spans = []
        for piece in image.layout.pieces:
            for _ in range(1 if isinstance(piece, int) else piece.count(marker)):
                tokens += itertools.takewhile(marker_id.__ne__, rest)
                if isinstance(piece, int):
                    spans.append(range(len(tokens), len(tokens) + piece))
                tokens += [slot_id] * piece if isinstance(piece, int) else [marker_id]
        placed.append(PromptImage(image, spans))
    return [*tokens, *rest], placed
