"""`tokenmill`, with an engine and a tokenizer that a test can hold up or break by making files under $GATE."""

import functools
import os
import time
from pathlib import Path

import tokenmill.server
from tokenmill.checkpoints import Tokenizer
from tokenmill.cli import main
from tokenmill.engine.engine import Engine

gate, real_step, real_encode = Path(os.environ["GATE"]), Engine.step, Tokenizer.encode


def wait_at(folder):
    while (folder / "hold").exists():
        (folder / "held").touch()
        time.sleep(0.01)


def encode(*arguments, **options):
    wait_at(gate / "text")
    return real_encode(*arguments, **options)


def step(engine):
    wait_at(gate)
    if (gate / "break").exists():
        raise RuntimeError("broken on purpose")
    real_step(engine)


if __name__ == "__main__":
    Engine.step, Tokenizer.encode = step, encode
    stuck_seconds = float(os.environ.get("STUCK_SECONDS", 600))
    tokenmill.server.Settings = functools.partial(tokenmill.server.Settings, stuck_seconds=stuck_seconds)
    main()
