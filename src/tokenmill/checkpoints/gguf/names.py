"""An architecture's tables, written out as links between whole names, for reading files and for writing them."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..config import Config
from .architecture import Architecture, Fused, Joined, Rule, Table
from .transforms import Transform

EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")  # the index for which a link's name has {}
_SUFFIXES = ("", ".weight", ".bias")


class Link(NamedTuple):
    """One way in which a file may hold a tensor. Most links of an architecture are not used by any one file."""

    name: str | None  # in transformers, with {} for an expert; None if the stored tensor is skipped
    stored: tuple[str, ...]  # in the file: one name, unless there is a `join`
    transforms: tuple[Transform, ...] = ()
    join: Callable[..., torch.Tensor] | None = None
    part: int = 0  # which of the `parts` of a fused tensor
    parts: int = 1

    @property
    def is_invertible(self) -> bool:
        """Whether `transforms` alone make the stored tensor from transformers' one."""
        return self.name is not None and self.join is None and self.parts == 1


def _links_of(architecture: Architecture, table: Table, theirs: str, ours: str) -> Iterator[Link]:
    """`theirs` and `ours` are the prefixes of the table's names, in the file and in transformers."""

    def link(key: str, suffix: str) -> Link:
        rule = table[key]
        stored = theirs + key + suffix
        if rule is None:
            return Link(name=None, stored=(stored,))
        assert not isinstance(rule, Fused), f"{key} is both fused and a part"
        rule = Rule(rule) if isinstance(rule, str) else rule
        name = (rule.name[1:] if rule.name.startswith("/") else ours + rule.name) + suffix
        if isinstance(rule, Joined):
            return Link(name=name, stored=(stored, *(theirs + key + suffix for key in rule.others)), join=rule.join)
        return Link(name=name, stored=(stored,), transforms=architecture.transforms(stored, rule))

    for key, rule in table.items():
        for suffix in _SUFFIXES:
            if not isinstance(rule, Fused):
                yield link(key, suffix)
                continue
            for index, part in enumerate(rule.parts):
                yield link(part, suffix)._replace(stored=(theirs + key + suffix,), part=index, parts=len(rule.parts))


def links(architecture: Architecture, config: Config) -> Iterator[Link]:
    """Yields every link of the model that `config` describes. A family's own come after the usual ones."""
    yield from _links_of(architecture, architecture.outer_table(config), "", "")
    for index in range(config.count("num_hidden_layers") + config.integer("num_nextn_predict_layers", 0)):
        table = architecture.block_table(config, index)
        yield from _links_of(architecture, table, f"blk.{index}.", f"{architecture.block_name(config, index)}.")
