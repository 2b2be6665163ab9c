"""Connects tables to the torch optimisers that hold their proxies.

A table must know before its first backward pass whether an optimiser holds it, and torch has no hook for that. So
importing this module wraps the two methods through which an optimiser gets parameters, and `GradScaler.scale`. The
wrappers only observe. Optimisers that hold a proxy get ordinary hooks, and all others are left as they are.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from ._batch import unique_keys
from ._checks import flat_keys
from ._eager import eager
from ._following import TOKEN, SavedSlots
from ._shards import rank_metadata
from ._store import SlotLayout
from ._training import FIRST_LR, Trainer, graph_task_id, scaled_passes

_Value = TypeVar("_Value")
_trainers = weakref.WeakValueDictionary[int, Trainer]()  # by the id of their proxy
_optimizers = weakref.WeakValueDictionary[int, Optimizer]()  # by id
_hooks = weakref.WeakKeyDictionary[Optimizer, "_Hooks"]()


def _alive(objects: weakref.WeakValueDictionary[int, _Value]) -> list[_Value]:
    """Returns the values. Unlike iterating, this is safe while other threads add some."""
    return [value for reference in objects.valuerefs() if (value := reference()) is not None]


def register(trainer: Trainer) -> None:
    """Makes a table known, by its present proxy. An optimiser that was unpickled before it may hold that already."""
    _trainers[id(trainer.proxy.parameter)] = trainer
    for optimizer in _alive(_optimizers):
        _connect(optimizer)


def _held(optimizer: Optimizer) -> Iterator[tuple[int, dict[str, Any], Trainer]]:
    """Yields (index among the optimiser's parameters, param group, trainer) for each proxy that it holds."""
    parameters = ((group, parameter) for group in optimizer.param_groups for parameter in group["params"])
    for number, (group, parameter) in enumerate(parameters):
        if (trainer := _trainers.get(id(parameter))) and trainer.proxy.parameter is parameter:
            yield number, group, trainer


def _connect(optimizer: Optimizer) -> None:
    for _, group, trainer in _held(optimizer):
        if optimizer not in _hooks:
            _hooks[optimizer] = _Hooks(optimizer)
        trainer.is_held = True
        trainer.proxy.set_serving(False)
        trainer.holders.add(_hooks[optimizer])
        if trainer.optimizer and (rate := group.get("initial_lr", group.get("lr"))) is not None:
            group.setdefault(FIRST_LR, float(rate))


class _Hooks:
    """The hooks of one optimiser."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.takes_sparse = isinstance(optimizer, torch.optim.SparseAdam)
        self._popped_grads: list[tuple[Trainer, torch.Tensor]] = []
        self._loading: list[tuple[Trainer, SavedSlots]] = []
        self._handle = optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_state_dict_post_hook(self._add_slots)
        optimizer.register_load_state_dict_pre_hook(self._take_slots)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def run_last(self) -> None:
        """Keeps the update behind the user's own hooks, which may clip the gradient."""
        if hooks := self._handle.hooks_dict_ref():
            hooks.move_to_end(self._handle.id)

    @eager
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        self._popped_grads.clear()  # left by a step that failed
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._step_tables(optimizer)
            return None

        def with_tables() -> Any:
            self._restore_grads()
            loss = closure()
            self._step_tables(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": with_tables}
        return (args[0], with_tables, *args[2:]), kwargs

    @eager
    def _step_tables(self, optimizer: Optimizer) -> None:
        """Updates the rows, and takes the gradients off the proxies so that the optimiser itself skips those."""
        held = list(_held(optimizer))
        with torch.no_grad():
            updates = [trainer.plan_step(optimizer, group) for _, group, trainer in held]
            for update in filter(None, updates):
                update()
        for _, _, trainer in held:
            if (grad := trainer.proxy.pop_grad()) is not None:
                self._popped_grads.append((trainer, grad))

    def _restore_grads(self) -> None:
        while self._popped_grads:
            trainer, grad = self._popped_grads.pop()
            trainer.proxy.set_grad(grad)

    @eager
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._restore_grads()

    def _add_slots(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        for number, _, trainer in _held(optimizer):
            state = dict(state_dict["state"].get(number, {}))
            if (token := state.pop(TOKEN, None)) is None:
                continue
            if trainer.follower.token not in (token, None):  # another optimiser has taken the slots
                del state_dict["state"][number]
                continue
            with trainer.store.lock:
                saved = trainer.follower.saved(with_slots=trainer.persistent)
            state["table"] = saved.layout._asdict() | rank_metadata(trainer.communicator) | {"steps": saved.steps}
            state["step"] = torch.tensor(float(saved.steps), device="cpu")
            if saved.keys is not None:
                state["table_keys"] = torch.from_numpy(saved.keys)
                state["table_slots"] = torch.from_numpy(saved.slots)
            state_dict["state"][number] = state

    def _take_slots(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        """Keeps the tables' tensors from torch, which would cast keys and slots to the proxy's dtype."""
        self._loading = []
        sizes = [
            [len(group["params"]) for group in one] for one in (optimizer.param_groups, state_dict["param_groups"])
        ]
        if sizes[0] != sizes[1]:
            return None  # torch refuses it
        labels = [label for group in state_dict["param_groups"] for label in group["params"]]
        states = dict(state_dict["state"])
        for number, _, trainer in _held(optimizer):
            state = states.get(labels[number], {})
            if trainer.optimizer is not None:
                if "table" in state:
                    raise ValueError("the optimiser's state_dict is for a HashEmbedding with no optimiser of its own")
                continue
            if "table" in state:
                self._loading.append((trainer, _saved_slots(state, trainer)))
                states[labels[number]] = {name: value for name, value in state.items() if not name.startswith("table")}
            elif any(torch.is_tensor(x) and x.numel() > trainer.proxy.parameter.numel() for x in state.values()):
                raise ValueError(
                    "the optimiser's state_dict holds a dense parameter's state in a HashEmbedding's place"
                )
        return state_dict | {"state": states}

    def _after_load(self, optimizer: Optimizer) -> None:
        while self._loading:
            trainer, saved = self._loading.pop()
            with trainer.store.lock:
                optimizer.state[trainer.proxy.parameter][TOKEN] = trainer.follower.expect(saved)


def _saved_slots(state: dict[str, Any], trainer: Trainer) -> SavedSlots:
    metadata = state["table"]
    layout = SlotLayout(*(metadata[name] for name in SlotLayout._fields))
    has_own_keys = metadata["ranks"] == 1 or rank_metadata(trainer.communicator).items() <= metadata.items()
    if "table_keys" not in state or not has_own_keys:
        return SavedSlots(layout=layout, steps=metadata["steps"], keys=None, slots=None)
    keys = flat_keys("table_keys", state["table_keys"])
    slots = state["table_slots"].float().numpy(force=True)
    if slots.shape != (len(keys), layout.slots * trainer.store.dim) or len(unique_keys(keys).keys) < len(keys):
        raise ValueError(f"the optimiser's state_dict does not fit a HashEmbedding of dim {trainer.store.dim}")
    return SavedSlots(layout=layout, steps=metadata["steps"], keys=keys, slots=slots)


def _observe(owner: type, name: str, observer: Callable[[Any, Any], None]) -> None:
    """Calls `observer(instance, result)` after each call of a method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        observer(self, result)
        return result

    setattr(owner, name, observed)


@eager
def _got_parameters(optimizer: Optimizer, result: None) -> None:
    if hasattr(optimizer, "param_groups") and hasattr(optimizer, "_optimizer_step_pre_hooks"):
        _optimizers[id(optimizer)] = optimizer
        if _trainers:  # else each new group would cost a program without tables a pass over all parameters
            _connect(optimizer)


@eager
def _mark_scaled(losses: Any) -> None:
    if any(trainer.optimizer and not trainer.is_held for trainer in _alive(_trainers)):
        for loss in losses if isinstance(losses, list | tuple) else [losses]:
            if isinstance(loss, torch.Tensor) and loss.requires_grad:
                loss.register_hook(lambda gradient: scaled_passes.append(graph_task_id()))


_observe(Optimizer, "add_param_group", _got_parameters)
_observe(Optimizer, "__setstate__", _got_parameters)
_observe(torch.amp.GradScaler, "scale", lambda scaler, losses: _mark_scaled(losses) if scaler.is_enabled() else None)
