"""`tokenmill`, with an engine that a test can hold up or break by making files in the folder $GATE."""

import functools
import os
import time
from pathlib import Path

import tokenmill.server
from tokenmill.cli import main
from tokenmill.engine.engine import Engine

gate, real_step = Path(os.environ["GATE"]), Engine.step


def step(engine):
    while (gate / "hold").exists():
        (gate / "held").touch()
        time.sleep(0.01)
    if (gate / "break").exists():
        raise RuntimeError("broken on purpose")
    real_step(engine)


if __name__ == "__main__":
    Engine.step = step
    stuck_seconds = float(os.environ.get("STUCK_SECONDS", 600))
    tokenmill.server.Settings = functools.partial(tokenmill.server.Settings, stuck_seconds=stuck_seconds)
    main()
