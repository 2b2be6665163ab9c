"""The table that a model holds."""

import functools
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch.autograd import Variable

from ..ops._checks import FLOATS, check, check_choice, number
from ..parallel import Link
from ._batch import Distinct, Expand, PoolBags, distinct
from ._checks import INT64, flat_keys, integer, of_kind
from ._initializers import Initializer, Uniform
from ._optimizers import Optimizer
from ._shards import Delivery, owners
from ._store import Store


@dataclass(frozen=True)
class Admission:
    """A key gets a row once it has occurred `count` times in training; repeats within a batch each count.

    Until then it reads as the row of `default_key`, or as `default_value`, and its gradients are dropped. Give one.
    """

    count: int
    default_key: int | None = None
    default_value: float | None = None

    def __post_init__(self) -> None:
        integer("count", self.count, range(2**62))
        if (self.default_key is None) == (self.default_value is None):
            raise ValueError("give exactly one of default_key and default_value")
        if self.default_key is None:
            number("default_value", self.default_value)
        else:
            integer("default_key", self.default_key, INT64)


class _Lookup(NamedTuple):
    """What the rank that owns some keys remembers of a lookup."""

    keys: np.ndarray
    without_row: np.ndarray
    delivery: Delivery | None


class _Gradients(list[tuple[_Lookup, torch.Tensor]]):
    """Of one backward pass. Only its callback holds them, so they go with a pass that fails."""


def _backward_pass() -> int:
    """Its number, or -1 outside one."""
    return torch._C._current_graph_task_id()


