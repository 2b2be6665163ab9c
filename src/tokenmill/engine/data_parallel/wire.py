"""Prompts and chunks as JSON. Python writes a float so that it is read back with the same bits."""

from dataclasses import fields
from typing import Any

import numpy as np

from ...decoding import SamplingParams, grammar_of
from ...images import ImageReader, Layout, PreparedImage, PromptImage
from ...parallel.links import Letter
from ...structured_output import Grammar
from ..admission import Prompt
from ..outputs import Chunk, Completion

Fields = dict[str, Any]

_CONSTRAINTS = "json_schema", "regex", "choice", "grammar"
_KEYED_BY_TOKEN = "top_logprobs", "prompt_top_logprobs"


def write_prompt(prompt: Prompt) -> Letter:
    """The parts are the tiles of its images."""
    params = {field.name: getattr(prompt.params, field.name) for field in fields(SamplingParams)}
    params |= dict.fromkeys(_CONSTRAINTS) | {"logit_bias": [*(prompt.params.logit_bias or {}).items()]}
    grammar = prompt.grammar or grammar_of(prompt.params)
    tiles = [image.tiles() for image, _ in prompt.images]
    written = prompt._asdict() | {
        "params": params,
        "grammar": grammar and grammar.to_bytes().decode(),
        "pooled": [prompt.pooled.start, prompt.pooled.stop],
        "token_types": [*prompt.token_types],
        "images": [
            [image.layout, [[span.start, span.stop] for span in spans], [tile.shape for tile in own]]
            for (image, spans), own in zip(prompt.images, tiles, strict=True)
        ],
    }
    return Letter(written, [bytearray(tile.tobytes()) for own in tiles for tile in own])


def read_prompt(letter: Letter, reader: ImageReader | None) -> Prompt:
    written = letter.fields
    parts = iter(letter.parts)
    images = []
    for (height, width, pieces, grid), spans, shapes in written["images"]:
        if reader is None:
            raise ValueError("a rank could not load the model's vision tower")
        tiles = [np.frombuffer(next(parts), np.uint8).reshape(shape) for shape in shapes]
        image = PreparedImage(reader.processor, Layout(height, width, pieces, tuple(grid)), tiles, None)
        images.append(PromptImage(image, [range(*span) for span in spans]))
    changes: Fields = {
        "params": SamplingParams(**written["params"] | {"logit_bias": dict(written["params"]["logit_bias"]) or None}),
        "grammar": written["grammar"] and Grammar.from_bytes(written["grammar"].encode()),
        "pooled": range(*written["pooled"]),
        "images": images,
    }
    return Prompt(**written | changes)


def _with_keys_as(values: Fields, convert: Any) -> Fields:
    """JSON's keys are strings, so the alternatives of a token travel as pairs."""
    return values | {key: values[key] and [top and convert(top) for top in values[key]] for key in _KEYED_BY_TOKEN}


def _pairs(top: dict[int, float]) -> list[tuple[int, float]]:
    return [*top.items()]


def write_chunk(chunk: Chunk) -> Fields:
    """A completion goes without its prompt, which rank 0 has."""
    if chunk._error:
        return error_fields(chunk._error)
    done = chunk.completion
    return _with_keys_as(vars(chunk), _pairs) | {
        "text": chunk.text,
        "completion": done and _with_keys_as(vars(done), _pairs) | {"prompt_token_ids": None},
        "_pooled": None if chunk._pooled is None else chunk._pooled.tolist(),
    }


def error_fields(error: Exception) -> Fields:
    return {"_error": [isinstance(error, ValueError), str(error)]}


def read_chunk(written: Fields, index: int, prompt: list[int]) -> Chunk:
    """`index` is that of the `prompt` in its call."""
    if error := written["_error"]:
        chunk = Chunk()
        chunk._error = (ValueError if error[0] else RuntimeError)(error[1])
        chunk.completion = None
        return chunk
    values = _with_keys_as(written, dict)
    chunk = Chunk(values.pop("text"))
    vars(chunk).update(values, prompt_index=index)
    if done := values["completion"]:
        known: Fields = {"prompt_token_ids": list(prompt), "prompt_index": index}
        chunk.completion = Completion(**_with_keys_as(done, dict) | known)
    if chunk._pooled is not None:
        chunk._pooled = np.array(chunk._pooled, np.float32)
    return chunk
