"""What a transformers model may ask of an attention function."""

from collections.abc import Mapping
from typing import Any

# A model hands its own arguments down to every layer. These ones have done their work by then.
_SPENT = frozenset(["position_ids", "cache_position", "token_type_ids", "labels", "num_items_in_batch"])


def uses_interface(model_class: Any) -> bool:
    """False if the class has an attention of its own, which no name can replace."""
    return bool(model_class._can_set_attn_implementation())


def check_options(dropout: float, others: Mapping[str, Any]) -> None:
    """Refuses dropout, and any data among the keywords that an attention function did not take, which are `others`."""
    if dropout:
        raise ValueError("tokenmill's attention has no dropout; call model.eval()")
    if others.get("output_attentions"):
        raise ValueError('tokenmill never forms attention weights; output_attentions needs attn_implementation="eager"')
    for name, value in others.items():
        if name not in _SPENT and not isinstance(value, bool | int | float | str | None):
            raise ValueError(f"tokenmill's attention cannot honour `{name}`")
