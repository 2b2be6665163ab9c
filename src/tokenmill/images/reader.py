"""Reads the images of a conversation within the limits, and keeps them until the tower has seen them."""

import hashlib
import os
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import limits
from .processor import ImageProcessor, Layout

_LOW_DETAIL_PIXELS = 512 * 512  # as at OpenAI
_decoding = threading.Semaphore(2)  # a small file can take a gigabyte while it is decoded


class ImagePart(NamedTuple):
    """An image as a message gives it."""

    name: str  # for errors, such as "messages[0].content[1]"
    source: object  # a URL, a `PathLike`, a file's bytes or a Pillow image
    low_detail: bool = False


class _Allowance:
    """Counts the bytes of the tiles that wait for a tower, in all models of the process."""

    def __init__(self) -> None:
        self.used = 0
        self._lock = threading.RLock()  # the garbage collector gives bytes back anywhere

    def _add(self, size: int) -> None:
        with self._lock:
            self.used += size

    def take(self, size: int, owner: object) -> bool:
        """Returns whether there is room. The bytes are given back when the `owner` is freed."""
        with self._lock:
            if self.used + size > limits.WAITING_IMAGE_BYTES:
                return False
            self._add(size)
        weakref.finalize(owner, self._add, -size)
        return True


allowance = _Allowance()


class PreparedImage:
    """An image's tiles. If too many others are waiting, it keeps only what it was made from, and makes them again."""

    def __init__(self, processor: ImageProcessor, layout: Layout, tiles: list[np.ndarray], source: object) -> None:
        self.layout = layout
        digest = hashlib.sha256(repr((layout.grid, tiles[0].shape)).encode())  # a white 2 x 3 is no white 3 x 2
        for tile in tiles:
            digest.update(np.ascontiguousarray(tile).data)
        self.digest = digest.digest()
        self._processor = processor
        self._tiles = tiles if allowance.take(sum(tile.nbytes for tile in tiles), self) or source is None else None
        self._source = None if self._tiles else source
        self.fetched_bytes = 0

    def tiles(self) -> list[np.ndarray]:
        from .decoding import decode, open_image

        return self._tiles or self._processor.tiles(decode(open_image(self._source)), self.layout)


class PromptImage(NamedTuple):
    """An image, and where its slots are among a prompt's tokens."""

    image: PreparedImage
    spans: Sequence[range]


class ImageReader:
    def __init__(
        self, processor: ImageProcessor, slot_id: int, max_pixels: int | None, allowed_hosts: Collection[str]
    ) -> None:
        self.processor = processor
        self.slot_id = slot_id
        self._max_pixels = max_pixels or limits.IMAGE_PIXELS
        self._hosts = {host.lower() for host in allowed_hosts}

    def read(self, parts: Sequence[ImagePart], max_tokens: int | None) -> Iterator[PreparedImage]:
        """Yields the images in turn. A ValueError is about the next one, and `PromptTooLong` about all so far."""
        from . import sources  # these two take a while to import
        from .decoding import decode, open_image

        seconds = float(limits.FETCH_SECONDS)  # that are left for fetching
        fetched = pixels = slots = 0
        for _, source, low_detail in parts:
            before = fetched
            if isinstance(source, os.PathLike):
                source = sources.from_file(source)
            elif isinstance(source, str) and source[:5].lower() == "data:":
                source = sources.from_data_url(source)
            elif isinstance(source, str):
                began = time.monotonic()
                source = sources.fetch(source, self._hosts, limits.FETCH_BYTES - fetched, began + seconds)
                fetched += len(source)
                seconds -= time.monotonic() - began
            picture = open_image(source)
            if (pixels := pixels + picture.width * picture.height) > limits.CONVERSATION_PIXELS:
                raise ValueError(f"with it, the images have more than {limits.CONVERSATION_PIXELS} pixels in all")
            with _decoding:
                picture = decode(picture)
                most = min(self._max_pixels, _LOW_DETAIL_PIXELS) if low_detail else self._max_pixels
                layout = self.processor.layout(picture.height, picture.width, most)
                slots += sum(piece for piece in layout.pieces if isinstance(piece, int))
                if max_tokens is not None and slots > max_tokens:
                    raise limits.PromptTooLong(slots, max_tokens, exact=False)
                tiles = self.processor.tiles(picture, layout)
                # The caller may go on to change its own picture.
                image = PreparedImage(self.processor, layout, tiles, source if isinstance(source, bytes) else picture)
                del picture
            image.fetched_bytes = fetched - before
            yield image
