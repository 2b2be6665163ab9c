"""From the gradients of a table's lookups to its updates.

A backward pass collects the gradients of all lookups, and hands them over at its end. If a torch optimiser holds the
table's proxy, they are added to the proxy's `grad`, and the rows move at that optimiser's step. Otherwise they move
there and then.
"""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.autograd import Variable

from ..parallel import Communicator
from ._eager import eager
from ._following import Follower, ParamGroup
from ._gradient import Gradient
from ._optimizers import FTRL, Optimizer
from ._proxy import Proxy
from ._shards import KeyExchange, is_own
from ._store import Step, Store

FIRST_LR = "embedding_first_lr"  # in a param group with a proxy: its learning rate before any scheduler changed it
scaled_passes = collections.deque[int](maxlen=256)  # the latest backward passes from a loss that a GradScaler scaled


def graph_task_id() -> int:
    """Returns the number of the backward pass that is running, or -1 outside one."""
    return torch._C._current_graph_task_id()


class Lookup(NamedTuple):
    """What the rank that owns some keys remembers of a lookup."""

    keys: np.ndarray
    without_row: np.ndarray
    exchange: KeyExchange | None
    in_evaluation: bool = False


class OptimizerHooks(Protocol):
    """The hooks of a torch optimiser that holds a table."""

    takes_sparse: bool  # it is meant for the gradients of nn.Embedding(sparse=True)

    def run_last(self) -> None: ...


class BackwardPass:
    """The gradients of one backward pass. Only autograd's callback holds it, so it goes with a pass that fails."""

    def __init__(self, proxy: Proxy) -> None:
        self.number = graph_task_id()
        self.parts: list[tuple[Lookup, torch.Tensor]] = []
        self._proxy = proxy
        self._earlier = earlier = proxy.pop_grad()
        zeros = proxy.parameter.grad = torch.zeros_like(proxy.parameter)

        def keep_earlier() -> None:
            if proxy.parameter.grad is zeros:
                proxy.set_grad(earlier)

        self._if_failed = weakref.finalize(self, keep_earlier)

    def close(self) -> torch.Tensor | None:
        """Puts the earlier passes' gradient back on the proxy, and returns what autograd had left there."""
        self._if_failed.detach()
        left = self._proxy.pop_grad()
        self._proxy.set_grad(self._earlier)
        return left


