"""Puts a model's tensors into a GGUF file, by running the reader's links between names backwards."""

import abc
import collections
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import gguf
import torch

from ...checkpoints import Checkpoint, Config, Tensors, Tokenizer
from ...checkpoints.gguf import part_names
from ...checkpoints.gguf.architectures import describe
from ...checkpoints.gguf.container import Entry, read_model
from ...checkpoints.gguf.keys import Keys
from ...checkpoints.gguf.names import EXPERT, Link, links
from ...checkpoints.gguf.rope import DIVISORS
from ...checkpoints.gguf.transforms import Rows
from ...checkpoints.safetensors import SafeTensors
from ...checkpoints.storage import WeightFile
from ...engine.setup import eos_ids_of
from ...formats import SPAN, CodedMatrix, Stored
from ...models import Decoder, family_of
from ..output import Output
from ..recipe import Recipe, quantized
from .blocks import type_of
from .container import Container, Metadata, read_metadata, typed
from .settings import ADVICE, architecture_of, check_same, context_of, keys_of, rope_divisors
from .vocabulary import sampling_keys, tokenizer_keys

# Spellings that checkpoints may have, and those of the links.
_RESPELLINGS = {
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    ".router.weight": ".router.layer.weight",
    ".mlp.": ".block_sparse_moe.",
}
_FILE_TYPES = {"q8_0": "Q8_0", "q4_0": "Q4_0", "q4_k": "Q4_K_M", "q5_k": "Q5_K_M", "q6_k": "Q6_K"}
_NOT_CARRIED = ("split.", "quantize.", "general.alignment")
_DRAFTERS_OWN = re.compile(r"\.nextn\.(eh_proj|embed_tokens|shared_head_head)\.weight$")
_CHUNK_VALUES = 1 << 24


class _GgufOutput(Output):
    """A subclass finds the metadata, the links and the config that their transforms take."""

    _metadata: Metadata
    _links: Mapping[str, Link]
    _config: Config

    def __init__(self, file: Path, recipe: Recipe) -> None:
        self.file = file
        self._recipe = recipe
        self._container = Container(file)

    @property
    def total_bytes(self) -> int:
        return self._container.total_bytes

    def _link(self, name: str) -> Link | None:
        return self._links.get(EXPERT.sub("{}", name))

    def _transformed(self, link: Link, tensor: Stored) -> Stored:
        for transform in link.transforms:
            tensor = transform.apply(tensor, self._config)
        return tensor

    def add(self, coded: Mapping[str, CodedMatrix]) -> None:
        """Adds the matrices whose codes a stored tensor can hold. All of that tensor's must come together."""
        stored: dict[str, dict[tuple[int, int], Stored]] = collections.defaultdict(dict)  # by expert and part
        for name, matrix in coded.items():
            link = self._link(name)
            if link and link.join is None and all(isinstance(transform, Rows) for transform in link.transforms):
                expert = EXPERT.search(name)
                stored[link.stored[0]][int(expert[0]) if expert else -1, link.part] = self._transformed(link, matrix)
        for name, pieces in stored.items():
            self._add_codes(name, [pieces[place] for place in sorted(pieces)], stacked=min(pieces)[0] >= 0)

    @abc.abstractmethod
    def _add_codes(self, name: str, pieces: list[Stored], stacked: bool) -> None:
        """Adds the stored tensor `name`, whose rows are those of all `pieces`. They may be `stacked` experts."""

    def _write(self) -> None:
        kind = _FILE_TYPES[self._recipe.experts or self._recipe.quant or ""]
        own = {
            "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{kind}"]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        self._container.finish(self._metadata | typed(own))


