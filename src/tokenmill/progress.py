"""Tells the user, on stderr, what a slow start is busy with."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

from .terminal import filtered_diagnostics, harmless, unfiltered

Report = Callable[[str], None]


@contextlib.contextmanager
def stage(title: str, shown: bool) -> Iterator[Report]:
    """Yields a function that takes the latest detail. A terminal gets one live line; a log gets only the title."""
    if shown and sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with (
            Console(file=unfiltered(sys.stderr)).status(Text(harmless(title))) as status,
            # Rich has put a stream of its own there, to print warnings above the line.
            contextlib.redirect_stderr(filtered_diagnostics(sys.stderr)),
        ):
            yield lambda detail: status.update(Text(harmless(f"{title}: {detail}")))
        return
    if shown:
        print(title, file=sys.stderr, flush=True)
    yield lambda detail: None


@contextlib.contextmanager
def on_demand(title: str, shown: bool) -> Iterator[Report]:
    """Opens a `stage` that appears only once it has something to report."""
    with contextlib.ExitStack() as stack:
        begin = functools.cache(lambda: stack.enter_context(stage(title, shown)))
        yield lambda detail: begin()(detail)
