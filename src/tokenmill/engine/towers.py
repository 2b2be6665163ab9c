"""Finds and loads a model's vision tower. A model whose tower cannot be used still takes text."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..chat import ChatEncoder
from ..checkpoints import Checkpoint, Tensors, Tokenizer
from ..checkpoints.gguf.projector import Projector
from ..images import ImageReader
from ..layers import Loader, Placement
from ..models import Decoder, Model
from ..models.footprint import in_units
from ..models.vision import Vision, vision_of
from ..progress import stage
from .config import EngineConfig
from .placement import room_for_weights
from .ranks import Ranks


class Tower(NamedTuple):
    """A tower whose settings have been checked."""

    vision: Vision
    reader: ImageReader
    tensors: Callable[[], Tensors]
    stored_bytes: Callable[[], int]
    file: Path | None = None  # if it is not in the model's own


def _reader(vision: Vision, tokenizer: Tokenizer, options: EngineConfig) -> ImageReader:
    """A slot's id matters only to users, since its embedding is replaced. Gemma 3's may lie outside the vocabulary."""
    processor = vision.processor
    if processor.marker not in tokenizer.added_ids:
        raise ValueError(f"its tokenizer lacks the token {processor.marker}")
    slot_id = tokenizer.added_ids.get(processor.slot, 0)
    slot_id = slot_id if slot_id < vision.text.vocab_size else 0
    return ImageReader(processor, slot_id, options.max_image_pixels, options.allowed_media_domains or ())


def _tower_bytes(checkpoint: Checkpoint, model: Decoder) -> int:
    return sum(one.nbytes for one in checkpoint.inventory() if one.name.removeprefix("model.").startswith(model.towers))


def _open(checkpoint: Checkpoint, model: Model, tokenizer: Tokenizer, options: EngineConfig) -> Tower:
    if not options.vision:
        raise ValueError("it was loaded without vision")
    if options.mmproj and not checkpoint.gguf_file:
        raise ValueError("mmproj is for a model in a GGUF file")
    if not isinstance(model, Decoder) or not model.has_head:
        raise ValueError("it reads only text")
    if not checkpoint.gguf_file:
        if (family := vision_of(checkpoint.config)) is None:
            has_tower = "vision_config" in checkpoint.config
            raise ValueError("its vision tower is not supported" if has_tower else "it reads only text")
        vision = family(checkpoint.config, checkpoint.image_settings(), model)
        vision.rope_axes()
        reader = _reader(vision, tokenizer, options)
        return Tower(vision, reader, checkpoint.tensors, lambda: _tower_bytes(checkpoint, model))
    file = Path(options.mmproj).expanduser() if options.mmproj else checkpoint.projector_file()
    if file is None:
        raise ValueError("no mmproj file lies beside it; if it has one, name that with mmproj (--mmproj)")
    projector = Projector(file, checkpoint.config)
    family = vision_of(projector.config)
    assert family
    vision = family(projector.config, projector.settings, model)
    vision.rope_axes()
    return Tower(vision, _reader(vision, tokenizer, options), lambda: projector, lambda: file.stat().st_size, file)


def _refusal(error: Exception, name: str, options: EngineConfig) -> str:
    """Returns why a model takes no images, or raises that if an option has asked for a tower."""
    if options.mmproj:
        raise ValueError(f"{name} cannot take images: {error}") from error
    return str(error)


def open_tower(checkpoint: Checkpoint, model: Model, tokenizer: Tokenizer, options: EngineConfig) -> Tower | str:
    """Returns the model's tower, or the reason why it takes no images."""
    try:
        return _open(checkpoint, model, tokenizer, options)
    except (ValueError, OSError) as error:
        return _refusal(error, checkpoint.name, options)


def load_tower(tower: Tower, name: str, options: EngineConfig, placement: Placement, progress: bool) -> Tower | str:
    """Loads a tower whole, and in the precision in which it is stored. Returns it, or why that failed."""
    try:
        if (needed := tower.stored_bytes()) > room_for_weights(placement.device, 1):
            raise ValueError(f"there is no memory left for its vision tower of {in_units(needed)}")
        with stage("Loading its vision tower", progress) as report:
            whole = Placement(placement.device, placement.activation_dtype)
            tower.vision.load(Loader(tower.tensors(), None, report, whole))
    except (ValueError, OSError) as error:
        return _refusal(error, name, options)
    return tower


def attach_tower(tower: Tower | str, model: Model, chat: ChatEncoder, ranks: Ranks | None) -> tuple[Vision | None, int]:
    """Prepares the chat and the text model for images. Returns the tower, if this rank has one, and its `longest_span`.

    Only the first rank has it, so the others learn from that one how positions and steps are laid out.
    """
    if isinstance(tower, str):
        chat.image_refusal = tower
        vision = None
    else:
        chat.take_images(tower.reader)
        vision = tower.vision
    layout = (vision.rope_axes(), vision.longest_span) if vision else ((), 0)
    axes, longest_span = ranks.coordinator.control.all_gather_object(layout)[0] if ranks else layout
    if axes:
        assert isinstance(model, Decoder)
        model.rotary.axes = axes
    return vision, longest_span
