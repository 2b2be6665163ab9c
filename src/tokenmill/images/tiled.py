"""Image processors that cut a large image into square tiles, and add an overview of the whole."""

import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..checkpoints import Config
from .processor import BILINEAR, LANCZOS, ImageProcessor, Layout

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EDGE = 4096
_MOST_TILES = 256
_AROUND = "<fake_token_around_image>"


class _Tiled(ImageProcessor):
    def __init__(self, settings: Config, side: int, slots: int) -> None:
        """A tile has `side` pixels each way, and becomes so many `slots`."""
        super().__init__(settings)
        self.side = side
        self.slots = slots

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of tiles that cover so many pixels."""
        return -(-height // self.side), -(-width // self.side)

    def cut(self, canvas: np.ndarray) -> list[np.ndarray]:
        rows, columns = self.grid(*canvas.shape[:2])
        return [tile for strip in np.vsplit(canvas, rows) for tile in np.hsplit(strip, columns)]


class Idefics3Processor(_Tiled):
    """Scales every image to one longest edge, and then stretches it to whole tiles."""

    marker = slot = "<image>"
    defaults: ClassVar[dict[str, Any]] = {"resample": LANCZOS}

    def __init__(self, settings: Config, side: int, slots: int) -> None:
        super().__init__(settings, side, slots)
        if settings.section("max_image_size").count("longest_edge", side) != side:
            raise ValueError(f"max_image_size in {settings.origin} must be the tower's image_size, which is {side}")
        self._longest = min(settings.section("size").count("longest_edge", 4 * side), _LONGEST_EDGE)
        self._splits = settings.flag("do_image_splitting", True)

    @staticmethod
    def _scaled(height: int, width: int, longest: int, multiple: int) -> tuple[int, int]:
        """The shorter side is truncated, and then rounded up to a multiple."""
        aspect = width / height
        shorter = int(longest / aspect) if width >= height else int(longest * aspect)
        shorter = max(-(-shorter // multiple) * multiple, 1)
        return (shorter, longest) if width >= height else (longest, shorter)

    def _canvas(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of tiles, for the size after the first resize."""
        whole = max(self.grid(height, width)) * self.side
        return self.grid(*self._scaled(height, width, whole, 1)) if self._splits else (1, 1)

    def layout(self, height: int, width: int, max_pixels: int) -> Layout:
        for longest in (self._longest, *range((self._longest - 1) // self.side * self.side, 0, -self.side)):
            size = self._scaled(height, width, longest, 2)
            rows, columns = self._canvas(*size)
            if rows * columns * self.side**2 <= max_pixels:
                break
        pieces: list[str | int] = []
        for row in range(rows if rows * columns > 1 else 0):
            for column in range(columns):
                pieces += [f"{_AROUND}<row_{row + 1}_col_{column + 1}>", self.slots]
            pieces.append("\n\n" if row == rows - 1 else "\n")
        return Layout(*size, pieces=[*pieces, f"{_AROUND}<global-img>", self.slots, _AROUND], grid=(rows, columns))

    def tiles(self, picture: "Image", layout: Layout) -> list[np.ndarray]:
        rows, columns = layout.grid
        canvas = self.resized(self.resized(picture, layout.height, layout.width), rows * self.side, columns * self.side)
        overview = [np.asarray(self.resized(canvas, self.side, self.side))] if rows * columns > 1 else []
        return self.cut(np.asarray(canvas)) + overview


class Llama4Processor(_Tiled):
    """Lays an image on the grid of tiles that fits it best, and fills the rest with black."""

    marker = "<|image|>"
    slot = "<|patch|>"
    defaults: ClassVar[dict[str, Any]] = {"resample": BILINEAR}
    unsupported = ("resize_to_max_canvas",)

    def __init__(self, settings: Config, side: int, slots: int) -> None:
        super().__init__(settings, side, slots)
        self._most_tiles = min(settings.count("max_patches", 16), _MOST_TILES)

    def _canvas(self, height: int, width: int, most: int) -> tuple[int, int]:
        """Returns the grid that holds the image most tightly or, if none holds it, that shrinks it least."""

        def misfit(grid: tuple[int, int]) -> tuple[bool, Fraction, int]:
            scale = min(Fraction(grid[0] * self.side, height), Fraction(grid[1] * self.side, width))
            return scale < 1, abs(scale - 1), grid[0] * grid[1]

        return min(((rows, n) for rows in range(1, most + 1) for n in range(1, most // rows + 1)), key=misfit)

    def layout(self, height: int, width: int, max_pixels: int) -> Layout:
        side = self.side
        rows, columns = self._canvas(height, width, max(min(self._most_tiles, max_pixels // side**2), 1))
        box = min(max(height, side), rows * side), min(max(width, side), columns * side)
        if box[1] / width < box[0] / height:
            size = min(max(math.floor(height * (box[1] / width)), 1), box[0]), box[1]
        else:
            size = box[0], min(max(math.floor(width * (box[0] / height)), 1), box[1])
        row: list[str | int] = [self.slots, "<|tile_x_separator|>"] * columns
        tiles = [*row[:-1], "<|tile_y_separator|>"] * (rows if rows * columns > 1 else 0)
        pieces = ["<|image_start|>", *tiles, self.marker, self.slots, "<|image_end|>"]
        return Layout(*size, pieces=pieces, grid=(rows, columns))

    def tiles(self, picture: "Image", layout: Layout) -> list[np.ndarray]:
        rows, columns = layout.grid
        canvas = np.zeros((rows * self.side, columns * self.side, 3), np.uint8)
        canvas[: layout.height, : layout.width] = np.asarray(self.resized(picture, layout.height, layout.width))
        overview = [np.asarray(self.resized(picture, self.side, self.side))] if rows * columns > 1 else []
        return self.cut(canvas) + overview
