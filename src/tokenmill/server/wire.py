"""What the shared transport needs to know of an API's wire format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse

from .errors import ApiError
from .json_text import json_pieces

EVENT_STREAM = "text/event-stream; charset=utf-8"


def named_event(event: Any) -> Iterator[str]:
    """Frames a server-sent event that is named for its `type`."""
    yield f"event: {event['type']}\ndata: "
    yield from json_pieces(event)
    yield "\n\n"


@dataclass(frozen=True, kw_only=True)
class WireFormat:
    error_body: Callable[[ApiError], Any]  # as a whole answer, or as an event of a stream that has begun
    stream_content_type: str
    frame_event: Callable[[Any], Iterable[str]]  # the text of one event, in pieces
    end_of_stream: str = ""

    def error_response(self, error: ApiError) -> JSONResponse:
        return JSONResponse(self.error_body(error), error.status, error.headers)
