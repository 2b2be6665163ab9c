"""The ways to name a model on the Hugging Face Hub, and the choice among a repository's GGUF files."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import unquote

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>(?:\w[^/]*/)*\w[^/]*\.gguf)"
_TAG = r"(?::(?P<tag>\w[\w.-]*))?"
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://")
_FORMS = [
    re.compile(rf"(?P<repository>(?:\w[\w.-]*/)?\w[\w.-]*)(?<!\.gguf){_TAG}"),
    re.compile(rf"{_REPOSITORY}/{_FILE}"),
]
_PAGE = re.compile(rf"{_REPOSITORY}/(?:tree|blob|resolve)/(?P<revision>\w[\w.%-]*)(?:/{_FILE})?")
_PRECISION = re.compile(r"(?<![^-._/])(?:UD-)?(?:BF16|F16|F32|[IT]?Q\d(?:_[0-9A-Z]+)+|[MN][XV]FP4)(?![^-./])")
_ENDING = r"(-00001-of-\d{5})?\.gguf$"
_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    file: str | None = None
    tag: str | None = None  # the precision in a GGUF file's name

    @property
    def is_gguf(self) -> bool:
        return bool(self.file or self.tag)


def parse_name(name: str) -> HubName | None:
    """Reads OWNER/REPO, perhaps with :TAG or /FILE.gguf, or the URL of a repository or of a GGUF file in it."""
    forms = _FORMS
    if host := _HOST.match(name):
        name = unquote(re.split("[?#]", name[host.end() :])[0].rstrip("/").replace("%2F", "%252F"))
        forms = [_PAGE, *_FORMS]
    if (found := next(filter(None, (form.fullmatch(name) for form in forms)), None)) is None:
        return None
    parts = found.groupdict()
    return HubName(**parts | {"revision": unquote(parts.get("revision") or "") or None})  # type: ignore[arg-type]


def precision_in(name: str) -> str | None:
    """Returns the precision that a GGUF file's name shows, such as Q4_K_M."""
    return next(reversed(_PRECISION.findall(name.upper())), None)


def is_projector(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in name.rpartition("/")[2].lower()


def gguf_models(names: Collection[str]) -> list[str]:
    """Returns the GGUF files that are models, with only the first part of one that is split."""
    models = (name for name in names if name.endswith(".gguf") and not is_projector(name))
    return sorted(name for name in models if not re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", name))


def choose_gguf(repository: str, names: Collection[str], tag: str | None) -> str:
    """Returns the model whose name ends in the tag. Without one, it is the only model, or that in Q4_K_M."""
    models = gguf_models(names)
    if tag in (None, "latest") and len(models) == 1:
        return models[0]
    tag = _DEFAULT_TAG if tag in (None, "latest") else tag
    ending = [name for name in models if re.search(rf"(^|[-._/]){re.escape(str(tag))}{_ENDING}", name, re.IGNORECASE)]
    exact = [name for name in models if precision_in(name) == str(tag).upper()]
    if len(matches := [name for name in ending if name in exact] or ending or exact) == 1:
        return matches[0]
    if matches:
        raise ValueError(
            f"{repository} has several files in {tag}; name one in full, such as {repository}/{matches[0]}"
        )
    tags = ", ".join(sorted({precision_in(name) or name for name in models})) or "none"
    raise FileNotFoundError(f"{repository} has no GGUF file in {tag}; it has {tags}")


def _family_name(name: str) -> str:
    """Returns what is left of a GGUF file's name without its folder, its precision and the words of a projector."""
    stem = _PRECISION.sub("", re.sub(_ENDING, ".", name.rpartition("/")[2]).upper())
    return re.sub(r"MMPROJ|MODEL|[\W_]", "", stem)


def choose_projector(model: str, names: Collection[str]) -> str | None:
    """Returns the mmproj file that belongs to a GGUF `model`, in the most precise of its usual forms.

    That is one that is named after the model or, if all models here are forms of this one, the only other.
    """
    projectors = sorted(filter(is_projector, names))
    family = _family_name(model)
    own = [name for name in projectors if _family_name(name) == family]
    is_alone = {*map(_family_name, gguf_models(names))} <= {family} and len({*map(_family_name, projectors)}) == 1
    ranks = {"F16": 0, "BF16": 1, "F32": 2}
    candidates = own or (projectors if is_alone else [])
    return min(candidates, key=lambda name: ranks.get(precision_in(name) or "", len(ranks)), default=None)
