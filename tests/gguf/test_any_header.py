"""With any one key or tensor changed, a file of any architecture loads or is refused with a ValueError."""

import contextlib
import random

import pytest

from tokenmill.checkpoints import Config
from tokenmill.checkpoints.gguf.architectures import describe
from tokenmill.checkpoints.gguf.container import read_model
from tokenmill.checkpoints.gguf.keys import Keys
from tokenmill.checkpoints.gguf.tensors import GgufTensors
from tokenmill.layers import Loader
from tokenmill.models import family_of

from .twins import TWINS, unpack


def other_values(value):
    yield from (None, 0, 1, -1, 2**31, 0.5, float("nan"), "text", [], [1, 2])
    if isinstance(value, list):
        yield from ([0] * len(value), [1] * len(value), value[::-1], ["text"] * len(value))
    elif type(value) is int:
        yield from (value + 1, value - 1, 2 * value)


def other_entries(entry):
    """Each takes no more bytes than the entry does."""
    yield None
    block = entry.type.block
    for shape in (entry.shape[1:], (*entry.shape[:-1], block), (1, *entry.shape[1:]), (entry.rows, entry.shape[-1])):
        if shape and shape[-1] % block == 0 and shape != entry.shape:
            yield entry._replace(shape=shape)


def changes_of(metadata, entries):
    """Returns pairs of changes, to the metadata and to the tensors."""
    keys = [key for key in metadata.values if key.startswith(metadata.text("general.architecture") + ".")]
    first_of_its_kind = {name.split(".", 2)[-1] if "blk." in name else name: name for name in reversed(entries)}
    return [({key: other}, {}) for key in keys for other in other_values(metadata.values[key])] + [
        ({}, {name: other}) for name in first_of_its_kind.values() for other in other_entries(entries[name])
    ]


def load(metadata, entries):
    keys = Keys(metadata, {name: entry for name, entry in entries.items() if entry})
    architecture, config = describe(keys)
    tensors = GgufTensors(keys, architecture, config)
    family_of(config)(config).load(Loader(tensors, None, lambda name: None))


@pytest.mark.parametrize("count", [5, pytest.param(None, marks=pytest.mark.exhaustive)], ids=["some", "all"])
@pytest.mark.parametrize("name", TWINS)
def test_one_change_to_a_header(name, count, tmp_path):
    metadata, entries = read_model(unpack(name, tmp_path))
    load(metadata, entries)
    changes = changes_of(metadata, entries)
    failures = []
    for values, tensors in random.Random(name).sample(changes, count) if count else changes:
        try:
            with contextlib.suppress(ValueError):
                load(Config(metadata.values | values, metadata.origin), entries | tensors)
        except Exception as error:
            failures.append((values, {name: entry and entry.shape for name, entry in tensors.items()}, repr(error)))
    assert not failures, "\n".join(map(str, failures))
