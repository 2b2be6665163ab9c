"""Sets up the store beneath the cache. The files of `cache_dir` are named for all that decides a page's bits."""

import hashlib
import importlib.metadata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from .. import runtime
from ..cache.folder import BlockFolder, private_folder
from ..cache.offload import BlockStore
from ..runtime.devices import is_gpu
from .config import EngineConfig
from .runner import ModelRunner

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = "torch", "numba", "llvmlite", "numpy"


def _states_of(files: Iterable[Path]) -> Iterator[tuple[str, int, int, int]]:
    """Hashing the weights would take as long as loading them. No program can change a file and keep its ctime."""
    for file in files:
        status = file.stat()
        yield str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _identity(options: EngineConfig, files: Sequence[Path], runners: Sequence[ModelRunner]) -> bytes:
    device = runners[0].device
    digest = hashlib.sha256()
    for source in sorted(_PACKAGE.rglob("*.py")):  # a version's number does not tell two commits apart
        digest.update(source.read_bytes())
    facts = (
        [importlib.metadata.version(library) for library in _LIBRARIES],
        torch.cuda.get_device_name(device) if device.type == "cuda" else (is_gpu(device), runtime.settings().target),
        [*_states_of(files)],
        options.quant,
        runners[0].config.precision,
        # Past a model's default context, LongRoPE's and Qwen 1's frequencies depend on the context.
        [(type(one.model).__name__, max(one.config.context, one.model.context)) for one in runners],
    )
    digest.update(repr(facts).encode())
    return digest.digest()


def offload(options: EngineConfig, files: Sequence[Path], runners: Sequence[ModelRunner]) -> BlockStore:
    """`files` are those of the model, its drafter, its adapters and its tower. The first runner is the model's."""
    store = BlockStore(None)
    if options.cache_dir is not None:
        identity = _identity(options, files, runners)
        store.folder = BlockFolder(private_folder(options.cache_dir), options.cache_dir_bytes, identity)
    runners[0].cache.offload(store, [cache for runner in runners for cache in runner.worker.caches])
    return store
