"""No config says all that a model does, so a model has to show that the engine's way of running it changes nothing."""

from collections.abc import Callable, Sequence

import torch

from ... import ops
from ...cache import PAGE_SIZE, PRECISIONS, BatchEntry, ForwardBatch, KVCacheSpec, KVPages, Step
from .architecture import Unsupported
from .attention import NextCache

_LENGTH = 6
_STEPS = [(range(4), range(1)), (range(4, 6), range(1, 6))]  # the positions that each of two sequences brings
_TOLERANCE = 2e-3  # of the log-probabilities' standard deviation; both sides are float32


def sample_tokens(vocab_size: int) -> torch.Tensor:
    """[2, length]. Ids from the middle, since either end tends to hold special tokens."""
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size // 4, vocab_size // 2 + 1, (2, _LENGTH), generator=seeded)


def _batch(tokens: torch.Tensor, spans: Sequence[range]) -> ForwardBatch:
    """Sequence i has page i."""
    entries = [
        BatchEntry(token_ids=tokens[index, span].tolist(), start=span.start, page_tables=[[index]])
        for index, span in enumerate(spans)
    ]
    return ForwardBatch.build(Step(entries, hidden_rows=range(sum(map(len, spans)))))


def run_trial(
    step: Callable[[ForwardBatch, NextCache], torch.Tensor], tokens: torch.Tensor, expected: torch.Tensor
) -> list[KVCacheSpec]:
    """Feeds `tokens` to `step` side by side and in pieces, and compares its logits. Returns what each layer caches.

    That finds state outside attention, positions taken from the row, and attention that bypasses the interface.
    """
    layers: list[tuple[KVCacheSpec, KVPages]] = []

    def new_cache(state: KVCacheSpec) -> KVPages:
        layers.append((state, state.allocate(len(tokens), PRECISIONS["f32"])))
        return layers[-1][1]

    known = (cache for _, cache in layers)
    logits = torch.empty_like(expected)
    with ops.use_reference():  # so that no kernel is compiled for this alone
        for spans, next_cache in zip(_STEPS, (new_cache, lambda _: next(known)), strict=True):
            batch = _batch(tokens, spans)
            logits[batch.slot_mappings[0] // PAGE_SIZE, batch.positions] = step(batch, next_cache)
    if not layers:
        raise Unsupported("it never calls transformers' attention interface")
    expected = expected.log_softmax(-1)
    possible = expected > -1e4  # some models rule tokens out
    error = (logits.log_softmax(-1) - expected)[possible].abs().max() if possible.any() else torch.nan
    if not error <= _TOLERANCE * expected[possible].std():
        raise Unsupported(f"in a trial over a paged cache, its log-probabilities were off by {error:.2g}")
    return [state for state, _ in layers]
