"""A bounded folder of checksummed blocks. It is a cache, so a file that is missing, damaged or foreign is a miss."""

import contextlib
import hashlib
import os
import re
import tempfile
import warnings
import zlib
from pathlib import Path

_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")
_TRIMMED = 0.9  # of the limit. The folder is listed again once the rest has been written
_CHECKSUM_BYTES = 4


def private_folder(parent: str | os.PathLike[str]) -> Path:
    """Returns this user's own folder in `parent`. Pages tell what prompts said, and decide what a model answers."""
    folder = Path(parent).expanduser().resolve() / f"prefixes-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} must be a folder of this user's that no other may read or write")
    return folder


class BlockFolder:
    """Engines of any model may share a folder. The files that were used least recently give way first."""

    def __init__(self, folder: Path, limit: int, identity: bytes) -> None:
        """`identity` stands for all that decides a block's bits, apart from its prefix."""
        self._folder = os.fspath(folder)
        self._limit = limit
        self._identity = identity
        self._has_warned = False
        self._trim()

    def _name(self, key: bytes) -> str:
        return hashlib.sha256(self._identity + key).hexdigest()

    def _path(self, key: bytes) -> str:
        return f"{self._folder}/{self._name(key)}"

    def _checksum(self, key: bytes, block: memoryview) -> bytes:
        """It covers the name too, so a file that was copied under another's is a miss."""
        return zlib.crc32(block, zlib.crc32(self._identity + key)).to_bytes(_CHECKSUM_BYTES, "little")

    def __contains__(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def touch(self, key: bytes) -> bool:
        """Marks a block as just used. Returns whether it is there."""
        try:
            os.utime(self._path(key))
        except OSError:
            return False
        return True

    def read(self, key: bytes, block: memoryview) -> bool:
        """Fills `block`, and returns whether it is whole. A file that is not is deleted."""
        with contextlib.suppress(OSError), open(self._path(key), "rb") as stream:
            is_own = os.fstat(stream.fileno()).st_uid == os.getuid()
            if is_own and stream.readinto(block) == len(block) and stream.read(8) == self._checksum(key, block):
                return True
        with contextlib.suppress(OSError):
            os.unlink(self._path(key))
        return False

    def write(self, key: bytes, block: memoryview) -> None:
        """It does not wait for the disk, since the checksum shows what a crash has left unwritten."""
        size = len(block) + _CHECKSUM_BYTES
        if size > self._limit:
            return
        try:
            if size > self._room:
                self._trim(size)
            self._room -= size
            descriptor, partial = tempfile.mkstemp(".partial", f"{self._name(key)}.", self._folder)
            try:
                with open(descriptor, "wb") as stream:
                    stream.writelines([block, self._checksum(key, block)])
                os.replace(partial, self._path(key))
            except BaseException:
                os.unlink(partial)
                raise
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"prefixes are not being kept in cache_dir: {error}", stacklevel=1)

    def _trim(self, wanted: int = 0) -> None:
        """Makes room for `wanted` bytes and more. It counts the files anew, since other engines write here too."""
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _OWN_FILE.fullmatch(entry.name):
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        self._room = max(self._limit - int(_TRIMMED * self._limit), wanted)
        excess = sum(size for _, size, _ in files) + self._room - self._limit
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            excess -= size
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
