"""Triton 3.6 takes a tuple that holds None or a string, but fails to compare it with None, as later versions do."""

from collections.abc import Sequence
from typing import Any

from triton.language import core


def allow_any_constant_in_tuples() -> None:
    """Patches Triton's tuples to take None and strings, only in a version where that would be an error."""
    try:
        core.tuple([None, ""])
    except AttributeError:
        original = core._type_for_tuple_values

        def type_for(values: Sequence[Any], fields: Any = None) -> Any:
            return original([core.constexpr(x) if x is None or isinstance(x, str) else x for x in values], fields)

        core._type_for_tuple_values = type_for
