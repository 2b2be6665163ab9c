"""A head for multi-token prediction (MTP): one more block, which sees a token and the hidden state that led to it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, LayerCache
from ..checkpoints import TensorInfo
from ..layers import Block, Loader
from ..runtime.memory import large_zeros

if TYPE_CHECKING:
    from .decoder import Decoder


class MTPLayout(NamedTuple):
    """Where a checkpoint keeps its first head. Later steps of a draft use it again."""

    prefix: str  # of the names of the block's tensors
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    load_block: Callable[[Loader], Block]


class MTPHead:
    """A `Model` that shares its embedding and its logits with the `main` one, and also reads `inputs`."""

    recordable = True

    def __init__(self, main: "Decoder", layout: MTPLayout, rows: int) -> None:
        self._main = main
        self._layout = layout
        self.vocab_size = main.vocab_size
        self.context = main.context
        self.max_context = main.max_context
        self._rows = rows

    def held(self, stored: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Returns the head's matrices, without the copies of the embedding and the LM head that DeepSeek stores."""
        places = f"{self._layout.prefix}.", f"{self._layout.projection}."
        own = [tensor for tensor in stored if tensor.name.startswith(places)]
        return [tensor for tensor in own if not (".embed_tokens." in tensor.name or ".shared_head." in tensor.name)]

    def load(self, loader: Loader) -> None:
        main = self._main
        layout = self._layout
        hidden_size = self._main.hidden_size
        self.inputs = large_zeros((self._rows, hidden_size), torch.float32, loader.device)  # normalised hidden states
        self._projection = loader.column_parallel(layout.projection, (hidden_size, 2 * hidden_size))
        self._block = layout.load_block(loader)
        names = layout.embedding_norm, layout.hidden_norm, layout.final_norm
        *self._norms, self._final_norm = (main.load_norm(loader, name) for name in names)

    def set_context(self, length: int) -> None:
        """Does nothing, since the head uses the main model's tables."""

    def owns(self, tensor: str) -> bool:
        return False

    def ignores(self, tensor: str) -> bool:
        return True

    def cache_specs(self) -> list[CacheSpec]:
        return [self._block.cache_spec]

    def prepare(self, length: int) -> None:
        self._main.prepare(length)

    def receive(self, hidden: torch.Tensor, row: int) -> None:
        """Takes the main model's hidden states as inputs, from this `row` on."""
        norm = self._main.norm
        ops.rms_norm(hidden, norm.weight, eps=norm.eps, out=self.inputs[row : row + len(hidden)])

    def hidden(self, batch: ForwardBatch, caches: Sequence[LayerCache]) -> torch.Tensor:
        tokens = len(batch.input_ids)
        both = torch.empty(tokens, 2, self._main.hidden_size, dtype=torch.float32, device=self.inputs.device)
        parts = self._main.embed(batch.input_ids), self.inputs[:tokens]
        for norm, part, half in zip(self._norms, parts, both.unbind(1), strict=True):
            ops.rms_norm(part, norm.weight, eps=norm.eps, out=half)
        return self._final_norm(self._block(self._projection(both.flatten(1)), batch, caches[0], batch.output_rows))

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return self._main.head(hidden, out=out)
