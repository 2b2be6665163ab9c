"""One engine on several ranks. Unless they are data parallel, rank 0 schedules, and the others repeat its steps."""

import contextlib
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch

from .. import __version__, runtime
from ..layers import MoESpec, Placement
from ..models import Decoder, Model
from ..parallel import ExpertParallelism, GroupCoordinator, Launch, RanksLost, Shard
from ..parallel.dispatcher import Dispatcher
from ..runtime.devices import is_gpu
from .config import EngineConfig
from .messages import Message, blank_message, decode_message, encode_message

_OWN_CHOICE = ("threads", "device", "chat_template", "mmproj")  # options that may differ between ranks


def check_split(model: Model, name: str, options: EngineConfig, *, is_draft: bool = False) -> None:
    """From the config alone."""
    if options.tensor_parallel == options.expert_parallel == 1:
        return
    if not isinstance(model, Decoder):
        raise ValueError(f"{name} runs through transformers, so it cannot be split over ranks")
    specs = [spec for layer in model.specs for spec in layer if spec is not None]
    ranks = options.ranks
    if options.tensor_parallel > 1:
        for count, what in [(model.vocab_size, "tokens"), *(spec.divisible for spec in specs)]:
            if count < ranks:
                raise ValueError(f"tensor_parallel is {ranks}, but {name} has only {count} {what}")
    if options.expert_parallel == 1:
        return
    counts = {spec.experts.count for spec in specs if isinstance(spec, MoESpec)}
    if not counts and not is_draft:
        raise ValueError(f"expert_parallel is {ranks}, but {name} has no experts")
    for count in counts:
        if not ranks <= count + options.redundant_experts <= count * ranks:
            raise ValueError(
                f"with expert_parallel {ranks} and the {count} experts of {name}, redundant_experts must be from "
                f"{max(ranks - count, 0)} to {count * (ranks - 1)}, not {options.redundant_experts}"
            )


class Ranks:
    def __init__(self, launch: Launch, name: str, options: EngineConfig, device: torch.device, config: object) -> None:
        """Returns once all have met. The ranks that this starts end with it."""
        try:
            store = launch.meet(f"{__package__}.follower", {"model": name, "options": options.to_json()})
            if not is_gpu(device):
                launch.take_cores()
            self.coordinator = coordinator = GroupCoordinator(launch, store, device)
        except BaseException:
            launch.stop_children()
            raise
        self.communicator = coordinator.communicator
        self._executors = list[Callable[[Message], None]]()
        self._numbers = itertools.count()
        self.dismiss = weakref.finalize(self, coordinator.dismiss)
        # The host reads the routing, and under data parallelism the number of rows that arrive varies too.
        self.can_record = options.expert_parallel == 1 or not (is_gpu(device) or options.data_parallel > 1)
        self._options = options
        self.share_steps = options.is_divided
        self.expert_parallelism = None
        if options.expert_parallel > 1:
            self.expert_parallelism = ExpertParallelism(
                self.communicator, options.redundant_experts, options.rebalance_tokens
            )
            if options.data_parallel > 1:
                self.expert_parallelism.dispatcher = Dispatcher(self.communicator)
        # Ranks route tokens each for itself, so they must round alike.
        facts = {name: value for name, value in options.to_json().items() if name not in _OWN_CHOICE}
        facts |= {"tokenmill's version": __version__, "config.json": config, "the kind of device": device.type}
        facts["the instruction set (see TOKENMILL_ISA)"] = is_gpu(device) or runtime.settings().target.name
        first, *others = coordinator.control.all_gather_object(facts)
        for rank, theirs in enumerate(others, 1):
            if differing := [fact for fact in first if theirs.get(fact) != first[fact]]:
                self.dismiss()
                raise ValueError(f"ranks 0 and {rank} differ in {differing[0]}")

    def place(self, placement: Placement) -> Placement:
        whole = self._options.tensor_parallel == 1
        shard = placement.shard if whole else Shard(self.communicator.rank, self.communicator.ranks, self.communicator)
        return placement._replace(shard=shard, expert_parallelism=self.expert_parallelism)

    def enrol(self, obey: Callable[[Message], None]) -> int:
        """Returns the executor's number, which is the same on all ranks."""
        if self.coordinator.rank:  # rank 0 keeps none, since a cycle would delay the others' end
            self._executors.append(obey)
        return next(self._numbers)

    @contextlib.contextmanager
    def carrying_out(self, executor: int, message: Message) -> Iterator[None]:
        """Surrounds work that all ranks do together. On rank 0, it first sends the others the message."""
        with self.coordinator.in_step():
            if self.coordinator.rank == 0:
                self.coordinator.control.broadcast(encode_message(executor, message))
            yield

    def broadcast_arrays(self, arrays: Sequence[np.ndarray]) -> None:
        """Overwrites arrays of any types with rank 0's, in one message."""
        packed = np.concatenate([array.ravel().view(np.uint8) for array in arrays])
        self.coordinator.control.broadcast(torch.from_numpy(packed))
        for array, part in zip(arrays, np.split(packed, np.cumsum([a.nbytes for a in arrays])), strict=False):
            array[...] = part.view(array.dtype).reshape(array.shape)

    def _obey(self) -> None:
        self.coordinator.control.broadcast(words := blank_message())
        executor, message = decode_message(words)
        self._executors[executor](message)

    def follow(self, work: Callable[[], None] | None = None) -> NoReturn:
        """Obeys, or repeats other `work`, until rank 0 ends. Then it ends the process, since Gloo would hang."""
        try:
            while True:
                (work or self._obey)()
        except RanksLost as error:
            started_by_us = self.coordinator.launch.folder is not None  # then rank 0 reports it
            if not self.coordinator.dismissed and not started_by_us:
                print(f"Error on rank {self.coordinator.rank}: {error}", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0 if self.coordinator.dismissed else 1)
