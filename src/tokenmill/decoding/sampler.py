"""Picks the next token of each request in a batch, through buffers that a recording can read."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch

from .. import ops
from ..runtime.buffers import StaticBuffer
from ..runtime.devices import setting, trusted
from ..runtime.memory import large_zeros
from ..runtime.replay import Replayer
from ..structured_output import Matcher
from .grammar import forbidden_tokens
from .params import SamplingParams
from .scores import Score, best_tokens
from .thinking import Thinking

_NO_LIMIT = 2**31


class LogitBias(NamedTuple):
    token_ids: np.ndarray  # int64 [biases]
    values: np.ndarray  # float32 [biases]

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> Self:
        return cls(np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32))


class Sampled(Protocol):
    params: SamplingParams  # with no setting left at None
    seed: int  # fits int64
    tokens: "array[int]"
    prompt_length: int
    stop_ids: frozenset[int]
    logit_bias: LogitBias | None
    matcher: Matcher | None
    thinking: Thinking | None


class SamplingDescriptor(NamedTuple):
    """What decides the launches of a sampling step. Steps that agree in it share one recording."""

    rows: int
    penalties: bool
    logprobs: bool
    steered: bool  # tokens are drawn from changed copies of the logits


def _is_early(request: Sampled) -> bool:
    return len(request.tokens) - request.prompt_length < request.params.min_tokens


def _constraint(request: Sampled) -> Matcher | None:
    return None if request.thinking and request.thinking.active else request.matcher


def _is_steered(request: Sampled) -> bool:
    return request.logit_bias is not None or _constraint(request) is not None or _is_early(request)


def _steer(request: Sampled, logits: np.ndarray) -> None:
    if bias := request.logit_bias:
        logits[bias.token_ids] += bias.values
    if matcher := _constraint(request):
        forbidden = forbidden_tokens(matcher.mask, len(logits))
        if request.thinking and request.thinking.exempt_id is not None:
            forbidden[request.thinking.exempt_id] = False
        np.putmask(logits, forbidden, -np.inf)
    if _is_early(request):
        stops = [token for token in request.stop_ids if token < len(logits)]
        before = logits[stops]
        logits[stops] = -np.inf
        if not logits.max() > -np.inf:  # a constraint that must end outranks min_tokens
            logits[stops] = before


class Sampler:
    def __init__(self, logits: torch.Tensor, rows: int, context: int) -> None:
        """`logits` [any, vocabulary] is where each step leaves them. A call takes up to `rows` requests."""
        device = logits.device
        self._logits = logits
        self._steered = StaticBuffer((rows, logits.shape[1]), logits.dtype, device)
        self._floats = StaticBuffer((6, rows), torch.float32, device)
        self._integers = StaticBuffer((5, rows), torch.int64, device)
        self._history = StaticBuffer((rows, context), torch.int32, device)
        self._tokens, self._logprobs = (large_zeros((rows,), dtype, device) for dtype in (torch.int32, torch.float32))
        self._settings = *self._floats.tensor, *self._integers.tensor
        self.replayer: Replayer[SamplingDescriptor, None] = Replayer(device)

    def __call__(self, requests: Sequence[Sampled], sources: Sequence[int] = ()) -> list[tuple[int, Score]]:
        """Returns each request's token and its score, which means something only if the request asks for it.

        The requests have the first rows of the logits. `sources` are later rows, to be moved there first.
        """
        for row, source in enumerate(sources):
            self._logits[row] = self._logits[source]
        rows = len(requests)
        penalized = self._send_settings(requests)
        if steered := any(map(_is_steered, requests)):
            self._steered.array[:rows] = self._logits[:rows].numpy(force=True)
            for request, logits in zip(requests, self._steered.array, strict=False):
                _steer(request, logits)
            self._steered.send(rows)
        scored = any(request.params.logprobs for request in requests)
        self.replayer.run(self.step, SamplingDescriptor(rows, penalized, scored, steered))
        self._revise(requests)
        counts = (request.params.top_logprobs * request.params.logprobs for request in requests)
        tops = [best_tokens(self._logits[row], count) if count else {} for row, count in enumerate(counts)]
        return list(zip(self._tokens.tolist(), map(Score, self._logprobs.tolist(), tops), strict=False))

    def _send_settings(self, requests: Sequence[Sampled]) -> bool:
        """Returns whether any request has penalties."""
        longest = 0
        for row, request in enumerate(requests):
            p = request.params
            length = len(request.tokens)
            penalties = p.repetition_penalty, p.presence_penalty, p.frequency_penalty
            seen = length if penalties != (1, 0, 0) else 0
            self._floats.array[:, row] = p.temperature, p.top_p, p.min_p, *penalties
            top_k = min(p.top_k or 0, _NO_LIMIT)
            self._integers.array[:, row] = top_k, request.seed, length, request.prompt_length, seen
            if seen:
                self._history.array[row, :seen], longest = request.tokens, max(longest, seen)
        self._floats.send()
        self._integers.send()
        self._history.send(len(requests), longest)
        return longest > 0

    def _revise(self, requests: Sequence[Sampled]) -> None:
        for row, (request, drawn) in enumerate(zip(requests, self._tokens.tolist(), strict=False)):
            if request.thinking and (token := request.thinking.revised(drawn)) != drawn:
                self._tokens[row] = token
                self._rescore(row)

    def rehearse(self) -> None:
        """Compiles each variant that a GPU's kernels have: for one row, for several, and for a later row alone."""
        last = min(len(self._tokens), 2) - 1
        with setting(trusted, True):
            for rows, extras in itertools.product({1, last + 1}, (False, True)):
                self.step(SamplingDescriptor(rows, extras, extras, steered=False))
            self._rescore(last)

    def _rescore(self, row: int) -> None:
        own = slice(row, row + 1)
        ops.token_logprobs(self._logits[own], self._tokens[own], out=self._logprobs[own])

    def step(self, descriptor: SamplingDescriptor) -> None:
        logits = self._logits[: descriptor.rows]
        tokens = self._tokens[: descriptor.rows]
        temperature, top_p, min_p, *strengths, top_k, seeds, positions, prompt_lengths, seen = (
            values[: descriptor.rows] for values in self._settings
        )
        penalties = ops.Penalties(self._history.tensor[: descriptor.rows], prompt_lengths, seen, *strengths)
        ops.sample(
            self._steered.tensor[: descriptor.rows] if descriptor.steered else logits,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seeds=seeds,
            positions=positions,
            penalties=penalties if descriptor.penalties else None,
            out=tokens,
        )
        if descriptor.logprobs:
            ops.token_logprobs(logits, tokens, out=self._logprobs[: descriptor.rows])
