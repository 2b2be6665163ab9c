"""A checkpoint's tensors."""

import abc
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..formats import Stored

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Tensors(abc.ABC):
    """In any format of file, tensors have the names and layouts of the model's float checkpoint in transformers."""

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def unread(self) -> list[str]: ...

    @abc.abstractmethod
    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """Floats, even if it is stored quantised. They may be a view of the file."""

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        """As it is stored: floats, or codes."""
        return self.read(name, shape)


class SafeTensors(Tensors):
    """Each read maps its file anew, so the file's pages leave the process's memory with the tensor."""

    def __init__(self, files: Sequence[Path], origin: str) -> None:
        self._origin = origin
        self._read: set[str] = set()
        self._homes: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    self._homes |= dict.fromkeys(opened.keys(), file)
            except SafetensorError as error:
                raise ValueError(f"{file} is truncated or damaged: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def unread(self) -> list[str]:
        """Old checkpoints store RoPE's frequencies, which follow from the config, so those do not count."""
        return [name for name in self._homes if name not in self._read and not name.endswith("inv_freq")]

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """A float tensor that may be a view of the file: only the parts that are used get read."""
        if name not in self._homes:
            raise ValueError(f"{self._origin} lacks the tensor {name}")
        with safe_open(self._homes[name], "pt") as opened:
            tensor: torch.Tensor = opened.get_tensor(name)
        if tensor.dtype not in _FLOATS:
            raise ValueError(f"{name} is {tensor.dtype}; only float32, float16 and bfloat16 checkpoints are supported")
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self._read.add(name)
        return tensor
