"""The models in the cache that all Hugging Face libraries share."""

import collections
import shutil
from collections.abc import Sequence
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import CachedFileInfo, CachedRepoInfo, constants, errors

from .gguf import part_names
from .names import choose_gguf, gguf_models, parse_name, precision_in


class CachedModel(NamedTuple):
    name: str  # as a command takes it
    size: int
    modified: float


def _repositories() -> dict[str, CachedRepoInfo]:
    try:
        found = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    except errors.CacheNotFound:
        return {}
    return {repository.repo_id: repository for repository in found if repository.repo_type == "model"}


def _files(repository: CachedRepoInfo) -> dict[str, list[CachedFileInfo]]:
    """Returns each file's copies in all revisions, by its path in the repository."""
    files = collections.defaultdict(list)
    for revision in repository.revisions:
        for file in revision.files:
            files[file.file_path.relative_to(revision.snapshot_path).as_posix()].append(file)
    return files


def _model_of(name: str, files: Sequence[CachedFileInfo]) -> CachedModel:
    blobs = {file.blob_path: file.size_on_disk for file in files}
    return CachedModel(name=name, size=sum(blobs.values()), modified=max(file.blob_last_modified for file in files))


def _gguf_name(repository: str, file: str, models: Sequence[str]) -> str:
    tag = precision_in(file)
    is_unique = tag and sum(precision_in(other) == tag for other in models) == 1
    return f"{repository}:{tag}" if is_unique else f"{repository}/{file}"


def cached_models() -> list[CachedModel]:
    """Lists each GGUF model, and each repository that has weights in safetensors."""
    listed = []
    for name, repository in _repositories().items():
        files = _files(repository)
        models = gguf_models(files)
        for model in models:
            parts = [copy for part in part_names(model) for copy in files.get(part, ())]
            listed.append(_model_of(_gguf_name(name, model, models), parts))
        if any(file.endswith(".safetensors") for file in files):
            listed.append(
                _model_of(name, [copy for file in files if not file.endswith(".gguf") for copy in files[file]])
            )
    return sorted(listed, key=lambda model: model.name.lower())


class Removal(NamedTuple):
    repository: CachedRepoInfo
    files: list[str] | None  # None is all of it

    def carry_out(self) -> int:
        """Returns the bytes that are freed."""
        files = _files(self.repository)
        if self.files is None:
            shutil.rmtree(self.repository.repo_path)
            return self.repository.size_on_disk
        kept = {copy.blob_path for name in files if name not in self.files for copy in files[name]}
        doomed = [copy for name in self.files for copy in files.get(name, ())]
        blobs = {copy.blob_path: copy.size_on_disk for copy in doomed if copy.blob_path not in kept}
        own = [
            blob for blob in blobs if blob.is_relative_to(self.repository.repo_path.resolve())
        ]  # a link may lead out
        for path in [*(copy.file_path for copy in doomed), *own]:
            path.unlink(missing_ok=True)
        return sum(blobs[blob] for blob in own)


def removal_of(name: str) -> Removal:
    """Finds what a name stands for, in all revisions: one GGUF model, or else a whole repository."""
    named = parse_name(name)
    if named is None or (repository := _repositories().get(named.repository)) is None:
        raise FileNotFoundError(f"{name} is not in the cache; `tokenmill list` shows what is")
    if named.revision not in (None, "main"):
        raise ValueError(f"{name} names a revision, but a model is removed in all its revisions")
    if not named.is_gguf:
        return Removal(repository, None)
    files = _files(repository)
    file = named.file or choose_gguf(f"the cache of {named.repository}", files, named.tag)
    if file not in files:
        raise FileNotFoundError(f"{name} is not in the cache; `tokenmill list` shows what is")
    return Removal(repository, part_names(file))
