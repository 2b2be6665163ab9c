"""What the shared transport needs to know of an API's wire format."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse

from .errors import ApiError


@dataclass(frozen=True, kw_only=True)
class WireFormat:
    error_body: Callable[[ApiError], Any]  # as a whole answer, or as an event of a stream that has begun
    stream_content_type: str
    frame_event: Callable[[Any], Iterable[str]]  # the text of one event, in pieces
    end_of_stream: str

    def error_response(self, error: ApiError) -> JSONResponse:
        return JSONResponse(self.error_body(error), error.status, error.headers)
