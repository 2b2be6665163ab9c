"""Picks the next token of each request in a batch, through buffers that a recording can read."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from .. import ops
from ..formats.memory import large_zeros
from ..kernels.replay import Replayer
from .params import SamplingParams

_NO_LIMIT = 2**31


class Sampled(Protocol):
    params: SamplingParams  # with no setting left at None
    seed: int  # fits int64
    tokens: "array[int]"
    prompt_length: int


class Shape(NamedTuple):
    rows: int
    penalties: bool
    logprobs: bool


class Sampler:
    def __init__(self, logits: torch.Tensor, context: int) -> None:
        """`logits` [most rows, vocabulary] is where each step leaves them."""
        rows = len(logits)
        self._logits = logits
        self._floats, self._integers = np.zeros((6, rows), np.float32), np.zeros((5, rows), np.int64)
        self._history = large_zeros((rows, context), torch.int32)
        self._tokens, self._logprobs = torch.zeros(rows, dtype=torch.int32), torch.zeros(rows, dtype=torch.float32)
        self._settings = *torch.from_numpy(self._floats), *torch.from_numpy(self._integers)
        self.replayer: Replayer[Shape, None] = Replayer()

    def __call__(self, requests: Sequence[Sampled]) -> tuple[list[int], list[float]]:
        """The tokens and, meaningful only for requests that ask for them, their log-probabilities."""
        rows, penalized = len(requests), False
        for row, request in enumerate(requests):
            p, length = request.params, len(request.tokens)
            penalties = p.repetition_penalty, p.presence_penalty, p.frequency_penalty
            seen = length if penalties != (1, 0, 0) else 0
            self._floats[:, row] = p.temperature, p.top_p, p.min_p, *penalties
            top_k = min(p.top_k or 0, _NO_LIMIT)
            self._integers[:, row] = top_k, request.seed, length, request.prompt_length, seen
            if seen:
                self._history.numpy()[row, :seen], penalized = request.tokens, True
        self.replayer.run(self.step, Shape(rows, penalized, any(request.params.logprobs for request in requests)))
        return self._tokens.tolist()[:rows], self._logprobs.tolist()[:rows]

    def step(self, shape: Shape) -> None:
        logits, tokens = self._logits[: shape.rows], self._tokens[: shape.rows]
        temperature, top_p, min_p, *strengths, top_k, seeds, positions, prompt_lengths, seen = (
            values[: shape.rows] for values in self._settings
        )
        penalties = ops.Penalties(self._history[: shape.rows], prompt_lengths, seen, *strengths)
        ops.sample(
            logits,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seeds=seeds,
            positions=positions,
            penalties=penalties if shape.penalties else None,
            out=tokens,
        )
        if shape.logprobs:
            ops.token_logprobs(logits, tokens, out=self._logprobs[: shape.rows])
