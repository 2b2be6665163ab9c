"""A tiny checkpoint whose weights follow from their names alone, and compress well in whatever file holds them."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from ..engine.tiny import VOCABULARY, edit_tensors, write_model, write_tokenizer
from .convert import PIECES

# Sizes at which the converter's `--outtype q8_0` quantises every matrix. It leaves a width of no 32n as float16.
QUANTIZABLE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}

_RUN = 32
_LEVELS = np.array([-127, -83, -45, -14, 14, 45, 83, 127], np.float32)
_NEAR_ZERO = ("bias", "A_log", "sinks")  # the other vectors are factors, and lie near 1


def _random_bytes(seed, count):
    """Unlike a library's generator, a hash gives the same bytes in every version."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count), np.uint8)


# Each run has a value of 127, so Q8_0 holds it exactly, as float16 and bfloat16 do.
_RUNS = _LEVELS[_random_bytes("runs", 256 * _RUN) % len(_LEVELS)].reshape(256, _RUN)
_RUNS[np.arange(256), np.arange(256) % _RUN] = np.tile([127, -127], 128)


def weights_named(name, shape):
    """Returns float32 values of about 0.15, as a random sequence of the 256 runs."""
    size = math.prod(shape)
    values = _RUNS[_random_bytes(name, -(-size // _RUN))].reshape(-1)[:size].reshape(shape) / 512
    is_factor = len(shape) < 2 and not name.endswith(_NEAR_ZERO)
    return torch.tensor(values + is_factor, dtype=torch.float32)


@dataclass(frozen=True)
class Twin:
    model_type: str
    settings: dict = field(default_factory=dict)  # changes to those of `write_model`
    flags: tuple[str, ...] = ()  # for the converter, such as ("--fuse-qkv",) or ("--outtype", "q8_0")
    # Called as `write_model` is. Another may wrap the model, add tensors or edit the config.
    write: Callable = write_model
    kept: tuple[str, ...] = ()  # ends of the names of float tensors that stay as `write` made them, as integers do
    exhaustive: bool = False

    def save(self, folder):
        def refill(tensors):
            for name, tensor in tensors.items():
                if tensor.is_floating_point() and not name.endswith(self.kept):
                    tensors[name] = weights_named(name, tensor.shape).to(tensor.dtype)

        folder.mkdir(exist_ok=True)
        self.write(folder, family=self.model_type, **self.settings)
        edit_tensors(folder, refill)
        # Gemma's converter cuts the embedding to the size of the tokenizer.
        write_tokenizer(folder, added=[f"[PAD{index}]" for index in range(len(PIECES), VOCABULARY)])
        return folder
