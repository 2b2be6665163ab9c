"""The failures of a request. Each API's `WireFormat` words them."""

from collections.abc import Mapping

_LONGEST_MESSAGE = 2000  # messages may quote the request


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="replace").decode())
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers


def invalid(param: str | None, message: str, code: str | None = None) -> ApiError:
    return ApiError(400, message, param=param, code=code)


def hung_up() -> ApiError:
    return ApiError(499, "the client has hung up")  # nginx's status for this; only the metrics see it
