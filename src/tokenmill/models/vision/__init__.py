"""Vision towers: one file for each family, which is found by itself."""

import functools

from ...checkpoints import Config
from ...discovery import subclasses_in
from .base import Vision


@functools.cache
def _families() -> dict[str, type[Vision]]:
    found = subclasses_in(__name__, Vision, "names")  # type: ignore[type-abstract]
    return {name: family for family in found for name in family.names}


def vision_of(config: Config) -> type[Vision] | None:
    """Returns the tower of a multimodal config, if it has one that runs here."""
    return _families().get(config.text("model_type", "")) if "vision_config" in config else None


__all__ = ["Vision", "vision_of"]
