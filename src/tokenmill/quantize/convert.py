"""Converts a float checkpoint. Only one block is in memory at a time, beside the embedding and the LM head."""

import collections
import copy
import dataclasses
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from ..checkpoints import Checkpoint, Tensors, Tokenizer
from ..engine.placement import explaining_exhaustion
from ..files import new_file, new_folder
from ..formats import CodedMatrix
from ..host import attainable_memory, free_address_space
from ..layers import Loader, MoESpec
from ..models import Decoder, architectures, family_of
from ..models.footprint import in_units
from ..models.unused import check_unused
from ..progress import stage
from .blocks import BlockQuantizer
from .hooks import EndsLoader, PartlyQuantized
from .output import FolderOutput, Output
from .quality import Quality, compare
from .recipe import CALIBRATION_TOKENS, Recipe, Target, quantized
from .stream import Stream

_SEQUENCE_TOKENS = 512  # tokens in a sequence of calibration text
_EVALUATION_TOKENS = 4096
_CHARACTERS_PER_TOKEN = 16  # at most; no more text than that is tokenised


class Outcome(NamedTuple):
    """The sizes of the two checkpoints' tensors, and what the quantised one loses."""

    original_bytes: int
    bytes: int
    calibration_tokens: int
    quality: Quality


def _model_for(checkpoint: Checkpoint, recipe: Recipe) -> Decoder:
    if checkpoint.gguf_file and not recipe.for_gguf:
        raise ValueError(f"{checkpoint.name} is a GGUF file, so the output must be one too: end its name in .gguf")
    if checkpoint.quantization or (checkpoint.gguf_file and not all(one.is_float for one in checkpoint.inventory())):
        raise ValueError(f"{checkpoint.name} is quantised already; give the float model that it was made from")
    if (family := family_of(checkpoint.config)) is None:
        raise ValueError(f"the architecture {architectures(checkpoint.config)[0]} cannot be quantised")
    model = family(checkpoint.config)
    if recipe.experts and not any(isinstance(mlp, MoESpec) for _, mlp in model.specs):
        raise ValueError(f"{checkpoint.name} has no experts, so --experts does not apply")
    return model


def _check_fit(checkpoint: Checkpoint, model: Decoder) -> None:
    """Refuses a model whose embedding, head and largest layer do not fit in memory together as floats."""
    available = min(size for size in (attainable_memory(), free_address_space()) if size is not None)
    if checkpoint.stored_bytes <= available:
        return
    sizes = collections.Counter[int | None]()
    for tensor in model.held(checkpoint.inventory()):
        sizes[model.layer_of(tensor.name)] += tensor.nbytes
    needed = sizes.pop(None, 0) + max(sizes.values(), default=0)
    if needed > available:
        raise MemoryError(
            f"{checkpoint.name} needs at least {in_units(needed)} of memory for its embedding, its head and one "
            f"layer, but {in_units(available)} is available"
        )


def _check_unread(checkpoint: Checkpoint, model: Decoder, source: Tensors, layers_done: int) -> None:
    """Refuses tensors that the model should have read by now. Those outside the model are copied instead."""
    waiting = range(layers_done, model.num_layers)
    unread = [name for name in source.unread() if model.owns(name) and not model.ignores(name)]
    check_unused(checkpoint.name, [name for name in unread if model.layer_of(name) not in waiting], model.owns)


def _sequence(tokenizer: Tokenizer, text: str, length: int) -> torch.Tensor:
    return torch.tensor(tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * length])[:length], dtype=torch.int32)


