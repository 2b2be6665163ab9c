"""A fresh Python for a test, forked from one that has imported torch and nothing of ours.

Importing torch is most of what a short process costs. Use `subprocess` where the way that a process starts or ends is
the point: here torch has already read its environment variables, and exit handlers do not run.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])


def _main(arguments, streams, cwd, environment):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin = (streams / "stdin").open()
    for descriptor, name in enumerate(["stdin", "stdout", "stderr"]):
        os.dup2(os.open(streams / name, os.O_RDWR), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


def forked_python(*arguments, stdin="", cwd=".", timeout=900):
    """Runs a script, or `-m` and a module, and returns what `subprocess.run` would with the output as text."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder)
        (streams / "stdin").write_text(stdin)
        (streams / "stdout").touch()
        (streams / "stderr").touch()
        child = _CONTEXT.Process(target=_main, args=(arguments, streams, os.path.abspath(cwd), dict(os.environ)))
        child.start()
        try:
            child.join(timeout)
            if child.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            child.kill()
            child.join()
        return subprocess.CompletedProcess(
            args=arguments,
            returncode=child.exitcode,
            stdout=(streams / "stdout").read_text(),
            stderr=(streams / "stderr").read_text(),
        )
