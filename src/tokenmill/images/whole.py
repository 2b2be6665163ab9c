"""Image processors whose tower sees an image in one piece."""

import math
from typing import Any, ClassVar

from ..checkpoints import Config
from .processor import BILINEAR, CLIP, ImageProcessor, Layout

_MOST_OBLONG = 200  # the ratio of an image's sides


class SmartResize(ImageProcessor):
    """Qwen's processor keeps an image's own size as far as it can, in whole squares of `unit` pixels."""

    marker = slot = "<|image_pad|>"
    defaults: ClassVar[dict[str, Any]] = CLIP
    usual_slots = 1280  # at most, if the settings do not say

    def __init__(self, settings: Config, unit: int) -> None:
        super().__init__(settings)
        self._unit = unit
        areas = settings.section("size")  # despite their names
        self._least = settings.count("min_pixels", areas.count("shortest_edge", areas.count("min_pixels", 4 * unit**2)))
        usual = areas.count("max_pixels", self.usual_slots * unit**2)
        self._most = settings.count("max_pixels", areas.count("longest_edge", usual))

    def layout(self, height: int, width: int, max_pixels: int) -> Layout:
        if max(height, width) > _MOST_OBLONG * min(height, width):
            raise ValueError(f"it has {width} x {height} pixels, but one side may be {_MOST_OBLONG} times the other")
        unit = self._unit
        most = min(self._most, max_pixels)
        least = min(self._least, most)
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 < least:
            factor = math.sqrt(least / (height * width))
            rows, columns = math.ceil(height * factor / unit), math.ceil(width * factor / unit)
            most = max_pixels  # as in the reference, rounding up may pass the checkpoint's maximum
        if rows * columns * unit**2 > most:
            divisor = math.sqrt(height * width / most)
            rows, columns = (max(math.floor(side / divisor / unit), 1) for side in (height, width))
        return Layout(height=rows * unit, width=columns * unit, pieces=[rows * columns], grid=(rows, columns))


class ErnieProcessor(SmartResize):
    marker = slot = "<|IMAGE_PLACEHOLDER|>"
    usual_slots = 6177


class Gemma3Processor(ImageProcessor):
    """Stretches every image to the tower's square."""

    marker = "<start_of_image>"
    slot = "<image_soft_token>"
    defaults: ClassVar[dict[str, Any]] = {"resample": BILINEAR}
    unsupported = ("do_pan_and_scan",)

    def __init__(self, settings: Config, side: int, slots: int) -> None:
        super().__init__(settings)
        pieces: list[str | int] = [f"\n\n{self.marker}", slots, "<end_of_image>\n\n"]
        self._layout = Layout(height=side, width=side, pieces=pieces, grid=(math.isqrt(slots), math.isqrt(slots)))

    def layout(self, height: int, width: int, max_pixels: int) -> Layout:
        return self._layout


class Gemma4Processor(ImageProcessor):
    """Scales every image, up or down, to about the same area."""

    marker = slot = "<|image|>"
    defaults: ClassVar[dict[str, Any]] = {"do_normalize": False}

    def __init__(self, settings: Config, unit: int) -> None:
        super().__init__(settings)
        self._unit = unit
        self.most_slots = settings.count("max_soft_tokens", 280)

    def layout(self, height: int, width: int, max_pixels: int) -> Layout:
        unit = self._unit
        slots = max(min(self.most_slots, max_pixels // unit**2), 1)
        factor = math.sqrt(slots * unit**2 / (height * width))
        rows, columns = math.floor(factor * height / unit), math.floor(factor * width / unit)
        if not rows or not columns:  # a strip, one square thick
            length = min(max(height, width) // min(height, width), slots)
            rows, columns = (1, length) if height < width else (length, 1)
        pieces: list[str | int] = ["<|image>", rows * columns, "<image|>"]
        return Layout(height=rows * unit, width=columns * unit, pieces=pieces, grid=(rows, columns))


class PixtralProcessor(ImageProcessor):
    """Shrinks only large images. Each row of squares is a span of its own."""

    marker = slot = "[IMG]"
    defaults: ClassVar[dict[str, Any]] = CLIP

    def __init__(self, settings: Config, unit: int) -> None:
        super().__init__(settings)
        self._unit = unit
        self._longest = settings.section("size").count("longest_edge", 1024)

    def layout(self, height: int, width: int, max_pixels: int) -> Layout:
        unit = self._unit
        divisor = max(height / self._longest, width / self._longest, 1)
        rows, columns = (max(-(-math.floor(side / divisor) // unit), 1) for side in (height, width))
        if rows * columns * unit**2 > max_pixels:
            divisor = math.sqrt(rows * columns * unit**2 / max_pixels)
            rows, columns = (max(math.floor(side / divisor), 1) for side in (rows, columns))
        pieces: list[str | int] = [columns, "[IMG_BREAK]"] * rows
        return Layout(
            height=rows * unit, width=columns * unit, pieces=[*pieces[:-1], "[IMG_END]"], grid=(rows, columns)
        )
