"""Launch and rendezvous: rank 0 starts the other ranks on this machine, or `torchrun` has started them all."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ..runtime.binding import Share, give_up_share, take_share, unconfined
from .communicator import dist

_TORCHRUN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)  # other machines may still be downloading
_rendezvous_numbers = itertools.count()


def _under_torchrun() -> bool:
    return all(name in os.environ for name in _TORCHRUN)


def is_follower(ranks: int) -> bool:
    """Whether `torchrun` has started this process as one of `ranks`, and not as the first."""
    return ranks > 1 and _under_torchrun() and os.environ["RANK"] != "0"


@dataclass
class Launch:
    """This process's place among the ranks, and where they meet."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int  # on this machine
    folder: str | None = None  # of the rendezvous, if all are on this machine
    children: "list[subprocess.Popen[bytes]]" = field(default_factory=list)
    _scratch: "tempfile.TemporaryDirectory[str] | None" = None
    _share: Share | None = None

    @classmethod
    def planned(cls, ranks: int) -> "Launch":
        """Finds this process's rank, from `torchrun`'s variables if it has set them. It starts nothing yet."""
        if ranks == 1 or not _under_torchrun():
            return cls(rank=0, ranks=ranks, local_rank=0, local_ranks=ranks)
        rank = int(os.environ["RANK"])
        world_size = int(os.environ["WORLD_SIZE"])
        if world_size != ranks:
            raise ValueError(f"the model is to be split over {ranks} ranks, but torchrun has started {world_size}")
        return cls(
            rank=rank,
            ranks=ranks,
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )

    def meet(self, module: str, job: dict[str, Any]) -> Any:
        """Joins the rendezvous and returns its store.

        If the ranks are ours to start, each runs `module` and reads `job` from its standard input.
        """
        if self.folder is None and _under_torchrun():
            store, _, _ = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            return dist.PrefixStore(f"tokenmill/{attempt}/{next(_rendezvous_numbers)}", store)
        if self.folder is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="tokenmill-", ignore_cleanup_errors=True)
            self.folder = self._scratch.name
            for rank in range(1, self.ranks):
                self._start(module, job | {"rank": rank, "ranks": self.ranks, "folder": self.folder})
        store = dist.FileStore(os.path.join(self.folder, "store"), -1)
        store.set_timeout(_RENDEZVOUS_TIMEOUT)
        store.set(f"here/{self.rank}", "")
        while self.children and not store.check([f"here/{rank}" for rank in range(self.ranks)]):
            if ended := self.ended():
                raise ChildProcessError(f"{ended} before it could join")
            time.sleep(0.02)
        return store

    def take_cores(self) -> None:
        """Keeps this rank's threads and weights to its own share of the machine's cores, until `stop_children`."""
        self._share = Share(rank=self.local_rank, ranks=self.local_ranks)
        take_share(self._share)

    def _start(self, module: str, job: dict[str, Any]) -> None:
        """Starts a rank in a session of its own, so that a signal for our process group does not end it before us."""
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path))),
            "OMP_NUM_THREADS": "1",
        }
        with unconfined():
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
                bufsize=0,
            )
        self.children.append(child)
        assert child.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps(job).encode() + b"\n")  # the pipe stays open, and its end ends the child

    def ended(self) -> str | None:
        """Says which of our ranks has ended, if one has. Those that only gave up on another come last."""
        codes = {rank: code for rank, child in enumerate(self.children, 1) if (code := child.poll()) is not None}
        if not codes:
            return None
        rank = min(codes, key=lambda rank: codes[rank] >= 0)
        return f"rank {rank} " + (f"was ended by signal {-codes[rank]}" if codes[rank] < 0 else "has ended")

    def stop_children(self) -> None:
        give_up_share(self._share)
        for child in self.children:
            child.kill()
            child.wait()
            if child.stdin:
                child.stdin.close()
        if self._scratch:
            self._scratch.cleanup()