class Trainer:
    """Collects a table's gradients, and applies them through its own optimiser or the torch one that holds it."""

    def __init__(
        self,
        store: Store,
        optimizer: Optimizer | None,
        communicator: Communicator | None,
        *,
        average: bool,
        persistent: bool,
    ) -> None:
        self.store = store
        self.optimizer = optimizer
        self.communicator = communicator
        self.proxy = Proxy(store.dim, sharded=communicator is not None)
        self.follower = Follower(store)
        self.frozen = np.empty(0, np.int64)
        self.scheduled_by_hand = False  # the user assigns the table's optimiser, so no scheduler is followed on top
        self.persistent = persistent
        self._scale = 1 / communicator.ranks if communicator and average else 1.0
        self._start()

    def _start(self) -> None:
        self.is_held = False  # it stays so when the optimiser is gone, or the garbage collector would decide
        self.holders = weakref.WeakSet[OptimizerHooks]()
        self._passes = weakref.WeakValueDictionary[int, BackwardPass]()  # by number
        self._recomputing = weakref.WeakValueDictionary[int, BackwardPass]()  # by thread
        self._lacks_rows = False
        self.skip_reason: str | None = None  # why the latest lookup was kept from autograd, if the user may not know

    def __getstate__(self) -> dict[str, Any]:
        passing = "is_held", "holders", "_passes", "_recomputing", "_lacks_rows", "skip_reason"
        return {name: value for name, value in vars(self).items() if name not in passing}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def current_pass(self) -> BackwardPass:
        if (current := self._recomputing.get(threading.get_ident()) or self._passes.get(graph_task_id())) is None:
            with self.store.lock:
                self._passes[graph_task_id()] = current = BackwardPass(self.proxy)
            # The first callback only queues the second, which so runs after that of DistributedDataParallel.
            queue = Variable._execution_engine.queue_callback
            queue(functools.partial(queue, functools.partial(self._finish, [current])))
            for holder in self.holders:
                holder.run_last()
        return current

    def note_recomputation(self) -> "weakref.ref[BackwardPass]":
        """Makes the nested backward passes of reentrant checkpointing count as the user's own."""
        self._recomputing[threading.get_ident()] = current = self.current_pass()
        return weakref.ref(current)

    @eager
    def _finish(self, only: list[BackwardPass]) -> None:
        current = only.pop()
        for passes in (self._passes, self._recomputing):  # a traceback may keep it alive
            for key in [key for key, value in passes.items() if value is current]:
                del passes[key]
        with self.store.lock:
            left = current.close()
        if self.is_held:
            self.proxy.refuse_foreign(left)
        if not current.parts:
            return
        with torch.no_grad():
            gradient = self._hooked(Gradient.sum([self._own_share(*part) for part in current.parts]))
            if self.is_held:
                self._accumulate(gradient, current)
            else:
                self._update_now(gradient, current)

    def _own_share(self, lookup: Lookup, rows: torch.Tensor) -> Gradient:
        """Returns the gradient of this rank's keys. What no row will take is zeroed, so that it counts in no norm."""
        rows = lookup.exchange.reduce_rows(rows) if lookup.exchange else rows
        rows.numpy()[lookup.without_row] = 0  # a later lookup may have admitted these
        if len(self.frozen):
            rows.numpy()[np.isin(lookup.keys, self.frozen)] = 0
        return Gradient(keys=lookup.keys, rows=rows)

    def _hooked(self, gradient: Gradient) -> Gradient:
        """Runs the hooks of `proxy_weight.register_hook`, which autograd has shown only zeros."""
        for hook in list((self.proxy.parameter._backward_hooks or {}).values()):
            if (rows := hook(gradient.rows)) is not None:
                if self.communicator or rows.shape != gradient.rows.shape:
                    raise RuntimeError("a hook may not replace a sharded HashEmbedding's gradient, nor reshape any")
                gradient = Gradient(keys=gradient.keys, rows=rows.to("cpu", torch.float32).contiguous())
        return gradient

    def _accumulate(self, gradient: Gradient, current: BackwardPass) -> None:
        if self.communicator:  # each rank gets the whole gradient, so that all clip alike and skip the same steps
            counts = self.communicator.gather(torch.tensor([len(gradient.keys)], device="cpu")).tolist()
            keys = self.communicator.gather(torch.from_numpy(gradient.keys), counts).numpy()
            gradient = Gradient(keys=keys, rows=self.communicator.gather(gradient.rows.mul_(self._scale), counts))
        with self.store.lock:
            earlier = self.proxy.gradient()
            adds = earlier is not None and len(earlier.keys) > 0
            is_lazy = self.optimizer is not None or all(holder.takes_sparse for holder in self.holders)
            self.proxy.show(Gradient.sum([earlier, gradient]) if earlier and adds else gradient, not is_lazy)
            self._lacks_rows = (adds and self._lacks_rows) or any(self._is_lost(part) for part, _ in current.parts)

    def _is_lost(self, lookup: Lookup) -> bool:
        """Returns whether a key had no row only because the table was in evaluation mode."""
        if not lookup.in_evaluation or self.store.admission > 1:
            return False
        return not np.isin(lookup.keys[lookup.without_row], self.frozen).all()

    def _update_now(self, gradient: Gradient, current: BackwardPass) -> None:
        assert self.optimizer is not None
        if current.number in scaled_passes:
            raise RuntimeError(
                "a GradScaler scaled this loss, but cannot unscale a HashEmbedding that no torch optimiser holds. "
                "Give the optimiser the table's parameters too"
            )
        non_finite = torch.tensor([not gradient.is_finite()], dtype=torch.int64, device="cpu")
        if self.communicator:
            self.communicator.sum(non_finite)
        _refuse_unless(not non_finite.item())
        with self.store.lock:
            self._update(gradient, self._own_step(self.optimizer)._replace(scale=self._scale))

    def _own_step(self, optimizer: Optimizer) -> Step:
        return Step(rule=optimizer._rule(self.store.step + 1), layout=optimizer._layout)

    def _update(self, gradient: Gradient, step: Step) -> None:
        self.store.update(gradient.keys, gradient.rows, step, self.frozen)
        self.proxy.stamp(self.store.step)

    def plan_step(self, optimizer: torch.optim.Optimizer, group: ParamGroup) -> Callable[[], None] | None:
        """Checks all that could refuse a step of the torch `optimizer`, and returns what takes it, if there is one."""
        with self.store.lock:
            self.proxy.check_copies()
            if (gradient := self.proxy.gradient()) is None:
                if self.skip_reason and self.proxy.parameter.requires_grad:
                    raise RuntimeError(f"a HashEmbedding has no gradient for this step, since {self.skip_reason}")
                return None
            if graph_task_id() >= 0:
                raise RuntimeError("an optimiser that holds a HashEmbedding cannot step inside a backward pass")
            # A GradScaler leaves both skipping and unscaling to a fused optimiser, through these attributes.
            if getattr(optimizer, "found_inf", None):
                return None
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                gradient.rows.div_(float(scale))
            self.proxy.check_stamp()
            _refuse_unless(gradient.is_finite())
            if self._lacks_rows and len(gradient.keys):
                raise RuntimeError(
                    "a HashEmbedding makes no rows in eval() mode, so new keys cannot learn; call train()"
                )
            if self.optimizer is None:
                step = self.follower.plan(optimizer, group, self.proxy.parameter)
            elif (scheduled := self._scheduled(self.optimizer, group)) is not None:
                step = self._own_step(scheduled)
            else:
                return None
        return functools.partial(self._take_step, gradient, step)

    def _scheduled(self, own: Optimizer, group: ParamGroup) -> Optimizer | None:
        """Returns `own`, with its rate changed by the same factor as the group's. FTRL has no step of rate 0."""
        first = group.get(FIRST_LR)
        rate = group.get("lr")
        if self.scheduled_by_hand or first is None or rate is None or float(rate) == first:
            return own
        if not first:
            raise ValueError("a HashEmbedding's own optimiser cannot follow a schedule that starts from lr=0")
        rate = own.lr * float(rate) / first
        return None if isinstance(own, FTRL) and not rate else dataclasses.replace(own, lr=rate)

    def _take_step(self, gradient: Gradient, step: Step) -> None:
        if self.communicator:
            own = is_own(gradient.keys, self.communicator)
            gradient = Gradient(keys=gradient.keys[own], rows=torch.from_numpy(gradient.rows.numpy()[own]))
        with self.store.lock:
            self._update(gradient, step)
            if self.optimizer is None and step.layout.slots:
                self.follower.steps += 1


def _refuse_unless(is_finite: bool) -> None:
    if not is_finite:
        raise FloatingPointError("the gradient of a HashEmbedding holds NaN or overflows, so its rows were not updated")
