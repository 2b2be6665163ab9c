"""The table that a model holds."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import numpy as np
import torch

from ..ops.internal import FLOATS, check, check_choice
from . import _holding, _state_dict
from ._batch import Expand, PoolBags, UniqueKeys, unique_keys
from ._checks import INT64, check_instance, flat_keys, integer
from ._eager import eager
from ._initializers import Initializer, Uniform
from ._module import TableModule, refuse_tracing
from ._optimizers import Optimizer
from ._options import Admission, LookupOptions
from ._proxy import ProxyParameter
from ._shards import KeyExchange, communicator_for, is_own
from ._store import SlotLayout, Store
from ._training import Lookup, Trainer, graph_task_id

# What becomes of a lookup's gradient. A table that cannot learn refuses it, unless it has been given rows to serve.
_GradientRoute = Literal["collected", "dropped", "refused"]


class _TrainableLookup(torch.autograd.Function):
    """Hands the gradient of looked-up vectors to their table. Autograd itself gives the proxy only zeros."""

    @staticmethod
    def forward(
        ctx: Any, proxy: torch.Tensor, table: "HashEmbedding", batch: UniqueKeys, route: _GradientRoute
    ) -> torch.Tensor:
        recomputed = graph_task_id() >= 0  # by activation checkpointing, after the keys have been counted
        adds = route == "collected" and table.training and not recomputed
        vectors, lookup = table._vectors(batch.keys, np.diff(batch.starts) if adds else None)
        ctx.lookup = lookup._replace(in_evaluation=not table.training)
        ctx.trainer = table._trainer
        ctx.route = route
        ctx.outer_pass = table._trainer.note_recomputation() if recomputed else lambda: None
        return vectors

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        if ctx.route == "refused":
            raise RuntimeError(
                "this HashEmbedding has no rows and no optimiser. Give it one of its own, or give its parameters to a "
                "torch optimiser before the first lookup"
            )
        if ctx.route == "collected":
            try:  # torch raises here if torch.autograd.grad is to return the leaf's gradient
                torch._C._will_engine_execute_node(ctx.next_functions[0][0])
            except RuntimeError:
                raise RuntimeError(
                    "torch.autograd.grad cannot return the gradient of a HashEmbedding. Leave its proxy_weight out of "
                    "the inputs, or call backward and read proxy_weight.grad"
                ) from None
        parts = (ctx.outer_pass() or ctx.trainer.current_pass()).parts
        if ctx.route == "collected":
            parts.append((ctx.lookup, gradient.detach().contiguous()))
        return torch.zeros_like(ctx.trainer.proxy.parameter), None, None, None


class HashEmbedding(TableModule):
    """Float32 rows of `dim` values for any int64 keys, in host memory. In `train()` mode a lookup adds the new keys.

    Its one parameter, `proxy_weight`, stands for the rows. If a torch optimiser holds that, the table trains as
    `nn.Embedding` does: gradients gather in `proxy_weight.grad`, and the rows move when that optimiser steps.
    Otherwise each backward pass is one step of the table's own `optimizer`.

    optimizer: the table's own. Without one, it takes the very steps of the torch optimiser that holds it.
    missing_value: what a key without a row reads as; 0 by default. With `admission`, its default applies instead.
    padding_key, completion_key: fillers, which are never updated and are left out of bags. Padding starts as zeros.
    frozen_keys: further keys that are never updated.
    steps_to_live: a key is forgotten once more than so many steps have passed since training last met it.
    group: a `torch.distributed` process group that takes CPU tensors. Each of its ranks then holds a share of the keys,
        and all must make the same lookups and backward passes, with keys of their own.
    average_gradients: whether the ranks' gradients are averaged, as by `DistributedDataParallel`, or summed.
    persistent: whether a `state_dict` holds a copy of the table. Without it, only `save` stores the table.
    """

    def __init__(
        self,
        dim: int,
        optimizer: Optimizer | None = None,
        *,
        initializer: Initializer = Uniform(),  # noqa: B008 (it is frozen)
        admission: Admission | None = None,
        missing_value: float | None = None,
        padding_key: int | None = None,
        completion_key: int | None = None,
        frozen_keys: Iterable[int] = (),
        steps_to_live: int | None = None,
        group: Any = None,
        average_gradients: bool = True,
        persistent: bool = True,
    ) -> None:
        super().__init__()
        check_instance("initializer", initializer, Initializer, "Uniform()")
        if optimizer is not None:
            check_instance("optimizer", optimizer, Optimizer, "Adam()")
        if admission is not None:
            check_instance("admission", admission, Admission, "Admission(3, default_value=0)")
            if missing_value is not None:
                raise ValueError("missing_value does not combine with admission, which has a default of its own")
        self._given = LookupOptions(
            missing_value=admission.default_value if admission else missing_value,
            default_key=admission.default_key if admission else None,
            padding_key=padding_key,
            completion_key=completion_key,
        )
        self._frozen_keys = np.array([integer("frozen_keys", key, INT64) for key in frozen_keys], np.int64)
        self._communicator = communicator_for(group)
        self._store = Store(
            dim=integer("dim", dim),
            layout=optimizer._layout if optimizer else SlotLayout(),
            initializer=initializer,
            admission=int(admission.count) if admission else 0,
            steps_to_live=None if steps_to_live is None else integer("steps_to_live", steps_to_live),
        )
        self._trainer = Trainer(
            self._store, optimizer, self._communicator, average=average_gradients, persistent=persistent
        )
        self.proxy_weight = self._trainer.proxy.parameter
        self._told_to_evaluate = False  # by its own `eval`, which is a way to freeze it
        self._was_filled = False  # by `assign` or by loading
        self._only_shard: tuple[int, int] | None = None  # (rank, ranks) of a state_dict that left out some of its keys
        self._set_options(LookupOptions())
        _holding.register(self._trainer)

    def _set_options(self, stored: LookupOptions) -> None:
        self._options = self._given.completed_by(stored)
        self._fillers = self._options.fillers
        self._trainer.frozen = np.union1d(self._fillers, self._frozen_keys)
        self._store.padding_key = self._options.padding_key
        default_key = self._options.default_key
        if default_key is not None and self._owns(np.array([default_key], np.int64))[0]:
            self._store.pin(default_key)

    @property
    def dim(self) -> int:
        return self._store.dim

    @property
    def step(self) -> int:
        """How many updates there have been."""
        return self._store.step

    @property
    def optimizer(self) -> Optimizer | None:
        """Assign one with the same kind of state to change its settings. The table then follows no scheduler."""
        return self._trainer.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        check_instance("optimizer", optimizer, Optimizer, "Adam()")
        if self.optimizer is None or optimizer._state != self.optimizer._state:
            raise ValueError(f"the table holds the state of {self.optimizer}, so it cannot take {optimizer}")
        self._trainer.optimizer = optimizer
        self._trainer.scheduled_by_hand = True
        self._store.layout = optimizer._layout

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._told_to_evaluate = False
            self._trainer.skip_reason = None
        return super().train(mode)

    def eval(self) -> Self:
        """Sets evaluation mode, and so freezes the table. A parent's `eval` calls `train(False)` instead."""
        self._told_to_evaluate = True
        self._trainer.skip_reason = None
        return super().eval()

    @eager
    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        """Returns [..., dim] in the module's dtype, on the device of `keys` [...], which are int64 or int32."""
        refuse_tracing()
        batch = unique_keys(flat_keys("keys", keys))
        vectors: torch.Tensor = Expand.apply(self._look_up(batch), batch, keys.shape)  # type: ignore[no-untyped-call]
        return vectors.to(keys.device, self.proxy_weight.dtype)

    @eager
    def bags(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        *,
        mode: Literal["sum", "mean"] = "mean",
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns [bags, dim], as `nn.EmbeddingBag` does. A bag with no keys but fillers gives zeros.

        keys: [bags, length] or, with `offsets` [bags] that say where each bag starts, [any].
        weights: in the shape of `keys`, for a sum. They may need gradients.
        """
        refuse_tracing()
        flat = flat_keys("keys", keys)
        starts = _bag_starts(keys, offsets)
        check_choice("mode", mode, ["sum", "mean"])
        if weights is not None:
            check("weights", weights, [*FLOATS, torch.float64], keys.shape)
            if mode != "sum":
                raise ValueError("weights need mode='sum'")
            weights = weights.to("cpu", torch.float32).contiguous().view(-1)
        if mode == "mean" or len(self._fillers):
            counted = ~np.isin(flat, self._fillers)
            sizes = (
                np.diff(np.append(0, counted.cumsum())[starts]).clip(1) if mode == "mean" else np.ones(len(starts) - 1)
            )
            key_weights = torch.from_numpy((counted / sizes.repeat(np.diff(starts))).astype(np.float32))
            weights = key_weights if weights is None else weights * key_weights
        batch = unique_keys(flat)
        pooled: torch.Tensor = PoolBags.apply(self._look_up(batch), weights, batch, starts)  # type: ignore[no-untyped-call]
        return pooled.to(keys.device, self.proxy_weight.dtype)

    def _look_up(self, batch: UniqueKeys) -> torch.Tensor:
        if (route := self._gradient_route()) is None:
            return self._vectors(batch.keys, None)[0]
        return _TrainableLookup.apply(self.proxy_weight, self, batch, route)  # type: ignore[no-any-return, no-untyped-call]

    def _gradient_route(self) -> _GradientRoute | None:
        """Decides what becomes of a lookup's gradient. Returns None if autograd need not record the lookup."""
        if not self.proxy_weight.requires_grad:
            return None
        has_gradient = torch.is_grad_enabled()
        follows = self.optimizer is None and self._trainer.is_held
        learns = (self.training or has_gradient) if follows else (self.training and self.optimizer is not None)
        if learns or (self.training and has_gradient):
            self._check_proxy()
        if learns:
            self._check_processes(self.proxy_weight)
            self._trainer.skip_reason = None
            return "collected"
        if has_gradient and self.training:
            self._trainer.skip_reason = "it was looked up before any optimiser held it. Make the optimiser first"
        elif has_gradient and self._trainer.is_held and not self._told_to_evaluate:
            self._trainer.skip_reason = "its model is in eval() mode. Call train(), or freeze it by requires_grad_"
        has_rows = self._was_filled or self.step > 0
        if has_gradient and self.training and not has_rows:
            return "refused"
        if has_gradient and has_rows and self.optimizer is None:
            self._trainer.proxy.set_serving(True)
        return "dropped" if has_gradient and self._reducer() is not None else None  # it waits for every parameter

    def _check_proxy(self) -> None:
        proxy = self.proxy_weight
        if proxy is not self._trainer.proxy.parameter or not isinstance(proxy, ProxyParameter):
            raise RuntimeError(
                "the proxy_weight of a HashEmbedding was replaced, as by FSDP, DataParallel or functional_call, so "
                "the table cannot train. Have FSDP ignore that parameter, and shard the table with its own group"
            )
        if proxy._post_accumulate_grad_hooks:
            raise RuntimeError(
                "a HashEmbedding has its gradient only at the end of a backward pass, which is too late for "
                "register_post_accumulate_grad_hook"
            )

    def _check_contents(self) -> None:
        """Refuses to read a table whose rows are not what the user takes them for."""
        if self._only_shard:
            raise RuntimeError(
                "this HashEmbedding was loaded from the state_dict of rank {} of {}, which holds only that rank's "
                "keys. Load each rank's own, or use tokenmill.embedding.save and load".format(*self._only_shard)
            )
        self._trainer.proxy.check_stamp()

    def _vectors(self, keys: np.ndarray, counts: np.ndarray | None) -> tuple[torch.Tensor, Lookup]:
        """Returns a row for each of `keys`, which all differ. With `counts`, they are added and counted."""
        exchange = KeyExchange(self._communicator, keys) if self._communicator else None
        if exchange:
            keys = exchange.arrived.keys
            counts = None if counts is None else exchange.reduce_counts(counts)
        with self._store.lock:
            self._check_contents()
            options = self._options
            rows = self._store.look_up(keys, counts)
            vectors = self._store.read(rows, options.missing_value or 0.0)
            if options.default_key is not None:
                default = self._store.read(self._store.look_up(np.array([options.default_key], np.int64), None))
        if options.default_key is not None:
            if self._communicator:  # it is zero on all ranks but its owner
                self._communicator.sum(default)
            vectors.numpy()[rows < 0] = default.numpy()
        return (exchange.return_rows(vectors) if exchange else vectors), Lookup(
            keys=keys, without_row=rows < 0, exchange=exchange
        )

    def _owns(self, keys: np.ndarray) -> np.ndarray:
        return is_own(keys, self._communicator)

    @eager
    def _join_pass(self) -> None:
        if self.proxy_weight.requires_grad:
            self._trainer.current_pass()

    @eager
    def evict(self, steps_to_live: int) -> int:
        """Forgets the keys that training has not met for more than so many steps. Returns how many rows went here."""
        with self._store.lock:
            self._store.sweep()
            return self._store.evict(integer("steps_to_live", steps_to_live))

    @eager
    def assign(self, keys: torch.Tensor, rows: torch.Tensor) -> None:
        """Sets the `rows` [keys, dim] of different `keys`, with new optimiser state. A rank takes only its own."""
        flat = flat_keys("keys", keys)
        check("rows", rows, FLOATS, (*keys.shape, self.dim))
        if len(unique_keys(flat).keys) < len(flat):
            raise ValueError("keys must all differ")
        with self._store.lock:
            self._was_filled = True
            own = self._owns(flat)
            self._store.assign(flat[own], rows.float().numpy(force=True).reshape(-1, self.dim)[own])

    @eager
    def items(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns copies of (the admitted keys that this rank holds, in rising order; their rows)."""
        with self._store.lock:
            self._check_contents()
            records = self._store.sorted_records()
            records = records[records["row"] >= 0]
            return torch.from_numpy(records["key"].copy()), self._store.read(records["row"])

    @eager
    def count(self) -> int:
        """Returns the number of admitted keys that this rank holds. It goes through them all."""
        with self._store.lock:
            return sum(int((records["row"] >= 0).sum()) for records in self._store.records())

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.optimizer}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _holding.register(self._trainer)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The proxy takes a new dtype or device, and lookups follow its dtype. The rows stay float32 on the host."""

        def conversion() -> torch.nn.Parameter:
            super(HashEmbedding, self)._apply(fn, recurse)  # type: ignore[no-untyped-call]
            return self.proxy_weight

        with self._store.lock:
            self._trainer.proxy.convert(conversion)
        _holding.register(self._trainer)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._trainer.persistent:
            with self._store.lock:
                self._check_contents()
                super()._save_to_state_dict(destination, prefix, keep_vars)
                destination.update({prefix + name: x for name, x in _state_dict.entries_of(self).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        ours = [prefix + name for name in (*_state_dict.NAMES, "proxy_weight")] if self._trainer.persistent else []
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in ours]
        missing = [key for key in ours if key not in state_dict]
        missing_keys += missing
        if self.proxy_weight.is_meta and local_metadata.get("assign_to_params_buffers"):
            self.to_empty(device="cpu")
        if len(missing) == len(ours):
            return
        try:
            if lacking := [key for key in missing if key != prefix + "proxy_weight"]:
                raise ValueError(f"it lacks {lacking}")
            with self._store.lock:
                _state_dict.restore(self, {name: state_dict[prefix + name] for name in _state_dict.NAMES})
        except (TypeError, ValueError) as error:
            error_msgs.append(f"While loading the HashEmbedding {prefix.removesuffix('.')!r}: {error}")


def _bag_starts(keys: torch.Tensor, offsets: torch.Tensor | None) -> np.ndarray:
    """Returns int64 [bags + 1], the offset of each bag and then the end of the last."""
    if keys.ndim != (2 if offsets is None else 1):
        raise ValueError(f"keys must have shape [bags, length], or one dimension with offsets, not {list(keys.shape)}")
    if offsets is None:
        return np.arange(len(keys) + 1) * keys.shape[1]
    starts = np.append(flat_keys("offsets", offsets), len(keys))
    if offsets.ndim != 1 or starts[0] != 0 or (np.diff(starts) < 0).any() or starts.min() < 0:
        raise ValueError(f"offsets must have one dimension, start at 0 and rise to at most the {len(keys)} keys")
    return starts
