"""A folder of safetensors files, of which only those in its manifest count.

Data files get new names, and reach the disk before the manifest is replaced in one step. So a writer that is killed at
any point leaves the folder as it was, but for stray files that the next one removes.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from ..files import flush, write_new
from . import _manifest

MANIFEST = "embedding.json"
FORMAT = "tokenmill.embedding"
VERSION = 2
_OUR_FILE = re.compile(r"embedding-[0-9a-f]{16}\.(safetensors|partial)")


def _add_file(folder: Path, suffix: str, contents: bytes) -> Path:
    file = folder / f"embedding-{secrets.token_hex(8)}.{suffix}"
    write_new(file, contents)
    return file


def write_tensors(folder: Path, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Writes a data file under a new name, and returns its entry for the manifest."""
    contents = safetensors.numpy.save({name: np.ascontiguousarray(values) for name, values in tensors.items()})
    return {"name": _add_file(folder, "safetensors", contents).name, "sha256": hashlib.sha256(contents).hexdigest()}


class DataFile:
    """A mapped file, which stays readable if a later export removes it. Opening reads no data, so it is quick."""

    def __init__(self, folder: Path, entry: Mapping[str, Any]) -> None:
        if not _OUR_FILE.fullmatch(entry["name"]):
            raise ValueError(f"{folder / MANIFEST} names {entry['name']!r}, which is no file of this format")
        self.path = folder / entry["name"]
        self._sha256 = entry["sha256"]
        size = self.path.stat().st_size
        try:
            self.handle: Any = safe_open(self.path, "np")
            # Unlike Python's mmap, this keeps no descriptor open, and an export may have thousands of files.
            self._bytes = torch.from_file(str(self.path), shared=False, size=size, dtype=torch.uint8, device="cpu")
        except (SafetensorError, RuntimeError, OSError) as error:
            self.path.open("rb").close()  # raises the right error if it has just gone, or may not be read
            raise ValueError(f"{self.path} is damaged: {error}") from None

    def verify(self) -> None:
        if hashlib.sha256(self._bytes.numpy().data).hexdigest() != self._sha256:
            raise ValueError(f"{self.path} is damaged: its checksum is not the one in {MANIFEST}")
        del self._bytes


def read_tensors(handle: Any) -> dict[str, np.ndarray]:
    return {name: handle.get_tensor(name) for name in handle.keys()}  # noqa: SIM118 (a handle is not iterable)


def _checksum(manifest: Mapping[str, Any]) -> str:
    body = {name: value for name, value in manifest.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def commit(folder: Path, contents: Mapping[str, Any]) -> None:
    """Replaces the manifest atomically, and removes the files that the new one does not name."""
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    text = json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1) + "\n"
    partial = _add_file(folder, "partial", text.encode())
    flush(folder)
    partial.replace(folder / MANIFEST)
    flush(folder)
    remove_strays(folder, manifest)


def remove_strays(folder: Path, manifest: Mapping[str, Any]) -> None:
    kept = {file["name"] for part in manifest["parts"] for table in part.values() for file in table["files"]}
    for file in folder.iterdir():
        if _OUR_FILE.fullmatch(file.name) and file.name not in kept:
            file.unlink(missing_ok=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the folder's manifest, after checking its version, its checksum and its schema."""
    file = folder / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}")
    try:
        manifest = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{file} is not a manifest of {FORMAT}")
    if manifest.get("version") not in (1, VERSION):
        raise ValueError(f"{file} has version {manifest.get('version')!r}, but this tokenmill reads 1 and {VERSION}")
    if manifest.get("sha256") != _checksum(manifest):
        raise ValueError(f"{file} is damaged: its checksum does not match")
    _manifest.validate(
        file, _manifest.Checkpoint if manifest.get("kind") == "checkpoint" else _manifest.Export, manifest
    )
    return manifest
