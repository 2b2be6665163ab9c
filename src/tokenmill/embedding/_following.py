"""How a table without an optimiser of its own takes the very steps of the torch optimiser that holds it."""

import math
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..kernels.cpu.tables.update import Rule
from ._store import SlotLayout, Step, Store

ParamGroup: TypeAlias = Mapping[str, Any]  # one of an optimiser's `param_groups`

FOLLOWED = "torch."  # starts the name of a followed optimiser's state
TOKEN = "table_token"  # in the optimiser's state for the proxy; it says whose state the table's slots are


def _sgd(group: ParamGroup, step: int, defaults: ParamGroup) -> Step:
    momentum = float(group["momentum"])
    rule = Rule(name="sgd", rate=float(group["lr"]), weight_decay=float(group["weight_decay"]))
    if not momentum:
        return Step(rule=rule, layout=SlotLayout(), dense=rule.weight_decay != 0)
    rule = rule._replace(
        name="momentum",
        first_keep=momentum,
        first_new=1.0 if step == 1 else 1.0 - float(group["dampening"]),
        second_keep=momentum if group["nesterov"] else 1.0,
        second_new=1.0 if group["nesterov"] else 0.0,
        flushes=True,
    )
    return Step(rule=rule, layout=SlotLayout(state="torch.momentum", slots=1), dense=True)


def _adagrad(group: ParamGroup, step: int, defaults: ParamGroup) -> Step:
    rate = float(group["lr"]) / (1 + (step - 1) * group["lr_decay"])
    rule = Rule(name="adagrad", rate=rate, eps=float(group["eps"]), weight_decay=float(group["weight_decay"]))
    layout = SlotLayout(state="torch.adagrad", slots=1, first_slot=float(defaults["initial_accumulator_value"]))
    return Step(rule=rule, layout=layout, dense=rule.weight_decay != 0)


def _sparse_adam(group: ParamGroup, step: int, defaults: ParamGroup) -> Step:
    first, second = map(float, group["betas"])
    rule = Rule(
        name="adam",
        rate=float(group["lr"]) * math.sqrt(1 - second**step) / (1 - first**step),
        first_keep=first,
        first_new=1 - first,
        second_keep=second,
        second_new=1 - second,
        eps=float(group["eps"]),
    )
    return Step(rule=rule, layout=SlotLayout(state="torch.adam", slots=2))


def _adam(group: ParamGroup, step: int, defaults: ParamGroup) -> Step:
    """Adam differs from SparseAdam in adding eps after the bias correction, and in stepping every row."""
    rule, layout, *_ = _sparse_adam(group, step, defaults)
    rule = rule._replace(eps=rule.eps * math.sqrt(1 - rule.second_keep**step), flushes=True)
    if group["decoupled_weight_decay"]:
        rule = rule._replace(shrink=1 - float(group["lr"]) * float(group["weight_decay"]))
    else:
        rule = rule._replace(weight_decay=float(group["weight_decay"]))
    if group["amsgrad"]:
        return Step(rule=rule._replace(name="amsgrad"), layout=SlotLayout(state="torch.amsgrad", slots=3), dense=True)
    return Step(rule=rule, layout=layout, dense=True)


def _rmsprop(group: ParamGroup, step: int, defaults: ParamGroup) -> Step:
    rule = Rule(
        name="centered_rmsprop" if group["centered"] else "torch_rmsprop",
        rate=float(group["lr"]),
        first_keep=float(group["alpha"]),
        first_new=1 - float(group["alpha"]),
        second_keep=float(group["momentum"]),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        flushes=True,
    )
    slots = 3 if group["centered"] else 2 if group["momentum"] else 1
    return Step(rule=rule, layout=SlotLayout(state="torch.rmsprop", slots=slots), dense=True)


# By exact type, since a subclass may do anything.
_STEPS: dict[type, Callable[[ParamGroup, int, ParamGroup], Step]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adagrad: _adagrad,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.SparseAdam: _sparse_adam,
    torch.optim.RMSprop: _rmsprop,
}


