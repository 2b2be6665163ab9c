"""A transformers model in the shape of `Model`."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ... import runtime
from ...cache import CacheSpec, ForwardBatch
from ...checkpoints import Checkpoint, TensorInfo
from ...checkpoints.safetensors import SafeTensors
from ...layers import Loader
from . import attention, products, trial, weights
from .architecture import Unsupported, contexts_of, describe


@contextlib.contextmanager
def _inference() -> Iterator[None]:
    """torch, too, keeps to the engine's number of threads."""
    before = torch.get_num_threads()
    excess = before > runtime.settings().threads
    if excess:
        torch.set_num_threads(runtime.settings().threads)
    try:
        with torch.no_grad():
            yield
    finally:
        if excess:
            torch.set_num_threads(before)


class TransformersModel:
    recordable = False

    def __init__(self, checkpoint: Checkpoint, name: str, trust_remote_code: bool) -> None:
        self._name = name
        self._origin = checkpoint.name
        checkpoint.config.check_counts()
        with self._refusing():
            self._config, self._class = describe(checkpoint, trust_remote_code)
            self.vocab_size: int = self._config.get_text_config().vocab_size
            self.context, self.max_context = contexts_of(self._config)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """The code inside is not ours, and may fail in any way."""
        try:
            yield
        except (OSError, MemoryError, weights.DamagedWeights):
            raise
        except Exception as error:
            reason = error if isinstance(error, Unsupported) else f"under transformers, {type(error).__name__}: {error}"
            raise ValueError(f"the architecture {self._name} is not supported: {reason}") from error

    @functools.cached_property
    def _skeleton(self) -> Any:
        with self._refusing():
            return weights.skeleton_of(self._class, self._config)

    def held(self, stored: Sequence[TensorInfo]) -> list[TensorInfo]:
        return weights.held(self._skeleton, stored)

    def load(self, loader: Loader) -> None:
        files = loader.tensors
        skeleton = self._skeleton
        assert isinstance(files, SafeTensors)
        with _inference():
            with self._refusing():
                built = weights.build(skeleton, self._config, files, self._origin)
            weights.check(built, files, self._origin)
            self._model = built.model
            with self._refusing():
                products.take_over(self._model, built.readers)
                self._cache_specs = self._try_out()
            unpacked = products.pack(self._model, loader)
        warnings.warn(
            f"tokenmill has no family of its own for {self._name}, so it runs transformers' layers over its paged "
            f"attention. That is slower, and the context is {self.context} tokens",
            stacklevel=4,
        )
        if loader.quant and unpacked:
            warnings.warn(f"{len(unpacked)} matrices cannot take {loader.quant}, such as {unpacked[0]}", stacklevel=4)

    def _try_out(self) -> list[CacheSpec]:
        """Takes the model's own answer with eager attention, and then switches it to ours."""
        tokens = trial.sample_tokens(self.vocab_size)
        expected = self._model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        self.vocab_size = expected.shape[2]
        self._body = self._model.get_decoder()
        self._model.config._attn_implementation = attention.NAME
        return [*trial.run_trial(lambda *step: self._head(self._run_body(*step)), tokens, expected)]

    def _run_body(self, batch: ForwardBatch, next_cache: attention.NextCache) -> torch.Tensor:
        tokens = batch.input_ids.long()[None]
        positions = batch.positions.long()[None]
        with attention.stepping(batch, next_cache):
            # Without a mask, transformers would look for packed sequences in the positions.
            output = self._body(
                input_ids=tokens, position_ids=positions, attention_mask=torch.ones_like(tokens), use_cache=False
            )
        self._output = output
        hidden: torch.Tensor = output.last_hidden_state[0, batch.output_rows]
        return hidden

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Models scale or cap their logits in their own `forward`. So that is run, with its body's answer given."""
        self._output.last_hidden_state = hidden[None]
        self._body.forward = lambda *_, **__: self._output
        try:
            logits: torch.Tensor = self._model(input_ids=torch.zeros(1, len(hidden), dtype=torch.long)).logits[0]
        finally:
            del self._body.forward
        return logits

    def ignores(self, tensor: str) -> bool:
        """transformers has judged every tensor of floats. The others are masks that old checkpoints stored."""
        return True

    def owns(self, tensor: str) -> bool:
        return False

    def set_context(self, length: int) -> None:
        """The model keeps no table by position."""

    def cache_specs(self) -> list[CacheSpec]:
        return self._cache_specs

    def prepare(self, length: int) -> None:
        """The model makes its own tables, in each step."""

    def hidden(self, batch: ForwardBatch, caches: Sequence[Any]) -> torch.Tensor:
        remaining = iter(caches)
        with _inference():
            return self._run_body(batch, lambda _: next(remaining))

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        with _inference():
            return out.copy_(self._head(hidden)) if len(hidden) else out