class FromSafetensors(_GgufOutput):
    """Making this refuses a model or a tokenizer that a GGUF file cannot describe, and reads no weight."""

    def __init__(
        self, file: Path, recipe: Recipe, checkpoint: Checkpoint, model: Decoder, tokenizer: Tokenizer, text: str
    ) -> None:
        architecture = architecture_of(model, checkpoint.name)
        super().__init__(file, recipe)
        self._model = model
        self.context = context_of(model)
        prefix = architecture.names[0]
        keys = {"general.architecture": prefix, "general.type": "model", "general.name": Path(checkpoint.name).name}
        keys |= {f"{prefix}.{key}": value for key, value in keys_of(model).items()}
        if (divisors := rope_divisors(model)) is not None:
            self._container.add(DIVISORS, tuple(divisors.shape), [divisors])
        self._config = Config({"num_hidden_layers": model.num_layers}, checkpoint.name)
        self._links = {
            link.name: link for link in links(architecture, self._config) if link.name and link.is_invertible
        }
        _, self._config = describe(Keys(Config(keys, checkpoint.name), self._planned_entries(checkpoint)))
        family = family_of(self._config)
        assert family
        check_same(model, family(self._config), checkpoint.name)
        keys |= tokenizer_keys(tokenizer, model.vocab_size, eos_ids_of(checkpoint, tokenizer), text, checkpoint.name)
        self._metadata = typed(keys | sampling_keys(checkpoint.generation))

    def _link(self, name: str) -> Link | None:
        if not self._model.owns(name) or self._model.layer_of(name) not in (None, *range(self._model.num_layers)):
            return None
        name = re.sub(r"^(model\.|language_model\.)+", "model.", name).replace("model.lm_head", "lm_head")
        for theirs, ours in _RESPELLINGS.items():
            name = name if super()._link(name) else name.replace(theirs, ours)
        return super()._link(name)

    def _planned_entries(self, checkpoint: Checkpoint) -> dict[str, Entry]:
        """Returns entries with the names that the file will have, and the shapes of the checkpoint's tensors."""
        shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (self._model.vocab_size, self._model.hidden_size)}
        for tensor in self._model.held(checkpoint.inventory()):
            if link := self._link(tensor.name):
                shapes[link.stored[0]] = tensor.shape
            elif len(tensor.shape) == 2:  # stacks of experts get their links once they are taken apart
                raise ValueError(f"the tensor {tensor.name} of {checkpoint.name} has no known place; {ADVICE}")
        unwritten = WeightFile(path=Path(checkpoint.name), size=0)
        planned = {
            name: Entry(file=unwritten, name=name, type=type_of(torch.empty(0)), shape=shape, start=0)
            for name, shape in shapes.items()
        }
        return planned | self._container.entries

    def _add_codes(self, name: str, pieces: list[Stored], stacked: bool) -> None:
        shape = (*[len(pieces)] * stacked, *pieces[0].shape)
        if shape[-1] % SPAN:
            pieces = [piece.dequantize(torch.float16) for piece in pieces if isinstance(piece, CodedMatrix)]
        self._container.add(name, shape, pieces)

    def finish(self, source: Tensors, replaced: Collection[str], calibration_tokens: int) -> None:
        assert isinstance(source, SafeTensors)
        for name in sorted(source.entries.keys() - replaced):
            if link := self._link(name):
                values = source.read(name, source.entry(name).shape)
                keeps_type = values.ndim == 2 and "ffn_gate_inp" not in link.stored[0]  # llama.cpp wants the rest F32
                tensor = self._transformed(link, values if keeps_type else values.float())
                self._container.add(link.stored[0], tuple(tensor.shape), [tensor])
        self._write()


def _role(stored: str) -> str:
    return re.sub(r"^blk\.\d+\.", "", stored)


def _runs(entry: Entry, rows: int) -> Iterator[Stored]:
    return (entry.read(first, min(rows, entry.rows - first)) for first in range(0, entry.rows, rows))


class FromGguf(_GgufOutput):
    """Keeps the source's keys, and the names and layouts of its tensors."""

    def __init__(self, file: Path, recipe: Recipe, checkpoint: Checkpoint, model: Decoder) -> None:
        super().__init__(file, recipe)
        self.context = model.context
        assert checkpoint.gguf_file
        metadata, self._entries = read_model(checkpoint.gguf_file)
        architecture, self._config = describe(Keys(metadata, self._entries))
        found = links(architecture, self._config)
        self._links = {link.name: link for link in found if link.name and self._entries.keys() >= set(link.stored)}
        first_part = checkpoint.gguf_file.with_name(part_names(checkpoint.gguf_file.name)[0])
        carried = read_metadata(first_part).items()
        self._metadata = {key: value for key, value in carried if not key.startswith(_NOT_CARRIED)}

    def _add_codes(self, name: str, pieces: list[Stored], stacked: bool) -> None:
        entry = self._entries[name]
        formats = {piece.format for piece in pieces if isinstance(piece, CodedMatrix)}
        if len(formats) == 1 and sum(piece.shape[0] for piece in pieces) == entry.rows and entry.shape[-1] % SPAN == 0:
            self._container.add(name, entry.shape, pieces)

    def _rounded(self, entry: Entry) -> Iterator[Stored]:
        """Rounds a tensor as it is stored, a matrix at a time."""
        target = self._recipe.format_for(routed="_exps" in entry.name)
        assert target
        for matrix in _runs(entry, entry.shape[-2]):
            assert isinstance(matrix, torch.Tensor)
            yield quantized({entry.name: matrix}, target)[entry.name]

    def _is_projection(self, entry: Entry, roles: Collection[str]) -> bool:
        """Whether a tensor is one to quantise. Blocks that the model has not run, for drafting, go by the others."""
        is_drafters = bool(self._recipe.quant and _DRAFTERS_OWN.search(entry.name))
        return len(entry.shape) > 1 and entry.shape[-1] % SPAN == 0 and (_role(entry.name) in roles or is_drafters)

    def finish(self, source: Tensors, replaced: Collection[str], calibration_tokens: int) -> None:
        """Projections that have no codes in their stored layout are rounded now, and all else is copied."""
        roles = {_role(stored) for name in replaced if (link := self._link(name)) for stored in link.stored}
        rest = [entry for name, entry in self._entries.items() if name not in self._container.entries]
        anew = [entry.name for entry in rest if self._is_projection(entry, roles)]
        if anew and calibration_tokens:
            warnings.warn(f"{len(anew)} tensors, such as {anew[0]}, could not be calibrated", stacklevel=1)
        for entry in rest:
            copied = _runs(entry, max(_CHUNK_VALUES // entry.shape[-1], 1))
            self._container.add(entry.name, entry.shape, self._rounded(entry) if entry.name in anew else copied)
        self._write()
