"""Quantises one block, projection after projection, each on what the ones before it now give."""

import contextlib
from collections.abc import Sequence

import torch

from ..cache import PRECISIONS, BatchEntry, CacheSpec, ForwardBatch, LayerCache, RecurrentCacheSpec, Step, pages_for
from ..checkpoints import Tensors
from ..formats import PANEL, CodedMatrix
from ..models import Decoder
from ..progress import Report
from ..runtime.memory import round_up
from .draft import Arrival, Draft, Site, TappingLoader
from .recipe import Recipe, quantized, rotated, rotation_for
from .statistics import Statistics


def _whole_sequence(length: int, state: CacheSpec) -> tuple[ForwardBatch, LayerCache]:
    """A step that runs one sequence from its start, and a cache for it."""
    pages = pages_for(length)
    batch = ForwardBatch.build(Step([BatchEntry(token_ids=[0] * length, start=0, page_tables=[range(pages)])]))
    if isinstance(state, RecurrentCacheSpec):
        return batch, state.allocate(1)
    return batch, state.allocate(pages, PRECISIONS["auto"])


class _Version:
    """A block, as a draft has it at one moment."""

    def __init__(self, model: Decoder, index: int, draft: Draft) -> None:
        self.loader = TappingLoader(draft)
        self._block = model.load_block(self.loader, index)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._block(x, *_whole_sequence(len(x), self._block.mixer.cache_spec))

    def input_of(self, site: Site, x: torch.Tensor) -> Arrival:
        self.loader.stop = site
        with contextlib.suppress(TappingLoader.Reached):
            self(x)
        self.loader.stop = None
        return self.loader.arrivals[site]

    def stages(self, x: torch.Tensor) -> list[list[Site]]:
        """The sites in the order of their use, together if they take the same input."""
        self(x)
        found: dict[tuple[int, bool], list[Site]] = {}
        for site, arrival in self.loader.arrivals.items():
            found.setdefault((id(arrival.x), site.routed), []).append(site)
        return list(found.values())

    def expert(self, site: Site, index: int) -> torch.Tensor:
        weight = self.loader.experts[site].weight
        assert not isinstance(weight, torch.Tensor)
        return weight.stacked.dequantize(rows=torch.arange(weight.shape[1]) + index * round_up(weight.shape[1], PANEL))


class BlockQuantizer:
    """Each sequence has two hidden states, [tokens, width]: the original model's, and the quantised one's."""

    def __init__(self, model: Decoder, index: int, source: Tensors) -> None:
        self._model = model
        self._index = index
        self._draft = Draft(source)
        self._original = _Version(model, index, self._draft)
        self.replaced: set[str] = set()  # the source's tensors that `coded` stands for
        self.coded = self._draft.coded

    def _current(self) -> _Version:
        return _Version(self._model, self._index, self._draft)

    def quantize(
        self, recipe: Recipe, calibration: Sequence[tuple[torch.Tensor, torch.Tensor]], report: Report
    ) -> None:
        for sites in self._original.stages(torch.ones(1, self._model.hidden_size)):
            if kind := recipe.format_for(sites[0].routed):
                report(sites[0].names[0].replace(".experts.0.", ".experts.*."))
                self.coded |= (self._routed if sites[0].routed else self._dense)(sites, kind, calibration)
                self.replaced.update(*(self._original.loader.sources[site] for site in sites))

    def _dense(
        self, sites: list[Site], kind: str, calibration: Sequence[tuple[torch.Tensor, torch.Tensor]]
    ) -> dict[str, CodedMatrix]:
        shapes = {name: self._draft.shapes[name] for site in sites for name in site.names}
        matrices = {name: self._draft.read(name, shape) for name, shape in shapes.items()}
        seen = None
        if calibration:
            current = self._current()
            seen = Statistics(shapes[sites[0].names[0]][1])
            for original, ours in calibration:
                seen.add(current.input_of(sites[0], ours).x, self._original.input_of(sites[0], original).x)
        return quantized(matrices, kind, seen=seen)

    def _routed(
        self, sites: list[Site], kind: str, calibration: Sequence[tuple[torch.Tensor, torch.Tensor]]
    ) -> dict[str, CodedMatrix]:
        """The two models route differently, so the original's inputs cannot be paired with these."""
        arrivals = []
        coded = dict[str, CodedMatrix]()
        if calibration:
            current = self._current()
            arrivals = [current.input_of(sites[0], ours) for _, ours in calibration]
        width = self._original.loader.experts[sites[0]].weight.shape[2]
        last = self._original.loader.arrivals[sites[0]].tokens is None  # only the first projections gather tokens
        rotation = rotation_for(kind, width, last)
        for expert in range(len(sites[0].names)):
            seen = Statistics(width) if arrivals else None
            if seen:
                seen.add(rotated(torch.cat([arrival.rows_of(expert) for arrival in arrivals]), rotation))
            matrices = {site.names[expert]: self._original.expert(site, expert) for site in sites}
            coded |= quantized(matrices, kind, rotation, seen)
        return coded

    def advance(self, states: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Takes each pair through the block, in place."""
        current = self._current()
        for index, (original, ours) in enumerate(states):
            states[index] = self._original(original), current(ours)
