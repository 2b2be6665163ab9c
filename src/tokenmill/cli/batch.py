"""The command `batch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..imports import importing
from .options import (
    DEFAULT_MODEL,
    Model,
    OptionValues,
    engine_config,
    engine_options,
    is_follower_rank,
    load_model,
    with_option_groups,
)


@with_option_groups(engine=engine_options())
def batch(
    requests: Annotated[Path, Argument(help="A JSONL file in OpenAI's batch format.")],
    *,
    output: Annotated[Path, Option("--output", "-o", help="The file of results, which must not exist yet.")],
    model: Model = DEFAULT_MODEL,
    engine: OptionValues,
) -> None:
    """Answer a file of requests. After a kill, the same command goes on where it was.

    The status is 1 if any request failed. Its line in the results then has the error.
    """
    with importing("tokenmill.server"):
        from ..server import offers_of
        from ..server.batch import run_batch

    if is_follower_rank(engine):
        load_model(model, engine)
    [offer] = offers_of([model], [model], engine_config(engine))
    total, failed = run_batch(requests.expanduser(), output.expanduser(), offer)
    print(f"Wrote {total} results to {output}", file=sys.stderr)
    if failed:
        raise ValueError(f"{failed} of the {total} requests failed; their lines in {output} say why")
