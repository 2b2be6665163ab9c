"""The compile cache, which finds a kernel's machine code in this process, on disk, or through the compiler.

A file holds a SHA-256 digest, then a plain object file. Its name is a digest of everything that the code depends on,
so an edit to any kernel source makes a new name, and a file is never rewritten with other code.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import stat
import tempfile
import threading
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from ....runtime.isa import TARGETS, Target, target_machine
from ....runtime.settings import settings
from ..simd.markers import Routine
from ..simd.record import Layout

_PACKAGE = Path(__file__).parents[3]
_DIGEST_BYTES = 32

_addresses: dict[str, int] = {}
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def cache_folder() -> Path | None:
    """Returns the folder of the compile cache, or None if the user has no home."""
    if chosen := os.environ.get("TOKENMILL_CACHE"):
        return Path(chosen)
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "tokenmill" / "kernels" if base.is_absolute() else None


def _package_digest() -> str:
    files = [
        *sorted(_PACKAGE.glob("formats/*.py")),
        *sorted(_PACKAGE.glob("runtime/*.py")),
        *sorted(_PACKAGE.glob("kernels/cpu/**/*.py")),
    ]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


# Taken at import: by the first launch, the files may no longer be the code that this process holds.
_IMPORTED = _package_digest()


@functools.cache
def _source_digest(own_file: str) -> str:
    return hashlib.sha256(_IMPORTED.encode() + Path(own_file).read_bytes()).hexdigest()


def _seal(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written the file, whose code will run as this user."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(file: Path, symbol: str) -> bytes | None:
    try:
        with file.open("rb") as stream:
            if not _is_trusted(os.fstat(stream.fileno())):
                return None
            stored = stream.read()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _seal(symbol, code) else None


def _write(file: Path, symbol: str, code: bytes) -> None:
    """Writes a cache file atomically. If the folder cannot be written, the next process compiles the kernel again."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=file.parent, suffix=".draft")
        try:
            with os.fdopen(handle, "wb") as stream:
                stream.write(_seal(symbol, code) + code)
            os.replace(draft, file)
        finally:
            Path(draft).unlink(missing_ok=True)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    machine = target_machine(TARGETS["portable"])
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def entry_point(body: Routine, layout: Layout, target: Target) -> int:
    """Returns the address of `body` compiled for `layout` and `target`, valid for the life of the process."""
    name = body.function.__name__
    identity = repr(
        (_source_digest(inspect.getfile(body.function)), body, layout, target, target.triple, llvmlite.__version__)
    )
    symbol = f"{name}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with _lock:
        if symbol not in _addresses:
            folder = cache_folder()
            code = _read(folder / symbol, symbol) if folder else None
            if code is None:
                if report := settings().on_compile:
                    report(name)
                from ..compiler import object_code

                code = object_code(body, layout, symbol, target)
                if folder and _package_digest() == _IMPORTED:  # else the compiler may be newer than the kernel
                    _write(folder / symbol, symbol, code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[symbol] = _engine().get_function_address(symbol)
        return _addresses[symbol]
