"""The `tokenmill` command. Torch is imported only inside the commands, so that `--help` returns at once."""

import os
import sys
import warnings
from typing import Annotated

import typer

from .. import __version__
from ..terminal import protect_terminal
from . import batch, bench, chat, hub, info, quantize, serve, text
from .command import make_strict

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(text.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(batch.batch)
app.command()(hub.pull)
app.command("list")(hub.list_models)
app.command("rm")(hub.remove)
app.command()(quantize.quantize)
app.command()(info.info)
app.add_typer(bench.app, name="bench")
make_strict(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokenmill {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast LLM inference on PyTorch, with kernels written in Python."""


def main() -> None:
    protect_terminal()
    warnings.formatwarning = lambda message, *where, **line: f"Warning: {message}\n"
    try:
        app()
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("TOKENMILL_TRACEBACK"):
            raise
        sys.exit(f"Error: {str(error) or 'out of memory'}")
