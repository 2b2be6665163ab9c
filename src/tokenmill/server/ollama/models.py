"""How Ollama describes its models."""

import hashlib

from ..model_pool import Choice
from ..schemas import Object
from ..served_model import ServedModel

_NEVER = "9999-01-01T00:00:00Z"  # a model is unloaded only to make room


def _details(choice: Choice) -> Object:
    card = choice.offer.card
    return {
        "parent_model": choice.offer.name if choice.lora else "",
        "format": card.file_format,
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": "",
        "quantization_level": card.precision.upper(),
    }


def listed(choice: Choice) -> Object:
    """Clients use the digest only to tell models apart, so it is that of the name."""
    return {
        "name": choice.name,
        "model": choice.name,
        "modified_at": choice.offer.since.isoformat(),
        "size": choice.offer.card.stored_bytes,
        "digest": hashlib.sha256(choice.name.encode(errors="replace")).hexdigest(),
        "details": _details(choice),
    }


def running(choice: Choice, model: ServedModel) -> Object:
    loaded = model.loaded
    on_gpu = loaded.weight_bytes * (loaded.device.type == "cuda")
    sizes = {"size": loaded.weight_bytes, "size_vram": on_gpu, "context_length": loaded.context}
    return listed(choice) | sizes | {"expires_at": _NEVER}


def shown(choice: Choice) -> Object:
    card = choice.offer.card
    generates = card.task == "generate"
    able = {
        "completion": generates,
        "tools": generates,
        "vision": card.takes_images,
        "thinking": generates and card.reasons,
        "insert": generates and card.fills_in,
        "embedding": card.task == "embed",
    }
    context = {f"{card.architecture}.context_length": card.context} if card.context else {}
    return {
        "modified_at": choice.offer.since.isoformat(),
        "details": _details(choice),
        "model_info": {"general.architecture": card.architecture, "general.basename": choice.name} | context,
        "capabilities": [name for name, has in able.items() if has],
    }
