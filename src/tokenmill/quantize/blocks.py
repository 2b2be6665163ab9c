"""Quantises one block sequentially: each projection is calibrated on what the quantised ones before it give."""

import contextlib
from collections.abc import Sequence

import torch

from ..checkpoints import Tensors
from ..formats import PANEL, CodedMatrix
from ..models import Decoder
from ..progress import Report
from ..runtime.memory import round_up
from .hooks import HookingLoader, PartlyQuantized, Projection, ProjectionInput
from .recipe import Recipe, Target, quantized, rotated, rotation_for
from .statistics import InputStatistics
from .stream import Stream


class _HookedBlock:
    """A block, loaded with the matrices that have been quantised so far."""

    def __init__(self, model: Decoder, index: int, tensors: PartlyQuantized) -> None:
        self.loader = HookingLoader(tensors)
        self._model = model
        self._index = index
        self._block = model.load_block(self.loader, index)

    def __call__(self, x: Stream) -> Stream:
        return x.through(self._model, self._index, self._block)

    def input_of(self, projection: Projection, x: Stream) -> ProjectionInput:
        """Runs the block on `x` only as far as a projection, and returns that projection's input."""
        self.loader.stop = projection
        with contextlib.suppress(HookingLoader.Reached):
            self(x)
        self.loader.stop = None
        return self.loader.inputs[projection]

    def stages(self, x: Stream) -> list[list[Projection]]:
        """Returns the projections in the order of their use, grouped where they take the same input."""
        self(x)
        found: dict[tuple[int, bool], list[Projection]] = {}
        for projection, captured in self.loader.inputs.items():
            found.setdefault((id(captured.x), projection.routed), []).append(projection)
        return list(found.values())

    def expert(self, projection: Projection, index: int) -> torch.Tensor:
        weight = self.loader.experts[projection].weight
        assert not isinstance(weight, torch.Tensor)
        return weight.stacked.dequantize(rows=torch.arange(weight.shape[1]) + index * round_up(weight.shape[1], PANEL))


class BlockQuantizer:
    """Quantises a block. Each sequence has two streams: the original model's and the quantised one's."""

    def __init__(self, model: Decoder, index: int, source: Tensors) -> None:
        self._model = model
        self._index = index
        self._tensors = PartlyQuantized(source)
        self._original = _HookedBlock(model, index, self._tensors)
        self.replaced: set[str] = set()  # the source's tensors that `coded` stands for
        self.coded = self._tensors.coded

    def _current(self) -> _HookedBlock:
        return _HookedBlock(self._model, self._index, self._tensors)

    def quantize(
        self, recipe: Recipe, probe: Stream, calibration: Sequence[tuple[Stream, Stream]], report: Report
    ) -> None:
        """`probe` is any short sequence, which shows the order of the projections."""
        stages = self._original.stages(probe)
        reached = self._original.loader.inputs
        for projections in stages + [[one] for one in self._original.loader.experts if one not in reached]:
            if target := recipe.format_for(projections[0].routed):
                report(projections[0].names[0].replace(".experts.0.", ".experts.*."))
                own = calibration if projections[0] in reached else ()  # text never reaches experts for images
                self.coded |= (self._routed if projections[0].routed else self._dense)(projections, target, own)
                self.replaced.update(*(self._original.loader.sources[projection] for projection in projections))

    def _dense(
        self, projections: list[Projection], target: Target, calibration: Sequence[tuple[Stream, Stream]]
    ) -> dict[str, CodedMatrix]:
        shapes = {name: self._tensors.shapes[name] for projection in projections for name in projection.names}
        matrices = {name: self._tensors.read(name, shape) for name, shape in shapes.items()}
        stats = None
        if calibration:
            current = self._current()
            stats = InputStatistics(shapes[projections[0].names[0]][1])
            for original, ours in calibration:
                stats.add(current.input_of(projections[0], ours).x, self._original.input_of(projections[0], original).x)
        return quantized(matrices, target, stats=stats, layer=self._tensors)

    def _routed(
        self, projections: list[Projection], target: Target, calibration: Sequence[tuple[Stream, Stream]]
    ) -> dict[str, CodedMatrix]:
        """Quantises experts. The two models route differently, so the original's inputs cannot be paired with these."""
        inputs = []
        coded = dict[str, CodedMatrix]()
        if calibration:
            current = self._current()
            inputs = [current.input_of(projections[0], ours) for _, ours in calibration]
        in_features = self._original.loader.experts[projections[0]].weight.shape[2]
        # Only an expert's first projections gather tokens.
        captured = self._original.loader.inputs.get(projections[0])
        is_down_proj = captured.tokens is None if captured else ".down_proj." in projections[0].names[0]
        rotation = rotation_for(target, in_features, is_down_proj)
        for expert in range(len(projections[0].names)):
            stats = InputStatistics(in_features) if inputs else None
            if stats:
                stats.add(rotated(torch.cat([one.rows_of(expert) for one in inputs]), rotation))
            matrices = {
                projection.names[expert]: self._original.expert(projection, expert) for projection in projections
            }
            coded |= quantized(matrices, target, rotation, stats)
        return coded

    def advance(self, states: list[tuple[Stream, Stream]]) -> None:
        """Takes each pair through the block, in place."""
        current = self._current()
        for index, (original, ours) in enumerate(states):
            states[index] = self._original(original), current(ours)
