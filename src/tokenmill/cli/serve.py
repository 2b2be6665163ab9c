"""The command `serve`. Its address and its log go to stderr."""

import os
import socket
from typing import Annotated, Literal

from typer import Argument, Option

from .. import limits
from ..imports import importing
from .options import (
    DEFAULT_MODEL,
    MODEL_HELP,
    OptionValues,
    engine_config,
    engine_options,
    is_follower_rank,
    with_option_groups,
)


@with_option_groups(engine=engine_options())
def serve(
    named_model: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="As --model.")] = None,
    *,
    model: Annotated[
        list[str] | None,
        Option(
            "--model", "-m", help=f"{MODEL_HELP} May be repeated: the first loads at once, and others on first use."
        ),
    ] = None,
    engine: OptionValues,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        Option(
            help="The name that requests must give, once for each model. By default, a single model takes any name."
        ),
    ] = None,
    max_models: Annotated[int | None, Option(min=1, help="Loaded at once. By default, as many as fit.")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="A bearer token that requests must carry. May be repeated. By default, TOKENMILL_API_KEY."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="Let web pages of this origin use the server, or * for all. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name under which the server is reached, or * for all. May be repeated.")
    ] = None,
    max_body_bytes: Annotated[int, Option(min=1, help="Larger requests get status 413.")] = limits.BODY_BYTES,
    max_queue: Annotated[
        int, Option(min=0, help="Sequences accepted beyond --max-sequences. Further ones get status 429.")
    ] = 1024,
    drain_seconds: Annotated[float, Option(min=0, help="How long requests may run on after SIGTERM.")] = 30,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(help="info has a line for each request, and debug also for health and metrics."),
    ] = "info",
) -> None:
    """Serve models over the HTTP APIs of OpenAI, Anthropic and Ollama, with a chat page."""
    with importing("tokenmill.server"):
        from ..server import Settings, bind, offers_of, run

    models = [*(named_model or ()), *(model or ())] or [DEFAULT_MODEL]
    offers = offers_of(models, served_model_name or models, engine_config(engine))
    settings = Settings(
        any_model_name=not served_model_name,
        max_models=max_models,
        log_level=log_level,
        api_keys=api_key or ([key] if (key := os.environ.get("TOKENMILL_API_KEY")) else []),
        allowed_origins=allow_origin or [],
        allowed_hosts=allow_host or [],
        max_body_bytes=max_body_bytes,
        max_sequences=engine["max_sequences"] * (engine["data_parallel"] - engine["prefill_ranks"]),
        max_queue=max_queue,
        drain_seconds=drain_seconds,
    )
    # The port comes first, so that one in use is reported before a long load.
    with socket.socket() if is_follower_rank(engine) else bind(host, port) as listener:
        run(offers, settings, listener)
