"""The base of every family's image processor, which decides an image's size, its tiles and its place in a prompt."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ..checkpoints import Config

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers for its filters
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


class Layout(NamedTuple):
    """What becomes of an image of some size."""

    height: int  # after resizing
    width: int
    pieces: Sequence[str | int]  # what its marker expands to: text, and the number of slots in each span
    grid: tuple[int, int]  # the rows and columns of its tiles or, if it is in one piece, of its slots


def _by_channel(settings: Config, key: str) -> np.ndarray:
    given: Any = settings.values.get(key)
    listed = given if isinstance(given, list) else [given] * 3
    if len(listed) != 3 or not all(type(value) in (int, float) and abs(value) < 1e6 for value in listed):
        raise ValueError(f"{key} in {settings.origin} must be a number for each of three channels")
    return np.array(listed, np.float32)


class ImageProcessor(abc.ABC):
    """It follows the settings of preprocessor_config.json as transformers' Pillow processors do."""

    marker: str  # what the chat template writes for an image
    slot: str  # the token whose embedding an image's row replaces
    defaults: ClassVar[dict[str, Any]] = {"resample": BICUBIC, "image_mean": 0.5, "image_std": 0.5}
    unsupported: ClassVar[tuple[str, ...]] = ()  # switches that must be off

    def __init__(self, settings: Config) -> None:
        self.settings = settings = Config(ImageProcessor.defaults | self.defaults | settings.values, settings.origin)
        for key, usual in [("do_resize", True), *((key, False) for key in ("do_center_crop", *self.unsupported))]:
            if settings.flag(key, usual) != usual:
                raise ValueError(f"{key} in {settings.origin} is {str(not usual).lower()}, which is not supported")
        self._resample = settings.integer("resample")
        if self._resample > 5:
            raise ValueError(f"resample in {settings.origin} is {self._resample}, which is none of Pillow's filters")
        rescales = settings.flag("do_rescale", True)
        self._scale = np.float32(settings.positive("rescale_factor", 1 / 255) if rescales else 1)
        normalizes = settings.flag("do_normalize", True)
        self._mean = _by_channel(settings, "image_mean") if normalizes else np.zeros(3, np.float32)
        self._deviation = _by_channel(settings, "image_std") if normalizes else np.ones(3, np.float32)
        if self._deviation.min() < 1e-6:
            raise ValueError(f"image_std in {settings.origin} must be positive")

    @abc.abstractmethod
    def layout(self, height: int, width: int, max_pixels: int) -> Layout:
        """Plans an image of this size. It is resized to at most `max_pixels`, or to the least that the model takes."""

    def tiles(self, picture: "Image", layout: Layout) -> list[np.ndarray]:
        """Returns what the tower sees apart, each uint8 [height, width, 3]. By default, that is the whole image."""
        return [np.asarray(self.resized(picture, layout.height, layout.width))]

    def resized(self, picture: "Image", height: int, width: int) -> "Image":
        return picture.resize((width, height), self._resample)

    def normalized(self, tile: np.ndarray) -> np.ndarray:
        """Returns a tile's values as the tower takes them, in float32."""
        return np.asarray((tile * self._scale - self._mean) / self._deviation)
