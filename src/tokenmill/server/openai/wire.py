"""OpenAI's form of an error, and its server-sent events."""

from collections.abc import Iterator
from typing import Any

from ..errors import ApiError
from ..json_text import json_pieces
from ..wire import EVENT_STREAM, WireFormat

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _frame_event(event: Any) -> Iterator[str]:
    yield "data: "
    yield from json_pieces(event)
    yield "\n\n"


WIRE = WireFormat(
    error_body=error_body,
    stream_content_type=EVENT_STREAM,
    frame_event=_frame_event,
    end_of_stream="data: [DONE]\n\n",
)
