"""Where a sequence's images lie among its tokens, and what a step needs of them."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch


class ImageSpan(NamedTuple):
    """Consecutive slots of one image. Spans are recorded on admission, so a slot's id alone is an ordinary token."""

    start: int
    stop: int
    digest: bytes  # of the image
    first_row: int  # among the image's rows


class SequenceImages:
    """The spans of a prompt, in order, which all its samples share."""

    def __init__(self, spans: Sequence[ImageSpan], margin: int, positions: np.ndarray | None) -> None:
        """Tokens within `margin` of a span count as the image's, for a model that has experts for images.

        `positions` [3, prompt tokens + 1] are those of M-RoPE, if the model has that, up to the first output token.
        """
        self.spans = spans
        self.margin = margin
        self._positions = positions
        self._stops = [span.stop + margin for span in spans]

    def touching(self, start: int, stop: int) -> list[ImageSpan]:
        """Returns the spans that bear on any of these tokens."""
        later = (self.spans[index] for index in range(bisect.bisect_right(self._stops, start), len(self.spans)))
        return list(itertools.takewhile(lambda span: span.start - self.margin < stop, later))

    def offset(self, index: int) -> int:
        """Returns what a token of text adds to its index for its position. It is never positive."""
        if self._positions is None:
            return 0
        index = min(index, self._positions.shape[1] - 1)
        return int(self._positions[0, index]) - index

    def positions(self, indices: np.ndarray) -> np.ndarray:
        """Returns the positions of these tokens, [3, tokens] or, without M-RoPE, [tokens]."""
        if self._positions is None:
            return indices
        known = indices.clip(max=self._positions.shape[1] - 1)
        return np.asarray(self._positions[:, known] + indices - known)


class SequencePart(NamedTuple):
    """One sequence's tokens in a step, and the tower's rows for its images, each [depth, slots, hidden_size]."""

    start: int
    stop: int
    images: SequenceImages | None
    rows: Mapping[bytes, torch.Tensor]


class StepImages(NamedTuple):
    """What a step that has tokens of images takes beside its usual inputs. Rows count the step's tokens."""

    embeddings: torch.Tensor  # float32 [depth, slots, hidden_size]; all but the first are added after the first layers
    slot_rows: torch.Tensor  # [slots]. This and the others are int32
    positions: torch.Tensor  # [3, tokens]
    is_image: torch.Tensor  # [tokens]
    span_starts: torch.Tensor  # [spans + 1], among the slots
    span_sequences: torch.Tensor  # [spans]
    span_stops: torch.Tensor  # [spans], among their sequence's tokens

    @classmethod
    def blank(cls, *, tokens: int, slots: int, spans: int, depth: int, hidden_size: int) -> Self:
        shapes = [slots], [3, tokens], [tokens], [spans + 1], [spans], [spans]
        indices = (torch.zeros(shape, dtype=torch.int32, device="cpu") for shape in shapes)
        return cls(torch.empty(depth, slots, hidden_size, dtype=torch.float32, device="cpu"), *indices)

    @classmethod
    def of(cls, parts: Sequence[SequencePart], depth: int, hidden_size: int) -> Self | None:
        """Returns the images of a step, on the CPU, or None if it has only text."""
        touched = [part.images.touching(part.start, part.stop) if part.images else [] for part in parts]
        if not any(touched):
            return None
        pieces = [
            (sequence, span, range(max(span.start, part.start), min(span.stop, part.stop)))
            for sequence, part in enumerate(parts)
            for span in touched[sequence]
            if span.start < part.stop and part.start < span.stop
        ]
        firsts = [0, *itertools.accumulate(part.stop - part.start for part in parts)]
        slots = sum(len(tokens) for _, _, tokens in pieces)
        images = cls.blank(tokens=firsts[-1], slots=slots, spans=len(pieces), depth=depth, hidden_size=hidden_size)
        embeddings, slot_rows, positions, is_image, span_starts, span_sequences, span_stops = map(np.asarray, images)
        for (start, stop, own, _), spans, first in zip(parts, touched, firsts, strict=False):
            indices = np.arange(start, stop)
            rows = slice(first, first + len(indices))
            positions[:, rows] = own.positions(indices) if own else indices
            for span in spans:
                margin = own.margin if own else 0
                is_image[rows][max(span.start - margin - start, 0) : span.stop + margin - start] = 1
        for index, (sequence, span, tokens) in enumerate(pieces):
            place = slice(span_starts[index], span_starts[index] + len(tokens))
            first = span.first_row + tokens.start - span.start
            embeddings[:, place] = parts[sequence].rows[span.digest][:, first : first + len(tokens)].numpy()
            slot_rows[place] = np.array(tokens) + firsts[sequence] - parts[sequence].start
            span_starts[index + 1], span_sequences[index], span_stops[index] = place.stop, sequence, tokens.stop
        return images

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device) for tensor in self))
