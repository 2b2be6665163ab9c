"""Speculative decoding: n-gram drafts (prompt lookup), their verification, and the thinking budget."""

import torch


def _following(prompt: list[int], output: list[int], sizes: range) -> list[int]:
    """Returns the tokens after the first match of the output's last n-gram, trying each of `sizes` in turn."""
    for size in sizes:
        for text in (prompt, output[:-1]) if size < len(output) else ():
            for start in range(len(text) - size):
                if text[start : start + size] == output[-size:]:
                    return text[start + size :]
    return []


def propose_ngrams(
    drafts: torch.Tensor,
    counts: torch.Tensor,
    prompts: torch.Tensor,
    prompt_lengths: torch.Tensor,
    outputs: torch.Tensor,
    output_lengths: torch.Tensor,
    max_lengths: torch.Tensor | None,
    min_ngram: int,
    max_ngram: int,
    step_tokens: int,
) -> None:
    for row, count in enumerate(counts.tolist()):
        output = outputs[row, : output_lengths[row]].tolist()
        token_budget = step_tokens - int(counts[: row + 1].sum()) - int(counts[row + 1 :].count_nonzero())
        max_drafts = min(drafts.shape[1] - count, token_budget if token_budget > 1 else 0)
        max_drafts = max_drafts if max_lengths is None else min(max_drafts, int(max_lengths[row]) - len(output))
        if count and max_drafts > 0:
            sizes = range(min(max_ngram, len(output)), min_ngram - 1, -1)
            found = _following(prompts[row, : prompt_lengths[row]].tolist(), output, sizes)[:max_drafts]
            drafts[row, count : count + len(found)] = drafts.new_tensor(found)
            counts[row] += len(found)


def verify_drafts(
    drafts: torch.Tensor,
    counts: torch.Tensor,
    targets: torch.Tensor,
    stop_ids: torch.Tensor | None,
    remaining: torch.Tensor | None,
    tokens: torch.Tensor,
    accepted: torch.Tensor,
    stopped: torch.Tensor,
) -> None:
    stops = [] if stop_ids is None else stop_ids.tolist()
    tokens[:] = -1
    accepted[:] = 0
    stopped[:] = 0
    for row, (count, end) in enumerate(zip(counts.tolist(), counts.cumsum(0).tolist(), strict=True)):
        for i, token in enumerate(targets[end - count : end].tolist()):
            spent = remaining is not None and i + 1 >= int(remaining[row])
            tokens[row, i] = stops[0] if spent and stops and token not in stops else token
            accepted[row] = i + 1
            stopped[row] = spent or token in stops
            if stopped[row] or (i + 1 < count and token != drafts[row, i + 1]):
                break


def limit_thinking(
    tokens: torch.Tensor,
    counts: torch.Tensor,
    output_lengths: torch.Tensor,
    thinking: torch.Tensor,
    stopped: torch.Tensor | None,
    budgets: torch.Tensor,
    end_id: int,
    stop_ids: torch.Tensor | None,
) -> None:
    stops = [] if stop_ids is None else stop_ids.tolist()
    for row, count in enumerate(counts.tolist()):
        before = int(output_lengths[row]) - count
        for i, token in enumerate(tokens[row, :count].tolist() if thinking[row] else []):
            if forced := 0 < budgets[row] <= before + i + 1 or token in stops:
                tokens[row, i] = end_id
                tokens[row, i + 1 : count] = -1
                counts[row] = i + 1
                output_lengths[row] = before + i + 1
                if stopped is not None:
                    stopped[row] = 0
            if forced or token == end_id:
                thinking[row] = 0
                break