class _Trained(torch.autograd.Function):
    """Hands the gradient of looked-up vectors to their table."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, table: "HashEmbedding", batch: Distinct) -> torch.Tensor:
        repeated = _backward_pass() >= 0  # by activation checkpointing, after the keys have been counted
        vectors, context.lookup = table._vectors(batch.keys, None if repeated else np.diff(batch.starts))
        context.table = table
        return vectors

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        context.table._collect(context.lookup, gradient.detach().contiguous())
        return None, None, None


class HashEmbedding(torch.nn.Module):
    """Float32 rows of `dim` values for any int64 keys, in host memory. It has no parameters, and no `state_dict`.

    In `train()` mode a lookup adds the keys that are new, and each backward pass is one step of `optimizer` on the rows
    that it reached. In `eval()` mode, or without an optimizer, nothing changes.

    missing_value: what a key without a row reads as; 1 by default. With `admission`, its default applies instead.
    padding_key, completion_key: fillers, which are never updated and are left out of bags. Otherwise they are ordinary.
    frozen_keys: further keys that are never updated.
    steps_to_live: a key is forgotten once more than so many steps have passed since training last met it.
    group: a `torch.distributed` process group that takes CPU tensors. Each of its ranks then holds a share of the keys,
        and all must make the same lookups and backward passes, with keys of their own.
    average_gradients: whether the ranks' gradients are averaged, as by `DistributedDataParallel`, or summed.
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
    ) -> None:
        super().__init__()
        of_kind("initializer", initializer, Initializer, "Uniform()")
        if optimizer is not None:
            of_kind("optimizer", optimizer, Optimizer, "Adam()")
        if admission is not None:
            of_kind("admission", admission, Admission, "Admission(3, default_value=0)")
            if missing_value is not None:
                raise ValueError("missing_value does not combine with admission, which has a default of its own")
            missing_value = admission.default_value
        self._missing = 1.0 if missing_value is None else number("missing_value", missing_value)
        self._default_key, self._optimizer = admission.default_key if admission else None, optimizer
        fillers = {"padding_key": padding_key, "completion_key": completion_key}
        self._fillers = np.array(
            [integer(name, key, INT64) for name, key in fillers.items() if key is not None], np.int64
        )
        self._frozen = np.array(
            [*self._fillers, *(integer("frozen_keys", key, INT64) for key in frozen_keys)], np.int64
        )
        self._group, self._link = group, None if group is None else Link.over("group", group)
        self._scale = 1 / self._link.ranks if self._link and average_gradients else 1.0
        slots, first_slot = (optimizer._slots, optimizer._first_slot) if optimizer else (0, 0.0)
        lifetime = None if steps_to_live is None else integer("steps_to_live", steps_to_live)
        self._store = Store(
            integer("dim", dim), slots, first_slot, initializer, int(admission.count) if admission else 0, lifetime
        )
        self._lock, self._pending = threading.RLock(), weakref.WeakValueDictionary[int, _Gradients]()
        self._learns = True
        self._keep_default()

    @property
    def dim(self) -> int:
        return self._store.width

    @property
    def step(self) -> int:
        """How many updates there have been."""
        return self._store.step

    @property
    def optimizer(self) -> Optimizer | None:
        """Assign one with the same kind of state to change its settings, such as the learning rate."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        of_kind("optimizer", optimizer, Optimizer, "Adam()")
        if self._optimizer is None or optimizer._state != self._optimizer._state:
            raise ValueError(f"the table holds the state of {self._optimizer}, so it cannot take {optimizer}")
        self._optimizer, self._store.first_slot = optimizer, optimizer._first_slot

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes the table in any mode. A parent module's call does not reach here, since it looks for parameters."""
        self._learns = requires_grad
        return self

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        """[..., dim] on the device of `keys` [...], which are int64 or int32."""
        batch = distinct(flat_keys("keys", keys))
        return Expand.apply(self._look_up(batch), batch, keys.shape).to(keys.device)  # type: ignore[no-any-return, no-untyped-call]

    def bags(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        *,
        mode: Literal["sum", "mean"] = "mean",
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[bags, dim], as from `nn.EmbeddingBag`. A bag with no keys but fillers gives zeros.

        keys: [bags, length] or, with `offsets` [bags] that say where each bag starts, [any].
        weights: in the shape of `keys`, for a sum. They may need gradients.
        """
        flat, starts = flat_keys("keys", keys), _bag_starts(keys, offsets)
        check_choice("mode", mode, ["sum", "mean"])
        if weights is not None:
            check("weights", weights, FLOATS, keys.shape)
            if mode != "sum":
                raise ValueError("weights need mode='sum'")
            weights = weights.to("cpu", torch.float32).contiguous().view(-1)
        if mode == "mean" or len(self._fillers):
            counted = ~np.isin(flat, self._fillers)
            sizes = (
                np.diff(np.append(0, counted.cumsum())[starts]).clip(1) if mode == "mean" else np.ones(len(starts) - 1)
            )
            shares = torch.from_numpy((counted / sizes.repeat(np.diff(starts))).astype(np.float32))
            weights = shares if weights is None else weights * shares
        batch = distinct(flat)
        return PoolBags.apply(self._look_up(batch), weights, batch, starts).to(keys.device)  # type: ignore[no-any-return, no-untyped-call]

    def _look_up(self, batch: Distinct) -> torch.Tensor:
        if not (self.training and self._learns) or self._optimizer is None:
            return self._vectors(batch.keys, None)[0]
        anchor = torch.empty(0, device="cpu", requires_grad=True)  # so that autograd comes by
        return _Trained.apply(anchor, self, batch)  # type: ignore[no-any-return, no-untyped-call]

    def _vectors(self, keys: np.ndarray, counts: np.ndarray | None) -> tuple[torch.Tensor, _Lookup]:
        """For keys that all differ. With `counts`, they are added and counted."""
        delivery = Delivery(self._link, keys) if self._link else None
        own = keys
        if delivery:
            own, counts = delivery.arrived.keys, None if counts is None else delivery.add_counts(counts)
        default = None if self._default_key is None else self._default_row(self._default_key)
        with self._lock:
            rows = self._store.look_up(own, counts)
            vectors = self._store.read(rows, self._missing)
        if default is not None:
            vectors.numpy()[rows < 0] = default.numpy()
        return (delivery.answer(vectors) if delivery else vectors), _Lookup(own, rows < 0, delivery)

    def _default_row(self, key: int) -> torch.Tensor:
        with self._lock:
            row = self._store.read(self._store.look_up(np.array([key], np.int64), None))
        if self._link:  # it is zero on all ranks but its owner
            self._link.sum(row)
        return row

    def _owns(self, keys: np.ndarray) -> np.ndarray:
        return owners(keys, self._link.ranks) == self._link.rank if self._link else np.ones(len(keys), bool)

    def _keep_default(self) -> None:
        if self._default_key is not None and self._owns(np.array([self._default_key], np.int64))[0]:
            self._store.pin(self._default_key)

    def _collect(self, lookup: _Lookup, gradient: torch.Tensor) -> None:
        """A table that a model uses twice still takes one step, at the end of the backward pass."""
        if (gradients := self._pending.get(_backward_pass())) is None:
            self._pending[_backward_pass()] = gradients = _Gradients()
            Variable._execution_engine.queue_callback(functools.partial(self._update, gradients))
        gradients.append((lookup, gradient))

    def _update(self, gradients: _Gradients) -> None:
        parts = [lookup.delivery.add_rows(rows) if lookup.delivery else rows for lookup, rows in gradients]
        for (lookup, _), part in zip(gradients, parts, strict=True):
            part.numpy()[lookup.without_row] = 0  # a later lookup may have admitted these
        keys, rows = gradients[0][0].keys, parts[0]
        if len(parts) > 1:
            batch = distinct(np.concatenate([lookup.keys for lookup, _ in gradients]))
            keys, rows = batch.keys, batch.sum(torch.cat(parts))
        with self._lock:
            assert self._optimizer is not None
            self._store.update(keys, rows, self._scale, self._optimizer._rule(self.step + 1), self._frozen)

    def evict(self, steps_to_live: int) -> int:
        """Forgets the keys that training has not met for more than so many steps. Returns how many rows went here."""
        with self._lock:
            self._store.sweep()
            return self._store.evict(integer("steps_to_live", steps_to_live))

    def assign(self, keys: torch.Tensor, rows: torch.Tensor) -> None:
        """Sets the `rows` [keys, dim] of different `keys`, with new optimiser state. A rank takes only its own."""
        flat = flat_keys("keys", keys)
        check("rows", rows, FLOATS, (*keys.shape, self.dim))
        if len(distinct(flat).keys) < len(flat):
            raise ValueError("keys must all differ")
        with self._lock:
            own = self._owns(flat)
            self._store.assign(flat[own], rows.float().numpy(force=True).reshape(-1, self.dim)[own])

    def _admitted(self) -> np.ndarray:
        parts = [records[records["row"] >= 0] for records in self._store.records()]
        return np.concatenate([self._store.directory.entries[:0], *parts])

    def items(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of (the admitted keys that this rank holds, in rising order; their rows)."""
        with self._lock:
            records = self._admitted()
            order = records["key"].argsort()
            return torch.from_numpy(records["key"][order]), self._store.read(records["row"][order])

    def count(self) -> int:
        """Of the admitted keys that this rank holds. It goes through them all."""
        with self._lock:
            return sum(int((records["row"] >= 0).sum()) for records in self._store.records())

    def extra_repr(self) -> str:
        return f"{self.dim}, {self._optimizer}"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a HashEmbedding cannot be copied or pickled; use tokenmill.embedding.save and load")


def _bag_starts(keys: torch.Tensor, offsets: torch.Tensor | None) -> np.ndarray:
    """With the end of the last."""
    if keys.ndim != (2 if offsets is None else 1):
        raise ValueError(f"keys must have shape [bags, length], or one dimension with offsets, not {list(keys.shape)}")
    if offsets is None:
        return np.arange(len(keys) + 1) * keys.shape[1]
    starts = np.append(flat_keys("offsets", offsets), len(keys))
    if offsets.ndim != 1 or starts[0] != 0 or (np.diff(starts) < 0).any() or starts.min() < 0:
        raise ValueError(f"offsets must have one dimension, start at 0 and rise to at most the {len(keys)} keys")
    return starts
