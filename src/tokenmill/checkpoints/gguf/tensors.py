"""A GGUF file's tensors, under the names and in the layouts that transformers gives them."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...formats import Stored
from ..config import Config
from ..file_matrix import Extent, FileMatrix
from ..tensors import RowReader, Tensors
from .architecture import Architecture
from .container import Entry
from .keys import Keys
from .names import EXPERT, Link, links
from .transforms import Rows, as_floats

# Of activations and caches that llama.cpp may round to fewer bits. Here the kernels and `kv_cache` decide that.
_UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")


class _Source(NamedTuple):
    link: Link
    entries: tuple[Entry, ...]
    expert: int | None = None


class _Place(NamedTuple):
    entry: Entry
    shape: tuple[int, ...]  # of the entry, or of one expert in it
    start: int  # the expert's first row, counted over all leading axes
    first: int  # where the part of a fused tensor starts on the first axis of `shape`


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def finite(stored: Stored, entry: Entry) -> Stored:
    parts = [stored] if isinstance(stored, torch.Tensor) else stored.parts[1:]
    if not all(bound.isfinite() for part in parts for bound in part.aminmax()):
        raise ValueError(f"{entry} holds NaN or infinity")
    return stored


def _as_factors(entry: Entry, weight: Entry) -> Entry:
    if entry.type.format.bits or entry.shape not in ((1,), weight.shape[:-2][:1]):
        raise ValueError(f"{entry} must hold one float for each matrix of {weight.name}")
    return entry


class GgufTensors(Tensors):
    """Making this checks that each stored tensor has a place, and reads none."""

    def __init__(self, keys: Keys, architecture: Architecture, config: Config) -> None:
        self._architecture = architecture
        self._config = config
        self._sources: dict[str, _Source] = {}
        self._read: set[str] = set()
        self._part_rows: dict[str, dict[int, int]] = collections.defaultdict(dict)  # of fused tensors, once read
        placed = set(keys.setting_tensors)
        for link in self._links_in(keys):
            placed.update(link.stored)
            self._add(link, keys)
        self._factors: dict[str, Entry] = {}  # NVFP4 and FP8 weights have one for the tensor, or for each expert
        for name, entry in keys.entries.items():
            if name in placed or name.startswith(architecture.skipped) or name.endswith(_UNUSED_SCALES):
                continue
            if name.endswith(".scale") and (weight := f"{name.removesuffix('.scale')}.weight") in placed:
                self._factors[weight] = _as_factors(entry, keys.entries[weight])
            else:
                layers = config.count("num_hidden_layers")
                raise ValueError(f"{entry} has no place in a {architecture.model_type} model of {layers} layers")

    def _links_in(self, keys: Keys) -> list[Link]:
        """Returns the links that the file uses. Of those that start at one stored tensor, the last counts."""
        found = links(self._architecture, self._config)
        used = {(link.stored[0], link.part): link for link in found if all(s in keys.entries for s in link.stored)}
        joined = {other for link in used.values() for other in link.stored[1:]}
        return [link for link in used.values() if link.stored[0] not in joined]

    def _add(self, link: Link, keys: Keys) -> None:
        if link.name is None:
            return
        entries = tuple(keys.entries[name] for name in link.stored)
        sources = {link.name: _Source(link=link, entries=entries)}
        if "{}" in link.name:
            experts = keys.count("expert_count", 1)
            for entry in entries:
                if len(entry.shape) < 2 or entry.shape[0] != experts:
                    shape = list(entry.shape)
                    raise ValueError(f"{entry} has shape {shape}, but the metadata promises {experts} experts")
            sources = {link.name.format(e): _Source(link=link, entries=entries, expert=e) for e in range(experts)}
        if (first := next(iter(sources))) in self._sources:
            raise ValueError(f"{entries[0]} holds what {self._sources[first].entries[0].name} holds too")
        self._sources |= sources

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def unread(self) -> list[str]:
        return sorted(self._sources.keys() - self._read)

    def _source(self, name: str) -> _Source:
        if name not in self._sources:
            wanted = EXPERT.sub("{}", name)
            known = (link for link in links(self._architecture, self._config) if link.name == wanted)
            stored = next((link.stored[0] for link in known if link.parts == 1), name)
            raise ValueError(f"{self._config.origin} lacks the tensor {stored}")
        self._read.add(name)
        return self._sources[name]

    def _first_row(self, source: _Source, total: int, rows: int) -> int:
        """Returns where a part of so many `rows` starts among the `total` of a fused tensor, and checks the sum."""
        link = source.link
        seen = self._part_rows[link.stored[0]]
        seen[link.part] = rows
        if sum(seen.values()) > total or (len(seen) == link.parts and sum(seen.values()) != total):
            parts = [seen[part] for part in sorted(seen)]
            raise ValueError(f"{source.entries[0]} has {total} rows, but the metadata implies parts of {parts}")
        return max(total - (link.parts - link.part) * rows, 0) if link.part else 0

    def _rows(self, entry: Entry, first: int, count: int) -> Stored:
        """Reads rows that are counted over all leading axes, and multiplies them by their factors."""
        stored = entry.read(first, count)
        if scale := self._factors.get(entry.name):
            by_matrix = as_floats(scale.read(0, 1)).float().flatten()
            factors = by_matrix[torch.arange(first, first + count) // (entry.rows // len(by_matrix))]
            stored = stored * factors[:, None] if isinstance(stored, torch.Tensor) else stored.scaled(factors)
        return finite(stored, entry)

    def _place(self, source: _Source, shape: tuple[int, ...]) -> _Place:
        """Finds what is stored for a tensor, which must have this `shape` but for axes of 1."""
        [entry] = source.entries
        lead = entry.shape[: source.expert is not None]
        own = entry.shape[len(lead) :]
        is_fused = source.link.parts > 1
        if squeezed((*shape[:1], *own[1:]) if is_fused else own) != squeezed(shape):
            raise ValueError(f"{entry} has shape {list(entry.shape)}, but the metadata implies {[*lead, *shape]}")
        first = self._first_row(source, own[0], shape[0]) if is_fused else 0
        return _Place(entry=entry, shape=own, start=(source.expert or 0) * math.prod(own[:-1]), first=first)

    def _stored(self, source: _Source, shape: tuple[int, ...]) -> Stored:
        """Reads what is stored for a tensor, and gives it this `shape`."""
        entry, own, start, first = self._place(source, shape)
        if len(own) == len(shape) == 2 and own[1] == shape[1]:
            return self._rows(entry, start + first, shape[0])
        values = as_floats(self._rows(entry, start, math.prod(own[:-1]))).view(own)
        return (values[first : first + shape[0]] if source.link.parts > 1 else values).reshape(shape)

    def _joined(self, source: _Source, shape: tuple[int, ...]) -> torch.Tensor:
        assert source.link.join
        parts = []
        for entry in source.entries:
            own = entry.shape[source.expert is not None :]
            parts.append(as_floats(self._stored(source._replace(entries=(entry,)), own)))
        try:
            joined = source.link.join(*(part if len({p.dtype for p in parts}) == 1 else part.float() for part in parts))
        except (RuntimeError, IndexError):  # torch's errors for shapes that do not fit together
            joined = None
        if joined is None or squeezed(joined.shape) != squeezed(shape):
            found = " and ".join(f"{entry.name} {list(entry.shape)}" for entry in source.entries)
            raise ValueError(f"{found} in {self._config.origin} do not make a tensor of shape {list(shape)}")
        return joined.reshape(shape)

    def _restored(self, source: _Source, shape: tuple[int, ...], *, dequantize: bool) -> Stored:
        """Reads a tensor and undoes its transforms."""
        if source.link.join:
            return self._joined(source, shape)
        transforms = source.link.transforms
        for transform in transforms:
            shape = transform.stored_shape(shape)
        tensor = self._stored(source, shape)
        tensor = as_floats(tensor) if dequantize else tensor
        for transform in reversed(transforms):
            tensor = transform.undo(tensor, self._config)
        if transforms and isinstance(tensor, torch.Tensor) and not all(end.isfinite() for end in tensor.aminmax()):
            raise ValueError(f"{source.entries[0]} holds values that no checkpoint converts to")
        return tensor

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        return as_floats(self._restored(self._source(name), tuple(shape), dequantize=True))

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        return self._restored(self._source(name), shape, dequantize=False)

    def row_reader(self, name: str, shape: tuple[int, int]) -> RowReader | None:
        link, entries, _ = self._source(name)
        if link.transforms or not link.is_invertible or entries[0].shape != shape:
            return None
        return lambda rows: self._rows(entries[0], rows.start, rows.stop - rows.start)

    def locate(self, name: str, shape: tuple[int, int]) -> FileMatrix | None:
        source = self._source(name)
        reorderings = [transform for transform in source.link.transforms if isinstance(transform, Rows)]
        if source.link.join or len(reorderings) < len(source.link.transforms):
            return None
        entry, own, start, first = self._place(source, shape)
        encoding = entry.type.encoding
        if encoding is None or own[1:] != shape[1:] or shape[1] % encoding.block or entry.name in self._factors:
            return None
        extent = Extent.of(entry.file, encoding, entry.start + (start + first) * entry.row_bytes, shape)
        for reordering in reversed(reorderings):
            extent = extent._replace(starts=extent.starts[reordering.in_file(self._config, shape[0]).numpy()])
        return FileMatrix(extents=(extent,), width=shape[1], read=lambda: self.matrix(name, shape))
