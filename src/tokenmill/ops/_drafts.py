"""Speculative decoding for an engine that keeps its batch in tensors. All tensors are int32 or int64.

Row b of `drafts` [sequences, width] holds the sequence's last accepted token and then its draft tokens, `counts[b]`
entries in all. A count of 0 marks an idle row.
"""

from typing import Any, NamedTuple

import torch

from ._checks import (
    INDICES,
    INT32_MAX,
    check,
    check_apart,
    check_count,
    check_range,
    check_writable,
    on_host,
    optional,
    readable,
    unit_stride,
)
from ._dispatch import allocator, operator
from ._shortcut import shortcut


class VerifiedDrafts(NamedTuple):
    tokens: torch.Tensor
    counts: torch.Tensor
    stopped: torch.Tensor


def _check_counts(tokens: torch.Tensor, counts: torch.Tensor) -> None:
    check_range("counts", counts, 0, tokens.shape[1])


def _check_texts(
    drafts: Any, counts: Any, prompts: Any, prompt_lengths: Any, outputs: Any, output_lengths: Any
) -> None:
    _check_counts(drafts, counts)
    check_range("prompt_lengths", prompt_lengths, 0, prompts.shape[1])
    check_range("output_lengths", output_lengths, 0, outputs.shape[1])


def _check_targets(drafts: torch.Tensor, counts: torch.Tensor, targets: torch.Tensor) -> None:
    _check_counts(drafts, counts)
    if (total := on_host(counts).sum()) > len(targets):
        raise ValueError(f"counts sum to {total}, but targets has only {len(targets)} tokens")


_propose_ngrams = operator("propose_ngrams", mutates=["drafts", "counts"], check_values=_check_texts)
_verify_drafts = operator("verify_drafts", mutates=["tokens", "accepted", "stopped"], check_values=_check_targets)
_limit_thinking = operator(
    "limit_thinking", mutates=["tokens", "counts", "output_lengths", "thinking", "stopped"], check_values=_check_counts
)


def _check_written(matrix: str, written: dict[str, Any], **read: Any) -> None:
    """Checks the tensors that a call writes: one `matrix`, and vectors with an entry for each of its rows."""
    first = written[matrix]
    check(matrix, first, INDICES, (None, None))
    for name, tensor in written.items():
        check(name, tensor, INDICES, first.shape if name == matrix else first.shape[:1], first.device)
        check_writable(name, tensor)
        check_apart(name, tensor, **read)
        read[name] = tensor


@shortcut
def propose_ngrams(
    drafts: torch.Tensor,
    counts: torch.Tensor,
    prompts: torch.Tensor,
    prompt_lengths: torch.Tensor,
    outputs: torch.Tensor,
    output_lengths: torch.Tensor,
    *,
    min_ngram: int = 2,
    max_ngram: int = 5,
    max_lengths: torch.Tensor | None = None,
    step_tokens: int = 1024,
) -> None:
    """Extends `drafts` and `counts` in place by prompt lookup: with what followed the output's last tokens before.

    prompts, outputs: [sequences, any], with their lengths [sequences]. An output includes the draft tokens so far.
    min_ngram, max_ngram: the longest match between these wins; then the prompt before the output; then the leftmost.
        The output's last token is never a source.
    max_lengths: [sequences]; no output and its new draft tokens together get longer.
    step_tokens: rows are extended in order, while the counts so far and one token for each later row stay within it.
    """
    _check_written("drafts", {"drafts": drafts, "counts": counts})
    rows = drafts.shape[0]
    device = drafts.device
    read: dict[str, Any] = {
        "prompts": readable("prompts", prompts, INDICES, (rows, None), device),
        "prompt_lengths": readable("prompt_lengths", prompt_lengths, INDICES, (rows,), device),
        "outputs": readable("outputs", outputs, INDICES, (rows, None), device),
        "output_lengths": readable("output_lengths", output_lengths, INDICES, (rows,), device),
        "max_lengths": optional("max_lengths", max_lengths, INDICES, (rows,), device),
    }
    for name, written in (("drafts", drafts), ("counts", counts)):
        check_apart(name, written, **read)
    check_count("max_ngram", max_ngram, INT32_MAX)
    check_count("min_ngram", min_ngram, max_ngram)
    check_count("step_tokens", step_tokens, INT32_MAX)
    _propose_ngrams(drafts, counts, *read.values(), min_ngram, max_ngram, step_tokens)


@shortcut
def verify_drafts(
    drafts: torch.Tensor,
    counts: torch.Tensor,
    targets: torch.Tensor,
    *,
    stop_ids: torch.Tensor | None = None,
    remaining: torch.Tensor | None = None,
) -> VerifiedDrafts:
    """Accepts each row's targets up to and with the first that was not drafted, which keeps the model's distribution.

    targets: [sum of counts]: what `sample` drew from the logits after each entry of `drafts`, row after row.
    stop_ids: [any]; an accepted one ends its row.
    remaining: [sequences]: tokens that each may still generate. The last of them becomes `stop_ids[0]` if there is one.

    Returns the named tuple (tokens, counts, stopped): int64 [sequences, width], the accepted tokens and then -1; int32
    [sequences], how many they are; and int32 [sequences], 1 where the last of them ends the sequence.
    """
    check("drafts", drafts, INDICES, (None, None))
    rows, width = drafts.shape
    device = drafts.device
    drafts = unit_stride(drafts)
    counts = readable("counts", counts, INDICES, (rows,), device)
    targets = readable("targets", targets, INDICES, (None,), device)
    stop_ids = optional("stop_ids", stop_ids, INDICES, (None,), device)
    remaining = optional("remaining", remaining, INDICES, (rows,), device)
    allocate = allocator(device)
    verified = VerifiedDrafts(
        tokens=allocate((rows, width), torch.int64),
        counts=allocate((rows,), torch.int32),
        stopped=allocate((rows,), torch.int32),
    )
    _verify_drafts(drafts, counts, targets, stop_ids, remaining, *verified)
    return verified


@shortcut
def limit_thinking(
    tokens: torch.Tensor,
    counts: torch.Tensor,
    output_lengths: torch.Tensor,
    thinking: torch.Tensor,
    budgets: torch.Tensor,
    end_id: int,
    *,
    stop_ids: torch.Tensor | None = None,
    stopped: torch.Tensor | None = None,
) -> None:
    """Closes reasoning blocks among the accepted `tokens` and `counts` from `verify_drafts`, in place.

    output_lengths: [sequences], with these tokens. thinking: [sequences], nonzero until a row's block is closed.
    budgets: [sequences]; if positive, the output length at which the block is closed.

    While a row thinks, a token at its budget or among `stop_ids` becomes `end_id`. The later ones become -1 and leave
    `counts` and `output_lengths`, and `stopped` is cleared. Lengths in a cache are to grow by `counts` afterwards.
    """
    written = {"tokens": tokens, "counts": counts, "output_lengths": output_lengths, "thinking": thinking}
    check("tokens", tokens, INDICES, (None, None))
    budgets = readable("budgets", budgets, INDICES, tokens.shape[:1], tokens.device)
    stop_ids = optional("stop_ids", stop_ids, INDICES, (None,), tokens.device)
    _check_written(
        "tokens", written if stopped is None else written | {"stopped": stopped}, budgets=budgets, stop_ids=stop_ids
    )
    check_count("end_id", end_id, INT32_MAX, least=0)
    _limit_thinking(*written.values(), stopped, budgets, end_id, stop_ids)
