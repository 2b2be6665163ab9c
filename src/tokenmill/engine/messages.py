"""What rank 0 tells the other ranks to do. A message is a record of integers, and travels as one small tensor."""

from typing import NamedTuple, TypeAlias, get_args

import torch

from ..cache import BatchDescriptor, ForwardMode


class ExecuteModel(NamedTuple):
    """Run a step. Its batch, its images and its copies of recurrent state follow in a message of their own."""

    tokens: int
    sequences: int
    sampled: int
    outputs: int
    mode: int
    longest: int  # sequence, in tokens
    state_copies: int
    image_depth: int = 0  # this and the next two as in `StepImages`, or 0 for a step that has only text
    image_slots: int = 0
    image_spans: int = 0

    @property
    def descriptor(self) -> BatchDescriptor:
        return BatchDescriptor(
            tokens=self.tokens,
            sequences=self.sequences,
            sampled=self.sampled,
            outputs=self.outputs,
            mode=ForwardMode(self.mode),
        )


class ComputeLogits(NamedTuple):
    """Take part in the head's product, for hidden states that follow."""

    rows: int
    hidden_size: int


Message: TypeAlias = ExecuteModel | ComputeLogits

_KINDS = get_args(Message)
_WORDS = 2 + max(len(kind._fields) for kind in _KINDS)  # the executor's number, the kind, and the fields


def blank_message() -> torch.Tensor:
    return torch.zeros(_WORDS, dtype=torch.int64, device="cpu")


def encode_message(executor: int, message: Message) -> torch.Tensor:
    words = [executor, _KINDS.index(type(message)), *message]
    return torch.tensor(words + [0] * (_WORDS - len(words)), dtype=torch.int64, device="cpu")


def decode_message(words: torch.Tensor) -> tuple[int, Message]:
    """Returns the number of the executor that the message is for, and the message."""
    executor, kind, *fields = words.tolist()
    return executor, _KINDS[kind](*fields[: len(_KINDS[kind]._fields)])