def _calibration_sequences(tokenizer: Tokenizer, recipe: Recipe, context: int) -> list[torch.Tensor]:
    """Cuts sequences from places spread evenly over the text. Each starts as a prompt would, with any BOS token."""
    if (text := recipe.calibration) is None:
        return []
    if not text.strip():
        raise ValueError("the calibration text is empty")
    wanted = recipe.calibration_tokens or CALIBRATION_TOKENS
    sample = text[: _CHARACTERS_PER_TOKEN * wanted]
    usable = max(min(wanted, len(tokenizer.encode(sample)) * len(text) // len(sample)), 1)
    count = -(-usable // min(_SEQUENCE_TOKENS, context))
    pieces = (text[len(text) * index // count : len(text) * (index + 1) // count] for index in range(count))
    sequences = [_sequence(tokenizer, piece, min(_SEQUENCE_TOKENS, context, -(-wanted // count))) for piece in pieces]
    if 2 * (found := sum(map(len, sequences))) < wanted:
        warnings.warn(f"the calibration text gives only {found} of {wanted} tokens; more would do better", stacklevel=3)
    return [sequence for sequence in sequences if len(sequence)]


def _quantize_ends(model: Decoder, source: Tensors, recipe: Recipe) -> tuple[Decoder, dict[str, CodedMatrix], set[str]]:
    """Loads the embedding and the head of `model`, and quantises them.

    Returns a copy of the model that has the quantised ones, their codes, and the names of the tensors that those
    replace. A head that only repeats the embedding is among those names.
    """
    tensors = PartlyQuantized(source)
    loader = EndsLoader(tensors, recipe.quant)
    model.load_ends(loader)
    if not recipe.quant:
        return model, {}, set()
    for name, shape in tensors.shapes.items():
        target = Target(kind=loader.kinds[name], for_gguf=recipe.for_gguf, mixed=False)
        tensors.coded |= quantized({name: tensors.read(name, shape)}, target)
    quantized_model = copy.copy(model)
    quantized_model.load_ends(Loader(tensors, None, lambda name: None))
    heads = {name for name in tensors.reads if name.endswith(f"{model.head_name}.weight")}
    return quantized_model, tensors.coded, heads | tensors.coded.keys()


def _output(
    path: Path, recipe: Recipe, checkpoint: Checkpoint, model: Decoder, tokenizer: Tokenizer, text: str
) -> Output:
    if not recipe.for_gguf:
        return FolderOutput(path, recipe, checkpoint, model.context)
    from .gguf import FromGguf, FromSafetensors

    if checkpoint.gguf_file:
        return FromGguf(path, recipe, checkpoint, model)
    return FromSafetensors(
        path, recipe, checkpoint, model, tokenizer, text[: _CHARACTERS_PER_TOKEN * _EVALUATION_TOKENS]
    )


def _read_back(file: Path, tokens: torch.Tensor) -> tuple[Decoder, Stream]:
    """Runs `tokens` through the model in a GGUF file, a block at a time. Only the model's ends stay loaded."""
    checkpoint = Checkpoint(file)
    family = family_of(checkpoint.config)
    assert family
    model = family(checkpoint.config)
    loader = Loader(checkpoint.tensors(), None, lambda name: None)
    model.load_ends(loader)
    model.set_context(len(tokens))
    model.prepare(len(tokens))
    stream = Stream.start(model, tokens)
    for index in range(model.num_layers):
        stream = stream.through(model, index, model.load_block(loader, index))
    return model, stream


def quantize(
    name: str | os.PathLike[str], output: Path, recipe: Recipe, evaluation: str, progress: bool = False
) -> Outcome:
    """Writes the model `name` to `output`, and compares the two on the start of `evaluation`.

    `output` is a new folder or, if its name ends in .gguf, a new file. That is measured as it is read back.
    """
    recipe = dataclasses.replace(recipe, for_gguf=output.suffix.lower() == ".gguf")
    create = new_file if recipe.for_gguf else new_folder
    with create(output) as path, explaining_exhaustion(str(name), "lower --calibration-tokens"):
        checkpoint = Checkpoint(name, progress)
        model = _model_for(checkpoint, recipe)
        tokenizer = checkpoint.tokenizer()
        written = _output(path, recipe, checkpoint, model, tokenizer, evaluation)
        calibration = _calibration_sequences(tokenizer, recipe, model.context)
        held_out = _sequence(tokenizer, evaluation, min(_EVALUATION_TOKENS, written.context))
        if len(held_out) < 2:
            raise ValueError("the evaluation text must have at least two tokens")
        _check_fit(checkpoint, model)
        source = checkpoint.tensors()

        with stage("Quantising the embedding and the head", progress):
            quantized_model, coded, replaced = _quantize_ends(model, source, recipe)
            written.add(coded)
        sequences = [held_out[:1], held_out, *calibration]  # the first is the blocks' probe
        longest = max(map(len, sequences))
        model.set_context(longest)
        model.prepare(longest)
        states = [(Stream.start(model, tokens), Stream.start(quantized_model, tokens)) for tokens in sequences]
        for index in range(model.num_layers):
            with stage(f"Quantising layer {index + 1} of {model.num_layers}", progress) as report:
                block = BlockQuantizer(model, index, source)
                block.quantize(recipe, states[0][0], states[2:], report)
                block.advance(states)
                written.add(block.coded)
                replaced |= block.replaced
                del block
            _check_unread(checkpoint, model, source, index + 1)
        tokens = sum(map(len, calibration))
        with stage(f"Writing {output}", progress):
            written.finish(source, replaced, tokens)
        with stage("Comparing the two models", progress):
            original, ours = states[1]
            if recipe.for_gguf:
                del quantized_model, coded
                quantized_model, ours = _read_back(path, held_out)
            return Outcome(
                original_bytes=sum(tensor.nbytes for tensor in checkpoint.inventory()),
                bytes=written.total_bytes,
                calibration_tokens=tokens,
                quality=compare((model, quantized_model), (original.x, ours.x), held_out),
            )
