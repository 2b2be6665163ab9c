"""Ranks as threads of this process, over real gloo groups. They start in no time, where a process takes seconds."""

import collections
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tokenmill import LLM
from tokenmill.engine import ranks as engine_ranks
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.messages import blank_message
from tokenmill.engine.setup import start
from tokenmill.parallel import Communicator, Launch, coordinator

from ..server.process import wait_until


def _group(store, rank, ranks):
    options, group = dist.ProcessGroupGloo._Options(), dist.ProcessGroup(store, rank, ranks)
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=120)
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, ranks, options))
    return group


def on_ranks(ranks, function):
    """The results of `function(group)` on each rank."""
    store = dist.HashStore()
    with ThreadPoolExecutor(ranks) as pool:
        groups = list(pool.map(lambda rank: _group(store, rank, ranks), range(ranks)))
        return list(pool.map(function, groups))


def _follow(model, options, rank, ranks, folder):
    with contextlib.suppress(SystemExit, ValueError):
        start(model, EngineConfig.from_json(options), False, Launch(rank, ranks, rank, ranks, folder))


@contextlib.contextmanager
def split_llm(folder, **options):
    threads, crews = [], []

    def begin(launch, module, job):
        threads.append(threading.Thread(target=_follow, kwargs=job, daemon=True))
        threads[-1].start()

    def kept(*arguments):
        crews.append(made := coordinator.GroupCoordinator(*arguments))
        return made

    broadcast, begun = Communicator.broadcast, collections.Counter()

    def counted(communicator, *arguments):
        begun[id(communicator)] += 1
        return broadcast(communicator, *arguments)

    only_the_thread = SimpleNamespace(_exit=mock.Mock(side_effect=SystemExit))
    with (
        mock.patch.object(Communicator, "broadcast", counted),
        mock.patch.object(Launch, "_start", begin),
        mock.patch.multiple(engine_ranks, os=only_the_thread, GroupCoordinator=kept),
        mock.patch.object(coordinator, "_GLANCE", timedelta(seconds=0.02)),
    ):
        llm = LLM(folder, **options)
        try:
            yield llm
        finally:
            leader, config = llm._loaded.engine.ranks.coordinator, EngineConfig(**options)
            if not leader.failure and config.data_parallel > 1 and config.expert_parallel > 1:
                # A rank that was dismissed between two steps would not wait for the last order below.
                others = [crew.control for crew in crews if crew is not leader]
                wait_until(lambda: all(begun[id(other)] > begun[id(leader.control)] for other in others))
            llm._loaded.engine.ranks.dismiss()
            for thread in threads:
                thread.join(60)
            # A group cannot be freed while it waits for an order, which a process does not live to see.
            if not leader.failure and (config.is_divided or config.expert_parallel > 1):
                Communicator(leader.control._group).broadcast(blank_message())
