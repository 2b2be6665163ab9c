"""A repository on the Hugging Face Hub, and its snapshot in the cache that all Hugging Face libraries share."""

import concurrent.futures
import contextlib
import glob
import io
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from ..background import in_background
from ..files import write_atomically

CACHED_WAIT_SECONDS = 2  # for the Hub to say whether a cached model is still the latest
_LEAST_WAIT_SECONDS = 60  # for its answer about a model that is not cached
_FIRST_RANGE_BYTES = 1 << 18


def _wait_seconds() -> int:
    return max(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LEAST_WAIT_SECONDS)


def _reason(name: str, error: BaseException) -> str:
    log_in = "log in with `hf auth login`, or set HF_TOKEN to an access token"
    causes = [error, error.__cause__]
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"it is gated. Ask for access at {constants.ENDPOINT}/{name}, and {log_in}"
    if any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes):
        return f"it does not exist, or it is private. If it is private, {log_in}"
    return " ".join(str(error).split()) or type(error).__name__


def _bars(shown: bool) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": not shown})  # type: ignore[no-untyped-call]

    return Bar


class _Download(io.RawIOBase):
    """A stream of a remote file, which is fetched in growing HTTP ranges only as far as it is read."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count


class Repository:
    """One revision of a model's repository or, if the Hub does not answer, the cached snapshot of it.

    sizes: the bytes of each file that it has, cached or not.
    folder: the snapshot, into which `download` puts files.
    """

    def __init__(
        self,
        name: str,
        *,
        revision: str,
        small_files: Callable[[Collection[str]], list[str]],
        is_runnable: Callable[[Path], bool],
        essential: list[str],
        progress: bool,
    ) -> None:
        """Fetches the `small_files` among the repository's.

        is_runnable: whether a snapshot has the files that no model does without.
        essential: patterns of other files that change a model's output, if its repository has them.
        """
        if not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
            raise ValueError(f"revision must be a branch, a tag or a commit, not {revision!r}")
        self.name = name
        self._revision = revision
        self._progress = progress
        self._small_files = small_files
        self._root = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
        self._cache_lacks = ""
        cached = self._cached_snapshot(essential)
        cached = cached if cached and is_runnable(cached) else None
        with self._fetching():
            self.folder, self.sizes = self._check_for_updates(cached) if cached else self._wait_for_listing()
        self._cache_lacks = ""
        if self.folder != cached:
            self.download(small_files(self.sizes), progress=False)
        if not cached:
            self.adopt()

    @contextlib.contextmanager
    def _fetching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client lets its HTTP library's errors through
            raise OSError(
                f"{self.name} is not a folder, and could not be fetched from the Hugging Face Hub: "
                f"{_reason(self.name, error)}{self._cache_lacks}"
            ) from error

    def _say(self, message: str) -> None:
        if self._progress:
            print(message, file=sys.stderr, flush=True)

    def _cached_snapshot(self, essential: list[str]) -> Path | None:
        """Returns the cached snapshot, unless the client's cached listing shows that it lacks an essential file."""
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self._revision, allow_patterns=essential, local_files_only=True
                )
            )
        except (OSError, ValueError) as error:
            self._cache_lacks = f" {error}" if hasattr(error, "snapshot_path") else ""
            return None

    def _latest_commit(self) -> str:
        commit = huggingface_hub.HfApi().model_info(self.name, revision=self._revision, timeout=_wait_seconds()).sha
        if not (commit and commit.isalnum()):
            raise ValueError(f"its latest commit is given as {commit!r}")
        return commit

    def _listing(self, commit: str) -> tuple[Path, dict[str, int]]:
        tree = huggingface_hub.HfApi().list_repo_tree(self.name, revision=commit, recursive=True)
        sizes = {file.path: file.size for file in tree if isinstance(file, huggingface_hub.RepoFile)}
        return self._root.resolve() / "snapshots" / commit, sizes

    def _wait_for_listing(self) -> tuple[Path, dict[str, int]]:
        # The client sets no timeout on some calls, and none on looking up a host.
        listing = in_background(lambda: self._listing(self._latest_commit()))
        if not concurrent.futures.wait([listing], CACHED_WAIT_SECONDS).done:
            self._say(f"Waiting for the Hugging Face Hub, since {self.name} is not in the cache")
        if not concurrent.futures.wait([listing], _wait_seconds()).done:
            raise TimeoutError(f"it did not answer in {_wait_seconds()} seconds")
        return listing.result()

    def _check_for_updates(self, cached: Path) -> tuple[Path, dict[str, int]]:
        def refresh() -> tuple[Path, dict[str, int]]:
            folder, sizes = self._listing(self._latest_commit())
            if folder.name != cached.name:
                return folder, sizes
            # Another library may have left files out. A pool of threads would hold up the end of the process.
            for name in self._small_files(sizes):
                if not (cached / name).is_file():
                    huggingface_hub.hf_hub_download(self.name, name, revision=cached.name, tqdm_class=_bars(False))
            return cached, sizes

        try:
            return in_background(refresh).result(CACHED_WAIT_SECONDS)
        except Exception as error:
            if not isinstance(error, errors.OfflineModeIsEnabled):
                self._say(f"Using the cached {self.name}: the Hugging Face Hub did not say if it is the latest")
            files = (file for file in cached.rglob("*") if file.is_file())
            return cached, {file.relative_to(cached).as_posix(): file.stat().st_size for file in files}

    def download(self, names: Collection[str], *, progress: bool) -> None:
        """Puts these files into `folder`, unless they are there."""
        if not (missing := [glob.escape(name) for name in names if not (self.folder / name).is_file()]):
            return
        if progress:
            self._say(f"Downloading {self.name}")
        with self._fetching():
            huggingface_hub.snapshot_download(
                self.name, revision=self.folder.name, allow_patterns=missing, tqdm_class=_bars(progress)
            )

    def adopt(self) -> None:
        """Makes this snapshot the one that is used offline. An older one that runs keeps that place until then."""
        if self._revision == self.folder.name:
            return
        reference = self._root / "refs" / self._revision
        with contextlib.suppress(OSError):  # the cache may be read-only
            if not reference.is_file() or reference.read_text() != self.folder.name:
                reference.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(reference, self.folder.name.encode())

    def _pieces(self, name: str) -> Iterator[bytes]:
        url = huggingface_hub.hf_hub_url(self.name, name, revision=self.folder.name)
        start = 0
        while start < self.sizes[name]:
            stop = min(2 * start + _FIRST_RANGE_BYTES, self.sizes[name])
            headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
            request = get_session().stream("GET", url, headers=headers, timeout=_wait_seconds(), follow_redirects=True)
            with self._fetching(), request as response:
                hf_raise_for_status(response)
                yield from filter(None, response.iter_bytes())
                if response.status_code != 206:  # a mirror that knows no ranges has sent all of it
                    return
            start = stop

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Yields a stream of a file that need not be downloaded, for reading its header."""
        with contextlib.closing(self._pieces(name)) as pieces:  # type: ignore[type-var]
            yield io.BufferedReader(_Download(pieces))
