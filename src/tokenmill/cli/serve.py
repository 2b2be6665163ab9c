"""The command `serve`. Its address and any faults go to stderr."""

import os
import socket
from typing import Annotated

from typer import Option

from .. import limits
from .options import (
    DEFAULT_MODEL,
    Model,
    OptionValues,
    engine_options,
    is_follower_rank,
    load_model,
    with_option_groups,
)


@with_option_groups(engine=engine_options())
def serve(
    *,
    model: Model = DEFAULT_MODEL,
    engine: OptionValues,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        str | None, Option(help="The name that requests must give. By default, any name is taken.")
    ] = None,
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
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from ..server import Settings, bind, run

    settings = Settings(
        model_name=served_model_name or model,
        any_model_name=served_model_name is None,
        api_keys=api_key or ([key] if (key := os.environ.get("TOKENMILL_API_KEY")) else []),
        allowed_origins=allow_origin or [],
        allowed_hosts=allow_host or [],
        max_body_bytes=max_body_bytes,
        max_sequences=engine["max_sequences"],
        max_queue=max_queue,
        drain_seconds=drain_seconds,
    )
    # The port comes first, so that one in use is reported before a long load.
    with socket.socket() if is_follower_rank(engine) else bind(host, port) as listener:
        run(load_model(model, engine), settings, listener)
