"""Gets an image's bytes from a `data:` URL, a file or an allowed host."""

import base64
import concurrent.futures
import http.client
import os
import time
import urllib.request
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .. import limits
from ..background import in_background

_PIECE_BYTES = 1 << 16


def from_data_url(url: str) -> bytes:
    """Takes base64 as tools write it: in lines, without padding, or in the alphabet for URLs."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ValueError("its data: URL must have the form data:image/png;base64,...")
    digits = "".join(unquote(payload).split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError("it is not valid base64") from None


def to_data_url(content: bytes) -> str:
    """The URL has no media type, since an image's format is told by its content."""
    return f"data:;base64,{base64.b64encode(content).decode()}"


def from_file(path: str | os.PathLike[str]) -> bytes:
    with Path(path).expanduser().open("rb") as stream:
        content = stream.read(limits.IMAGE_FILE_BYTES + 1)
    if len(content) > limits.IMAGE_FILE_BYTES:
        raise ValueError(f"its file is larger than {limits.IMAGE_FILE_BYTES} bytes")
    return content


class _OnlyAllowed(urllib.request.BaseHandler):
    """Sees every request before it is sent, so a redirect cannot lead to another host either."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts

    def default_open(self, request: urllib.request.Request) -> None:
        if request.type not in ("http", "https") or "@" in request.host:
            raise ValueError("it must be a data: URL, or an http or https URL without a user name")
        address = urlsplit(f"//{request.host}")
        if (address.netloc.lower() if address.port else address.hostname) not in self._hosts:
            raise ValueError(
                f"images are not fetched from {request.host!r:.100}; send a data: URL, or have that host allowed with "
                "allowed_media_domains (--allowed-media-domains)"
            )


def fetch(url: str, hosts: Collection[str], most_bytes: int, deadline: float) -> bytes:
    """Downloads a URL of one of the `hosts`, which name their port unless it is the scheme's own."""
    if not url[:8].lower().startswith(("http://", "https://")):
        raise ValueError("it must be a data: URL, or an http or https URL")

    def download() -> bytearray:
        request = urllib.request.Request(url, headers={"User-Agent": "tokenmill"})
        content = bytearray()
        with urllib.request.build_opener(_OnlyAllowed(hosts)).open(request, timeout=limits.FETCH_SECONDS) as answer:
            while time.monotonic() < deadline and (piece := answer.read1(_PIECE_BYTES)):
                content += piece
                if len(content) > most_bytes:
                    raise ValueError(f"the request's image URLs hold more than {limits.FETCH_BYTES} bytes")
        return content

    # No timeout of a socket covers the lookup of a host, or headers that trickle in.
    downloading = in_background(download)
    concurrent.futures.wait([downloading], deadline - time.monotonic())
    if time.monotonic() >= deadline:
        raise ValueError(f"the request's image URLs were not fetched within {limits.FETCH_SECONDS} s")
    try:
        return bytes(downloading.result())
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(f"it could not be fetched: {error}") from None
