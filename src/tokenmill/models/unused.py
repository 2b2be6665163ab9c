"""What becomes of stored tensors that a model did not read."""

import warnings
from collections.abc import Callable, Sequence


def check_unused(name: str, unused: Sequence[str], is_inside: Callable[[str], bool], noun: str = "tensors") -> None:
    """A tensor that `is_inside` the language model is an error: without it, the model would give other answers.

    Any other, such as a value head, has no part in the logits.
    """
    if inside := [tensor for tensor in unused if is_inside(tensor)]:
        raise ValueError(
            f"the config of {name} does not match its weights: the model that it describes does not use "
            f"{len(inside)} {noun}, such as {inside[0]}"
        )
    if unused:
        warnings.warn(
            f"{name} does not use {len(unused)} {noun}, such as {unused[0]}, which lie outside its language model",
            stacklevel=2,
        )
