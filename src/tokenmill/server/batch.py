"""Answers a file in OpenAI's batch format, through the server's own routes but without a socket.

Each result is appended to a journal beside the output as soon as it is there. Its key is a digest of the request and of
the options, so a later run takes over only what it would have computed itself.
"""

import asyncio
import fcntl
import hashlib
import io
import json
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import httpx

from .. import limits
from ..chat import check_json_size
from ..files import encoding_of, new_file
from ..progress import stage
from .app import create_app
from .model_pool import Offer
from .service import Service
from .settings import Settings

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank", "/v1/messages")
_NO_EFFECT_ON_RESULTS = ("threads", "speculate", "step_tokens", "max_sequences", "cache_tokens", "prefix_cache")
_LOG_SECONDS = 30  # between lines of progress, where stderr is no terminal
_KEY_LENGTH = 64


class _Request(NamedTuple):
    key: bytes
    custom_id: str
    url: str
    body: bytes


def _parse(line: str, options: str) -> _Request:
    if len(line) > limits.BODY_BYTES:
        raise ValueError(f"it is longer than {limits.BODY_BYTES} characters")
    check_json_size(line.encode())
    match json.loads(line):
        case {"custom_id": str(custom_id), "url": str(url), "body": dict(body), **rest}:
            if rest.get("method", "POST") != "POST" or url not in _ROUTES:
                raise ValueError(f"it must be a POST to one of {', '.join(_ROUTES)}")
            if body.get("stream"):
                raise ValueError("a batch cannot stream")
            key = hashlib.sha256(json.dumps([options, custom_id, url, body]).encode()).hexdigest()
            return _Request(key=key.encode(), custom_id=custom_id, url=url, body=json.dumps(body).encode())
    raise ValueError("it must be an object with the strings custom_id and url, and the object body")


def _requests(stream: IO[bytes], name: Path, options: str) -> Iterator[_Request]:
    stream.seek(0)
    encoding = encoding_of(stream.read(2))
    stream.seek(0)
    lines = io.TextIOWrapper(stream, encoding)
    seen = set()
    number = 0
    try:
        while line := lines.readline(limits.BODY_BYTES + 1):
            number += 1
            if line.strip():
                if (request := _parse(line, options)).custom_id in seen:
                    raise ValueError(f"the custom_id {request.custom_id!r} is used twice")
                seen.add(request.custom_id)
                yield request
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is truncated, or neither UTF-8 nor UTF-16: {error}") from None
    except ValueError as error:
        raise ValueError(f"line {number} of {name}: {error}") from None
    finally:
        if not stream.closed:
            lines.detach()


class _Journal:
    """Its lines are a key and a result. One that a kill has cut short is dropped."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another process is writing {file.name}") from None
        self._file = file
        self.offsets: dict[bytes, int] = {}
        file.seek(0)
        end = 0
        for line in file:
            if not line.endswith(b"}\n") or b"\0" in line:
                break
            self.offsets[line[:_KEY_LENGTH]] = end
            end += len(line)
        file.truncate(end)

    def add(self, key: bytes, result: object) -> None:
        self.offsets[key] = self._file.seek(0, os.SEEK_END)
        self._file.write(key + json.dumps(result).encode() + b"\n")
        self._file.flush()

    def result(self, key: bytes) -> bytes:
        self._file.seek(self.offsets[key] + _KEY_LENGTH)
        return self._file.readline()


async def _answer(
    service: Service, settings: Settings, pending: Iterator[_Request], journal: _Journal, total: int, done: int
) -> None:
    """A fault of the server's own ends the run, and leaves its request to the next."""
    transport = httpx.ASGITransport(create_app(service, settings, loopback=True))
    logged = time.monotonic()

    async def work() -> None:
        nonlocal done, logged
        for request in pending:
            while (response := await client.post(request.url, content=request.body)).status_code == 429:
                await asyncio.sleep(1)
            if response.is_server_error:
                raise OSError(f"the request {request.custom_id!r} failed: {response.text}")
            number = secrets.token_hex(12)
            reply = {"status_code": response.status_code, "request_id": f"req_{number}", "body": response.json()}
            journal.add(
                request.key,
                {"id": f"batch_req_{number}", "custom_id": request.custom_id, "response": reply, "error": None},
            )
            done += 1
            report(f"{done} of {total}")
            if not sys.stderr.isatty() and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                print(f"{done} of {total}", file=sys.stderr, flush=True)

    async with httpx.AsyncClient(
        transport=transport, base_url="http://localhost", timeout=None, trust_env=False
    ) as client:
        with stage(f"Answering {total} requests" + f", of which {done} are done" * bool(done), True) as report:
            await asyncio.gather(*(work() for _ in range(2 * settings.max_sequences)))


def run_batch(source: Path, target: Path, offer: Offer) -> tuple[int, int]:
    """Writes the results in the order of the requests. Returns how many there are, and how many of them failed."""
    if target.exists():
        raise FileExistsError(f"{target} exists already; give a new name")
    deciding = {name: value for name, value in offer.config.to_json().items() if name not in _NO_EFFECT_ON_RESULTS}
    options = json.dumps([offer.source, deciding])
    progress = target.with_name(f"{target.name}.journal")
    with tempfile.TemporaryFile() as copy:  # the source may be a pipe, or change meanwhile
        with source.open("rb") as stream:
            shutil.copyfileobj(stream, copy)
        keys = [request.key for request in _requests(copy, source, options)]
        if not keys:
            raise ValueError(f"{source} holds no request")
        with progress.open("a+b") as file:
            journal = _Journal(file)
            if (done := sum(key in journal.offsets for key in keys)) < len(keys):
                sequences = offer.config.max_sequences
                settings = Settings(
                    max_sequences=sequences, max_queue=1024, max_body_bytes=6 * limits.BODY_BYTES, log_level="error"
                )
                service = Service.start([offer], settings)
                pending = (
                    request for request in _requests(copy, source, options) if request.key not in journal.offsets
                )
                try:
                    asyncio.run(_answer(service, settings, pending, journal, len(keys), done))
                finally:
                    service.models.stop()
            failed = 0
            with new_file(target) as partial, partial.open("wb") as results:
                for key in keys:
                    results.write(line := journal.result(key))
                    failed += json.loads(line)["response"]["status_code"] != 200
            progress.unlink()
    return len(keys), failed
