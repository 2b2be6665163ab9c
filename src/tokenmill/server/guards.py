"""Who may use the server, and who a request is from. Plain ASGI, so that streams go through at no cost."""

import hashlib
import hmac
import ipaddress
import json
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .settings import Settings
from .wire import WireFormat

_HEALTH_PATHS = ("/health", "/v1/health")
_KEYLESS_PATHS = (*_HEALTH_PATHS, "/metrics", "/")  # probes and scrapers carry no key, and the chat page asks for it


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _tokens(headers: Headers) -> list[str]:
    """Anthropic's clients send their key in a header of its own."""
    return [_bearer_token(headers), headers.get("x-api-key", "").strip()]


def client_of(scope: Scope) -> bytes:
    """Returns what stands for the request's keys and address together."""
    address = scope["client"][0] if scope.get("client") else ""
    return hashlib.sha256(json.dumps([sorted({*_tokens(Headers(scope=scope))} - {""}), address]).encode()).digest()


def _is_own_name(host: str) -> bool:
    """Returns whether no other site can have pointed this name at the server, as DNS rebinding does."""
    try:
        ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return host == "localhost" or host.endswith((".localhost", ".internal"))  # which no public DNS serves
    return True


class Guard:
    """Requires a key, if there is one. Where none is shown, it keeps out the pages that a user's browser has open."""

    def __init__(self, app: ASGIApp, settings: Settings, loopback: bool, wire_for: Callable[[str], WireFormat]) -> None:
        """A server that is not on `loopback` is reached under names that it cannot know, so it checks only origins."""
        self._app = app
        self._settings = settings
        self._loopback = loopback
        self._wire_for = wire_for
        self._keys = [key.strip().encode() for key in settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (self._wire_for(scope["path"]).error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        tokens = [token.encode("latin-1") for token in _tokens(headers)]
        if path in _HEALTH_PATHS or any(hmac.compare_digest(token, key) for token in tokens for key in self._keys):
            return None
        if self._keys and path not in _KEYLESS_PATHS and not path.startswith("/page/"):
            challenge = {"WWW-Authenticate": "Bearer"}
            return ApiError(401, "the API key is missing or wrong", code="invalid_api_key", headers=challenge)
        authority = headers.get("host", "localhost").lower()
        host = re.sub(r":\d*$", "", authority)
        known_host = _is_own_name(host) or not {host, "*"}.isdisjoint(self._settings.allowed_hosts)
        if self._loopback and not known_host:
            message = f"the host {host!r} is not allowed; to allow it, start the server with --allow-host"
            return ApiError(403, message, code="host_not_allowed")
        origin = headers.get("origin", "").lower()
        same_origin = known_host and origin in (f"http://{authority}", f"https://{authority}")
        if origin and not same_origin and {origin, "*"}.isdisjoint(self._settings.allowed_origins):
            message = f"the origin {origin!r} is not allowed; to allow it, start the server with --allow-origin"
            return ApiError(403, message, code="origin_not_allowed")
        return None
