"""Runs the vision tower between steps, and keeps its rows for the prompts that need them (the encoder cache)."""

import collections
import time
import weakref
from collections.abc import Hashable, Sequence

import torch

from .. import limits, ops
from ..cache import ImageSpan, KVCacheManager, SequenceImages, SequencePart, StepImages
from ..images import ImagePart, ImageReader, PreparedImage, PromptImage
from ..layers.vision import Stages
from ..models.vision import Vision
from ..runtime.devices import rehearsing, setting
from .request import Request
from .runner import ModelInput

_TURN_SECONDS = 0.05  # a turn takes at least one stage, and no further one after so long
_REHEARSED_SIZES = (48, 48), (900, 600)  # for one tile or window, and for several
_AT_ONCE = 4  # images that are part way through the tower, each with its activations


def spans_of(vision: Vision, images: Sequence[PromptImage], length: int) -> SequenceImages:
    """Records the spans of a prompt of this `length`, and its positions if the model has M-RoPE."""
    spans: list[ImageSpan] = []
    segments: list[int | tuple[int, int, int] | tuple[int, int, int, float]] = []
    for image, own in images:
        segments += [own[0].start - (spans[-1].stop if spans else 0), (1, *image.layout.grid)]
        row = 0
        for span in own:
            spans.append(ImageSpan(start=span.start, stop=span.stop, digest=image.digest, first_row=row))
            row += len(span)
    segments.append(length + 1 - spans[-1].stop)
    positions = ops.multimodal_positions(segments).int().numpy() if vision.text.rotary.axes else None
    return SequenceImages(spans, vision.margin, positions)


class ImageEncoder:
    """A sequence starts only when it holds the rows of all images that its cached prefix does not cover.

    It lets go of them at its prompt's end. After a preemption they come from the cache, or from the tower again.
    """

    def __init__(self, vision: Vision, reader: ImageReader, cache: KVCacheManager) -> None:
        self.vision = vision
        self._reader = reader
        self.encoded = 0  # images, so far
        self._cache = cache
        self._recent: collections.OrderedDict[Hashable, torch.Tensor] = collections.OrderedDict()  # oldest use first
        self._recent_bytes = 0
        self._alive: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
        self._holders: weakref.WeakKeyDictionary[Request, None] = weakref.WeakKeyDictionary()

    def _missing(self, request: Request) -> PreparedImage | None:
        """Gives the request the rows that are at hand, and returns the first image that it lacks."""
        cached = self._cache.cached_tokens(request)
        for image, spans in request.parent.images:
            if spans[-1].stop > cached and image.digest not in request.image_rows:
                key = request.cache_salt, image.digest  # or the time would tell what others have sent
                if (rows := self._alive.get(key)) is None:
                    return image
                self._remember(key, rows)
                request.image_rows[image.digest] = rows
                self._holders[request] = None
        request.encoding = None
        return None

    def is_ready(self, request: Request) -> bool:
        return self._missing(request) is None

    def _remember(self, key: Hashable, rows: torch.Tensor) -> None:
        self._recent_bytes += rows.nbytes * (self._recent.pop(key, None) is None)
        self._alive[key] = self._recent[key] = rows
        while self._recent_bytes > limits.IMAGE_ROW_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    def _stages(self, image: PreparedImage) -> Stages[torch.Tensor]:
        return (yield from self.vision.encode(image.tiles()))

    def rehearse(self) -> None:
        """Compiles every variant of the tower's GPU kernels, by encoding blank pictures."""
        from PIL import Image

        parts = [ImagePart("a blank picture", Image.new("RGB", size)) for size in _REHEARSED_SIZES]
        with setting(rehearsing, True):
            for image in self._reader.read(parts, None):
                collections.deque(self._stages(image), maxlen=0)

    def take_turn(self, request: Request, *, is_busy: bool) -> list[Request]:
        """Runs the tower for a short while on behalf of a request that is not ready. Returns any that failed.

        While the engine `is_busy`, the tower pauses if the rows that wait for a place have reached their limit.
        """
        others = [other for other in self._holders if other is not request and not other.is_running]
        begun = [other for other in others if other.encoding]
        held = sum(rows.nbytes for other in others if not other.encoding for rows in other.image_rows.values())
        if is_busy and held > limits.IMAGE_ROW_BYTES:
            return []
        request = begun[0] if len(begun) >= _AT_ONCE and not request.encoding else request
        if (image := self._missing(request)) is None:
            return []
        if request.encoding is None or request.encoding[0] is not image:
            request.encoding = image, self._stages(image)
            self._holders[request] = None
        deadline = time.perf_counter() + _TURN_SECONDS
        try:
            next(request.encoding[1])
            while time.perf_counter() < deadline:
                next(request.encoding[1])
        except StopIteration as end:
            request.encoding = None
            request.image_rows[image.digest] = end.value
            self._remember((request.cache_salt, image.digest), end.value)
            self.encoded += 1
        except (ValueError, MemoryError, RuntimeError) as error:  # as from an image that does not fit in memory
            request.fail(error.with_traceback(None))
            return [request]
        except BaseException:
            request.encoding = None
            raise
        return []

    def inputs_of(self, requests: Sequence[Request], inputs: Sequence[ModelInput]) -> StepImages | None:
        """Returns what a step takes of these requests' images."""
        if not any(request.images for request in requests):
            return None
        parts = [
            SequencePart(given.start, given.stop, request.images, request.image_rows)
            for request, given in zip(requests, inputs, strict=True)
        ]
        return StepImages.of(parts, self.vision.depth, self.vision.text.hidden_size)
