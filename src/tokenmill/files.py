"""Reading text as editors save it, and writing files and folders that appear under their names only when whole."""

import codecs
import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


def encoding_of(start: bytes) -> str:
    """Returns the codec for text that begins so. Windows editors and shells may write a byte order mark, and UTF-16."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode_text(content: bytes, source: object) -> str:
    """Decodes UTF-8 or UTF-16, and turns CRLF into a newline. An error names the `source`."""
    try:
        return content.decode(encoding_of(content)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is truncated, or neither UTF-8 nor UTF-16: {error}") from None


def read_text(file: Path) -> str:
    return decode_text(file.read_bytes(), file)


def flush(path: Path) -> None:
    """Waits until a file's contents, or the names in a folder, have reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_new(file: Path, contents: bytes) -> None:
    """Makes a file that does not exist yet, and waits until its contents have reached the disk."""
    with file.open("xb") as stream:
        stream.write(contents)
    flush(file)


def _partial_beside(target: Path) -> Path:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent}")
    return target.with_name(f"{target.name}.partial-{secrets.token_hex(4)}")


def write_atomically(file: Path, contents: bytes) -> None:
    """Replaces a file's contents by an atomic rename, so that a failure or a kill leaves it as it was."""
    file = file.expanduser()
    if file.exists() and not file.is_file():  # a pipe or a device must not be replaced
        file.write_bytes(contents)
        return
    file = file.resolve()
    partial = _partial_beside(file)
    try:
        write_new(partial, contents)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    flush(file.parent)


@contextlib.contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    """Yields a new folder, and removes whatever is left of it at the end."""
    partial = _partial_beside(target)
    partial.mkdir()
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    flush(target.parent)


@contextlib.contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Yields a path to write, in a scratch folder. It becomes `target` at the end, unless the block fails."""
    target = target.expanduser().resolve()
    if target.exists():
        raise FileExistsError(f"{target} exists already; give a new name")
    with _scratch_beside(target) as folder:
        yield folder / target.name
        flush(folder / target.name)
        if target.exists():
            raise FileExistsError(f"{target} has appeared in the meantime, and is left as it is")
        (folder / target.name).rename(target)


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill. It becomes `target` at the end, or is removed if the block fails."""
    target = target.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} exists already; give a new or empty folder")
    with _scratch_beside(target) as partial:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            flush(path)
        partial.rename(target)