def _step_of(optimizer: torch.optim.Optimizer, group: ParamGroup, number: int) -> Step:
    if type(optimizer) not in _STEPS or group.get("differentiable"):
        names = ", ".join(kind.__name__ for kind in _STEPS)
        raise TypeError(
            f"a HashEmbedding cannot follow this {type(optimizer).__name__}, but only torch's {names}, if they are not "
            "differentiable. Give the table an optimiser of its own, such as tokenmill.embedding.Adam()"
        )
    step = _STEPS[type(optimizer)](group, number, optimizer.defaults)
    if step.dense and step.layout.state in ("torch.adam", "torch.amsgrad", "torch.rmsprop") and step.rule.eps <= 0:
        raise ValueError("eps must be above 0, or the rows that have had no gradient would become NaN")
    return step._replace(scale=-1.0 if group.get("maximize") else 1.0)


class SavedSlots(NamedTuple):
    """A table's part of a torch optimiser's `state_dict`."""

    layout: SlotLayout
    steps: int
    keys: np.ndarray | None  # None if the slots were left out, or are another rank's
    slots: np.ndarray | None


class Follower:
    """Follows a torch optimiser.

    The slots lie beside the rows, but they are the optimiser's: a new one starts anew, as for any parameter.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.steps = 0  # that the slots have taken
        self.token: int | None = None  # None if a checkpoint brought the slots, which the next optimiser then takes
        self.loaded: SavedSlots | None = None  # it waits for the next step, since the rows may be loaded after it

    def restored(self, steps: int) -> None:
        """Notes that a checkpoint has set the slots."""
        self.steps = steps
        self.token = None
        self.loaded = None

    def expect(self, saved: SavedSlots) -> int:
        """Returns the token for the optimiser that has loaded `saved`."""
        self.loaded = saved
        self.token = secrets.randbits(62)
        return self.token

    def saved(self, with_slots: bool) -> SavedSlots:
        if self.loaded:
            return self.loaded
        keys, slots = self._store.read_slots() if with_slots else (None, None)
        return SavedSlots(layout=self._store.layout, steps=self.steps, keys=keys, slots=slots)

    def apply_loaded(self) -> None:
        """Puts the slots that an optimiser has loaded beside their rows."""
        if (loaded := self.loaded) is None:
            return
        if loaded.keys is not None and loaded.slots is not None:
            self._store.restart_slots(loaded.layout)
            self._store.write_slots(loaded.keys, loaded.slots)
        elif (loaded.layout, loaded.steps) != (self._store.layout, self.steps):
            raise RuntimeError(
                "the optimiser's state_dict lacks this rank's state of a HashEmbedding. Load the one that this rank "
                "saved, or give tokenmill.embedding.load the checkpoint of the same step"
            )
        self.steps = loaded.steps
        self.loaded = None

    def plan(self, optimizer: torch.optim.Optimizer, group: ParamGroup, proxy: torch.Tensor) -> Step:
        """Returns the next step, and makes the slots ready for it."""
        layout = _step_of(optimizer, group, 1).layout
        if layout.slots:
            self._claim_slots(optimizer.state[proxy], layout)
        return _step_of(optimizer, group, self.steps + 1)

    def _claim_slots(self, state: dict[str, Any], layout: SlotLayout) -> None:
        is_restored = self.token is None and self.steps > 0
        if TOKEN in state and state[TOKEN] == self.token:
            self.apply_loaded()
        elif TOKEN in state and not is_restored and self.token is not None:
            raise RuntimeError(
                "two optimisers with state take turns on one HashEmbedding, which has room for one's. "
                "Leave its proxy_weight out of one of them, or give the table an optimiser of its own"
            )
        else:
            if not (is_restored and layout[:2] == self._store.layout[:2]):
                self._store.restart_slots(layout)
                self.steps = 0
            self.loaded = None
            state[TOKEN] = self.token = secrets.randbits(62)
            state.setdefault("step", torch.zeros((), device="cpu"))  # torch's optimisers look for it as they load
        if layout[:2] != self._store.layout[:2]:
            raise RuntimeError("the optimiser's settings have changed so that a HashEmbedding would need other state")
