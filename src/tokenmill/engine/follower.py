"""The program of a rank that rank 0 starts on its own machine. Its job is one line of JSON on standard input."""

import json
import os
import shutil
import sys
import threading
import time
import warnings
from typing import Any

from ..terminal import protect_terminal


def _end_with_parent(folder: str) -> None:
    """The pipe closes when rank 0 ends, however it does."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _follow(model: str, options: dict[str, Any], rank: int, ranks: int, folder: str) -> None:
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    from ..parallel import Launch
    from .config import EngineConfig
    from .setup import start

    warnings.simplefilter("ignore")  # rank 0 gives the same ones
    start(model, EngineConfig.from_json(options), False, Launch(rank, ranks, rank, ranks, folder))


if __name__ == "__main__":
    protect_terminal()
    try:
        _follow(**json.loads(sys.stdin.readline()))
    except (ValueError, OSError, MemoryError) as error:
        time.sleep(2)  # if rank 0 knows the cause, it reports that and ends this process meanwhile
        print(f"Error on another rank: {error}", file=sys.stderr, flush=True)
        os._exit(1)
