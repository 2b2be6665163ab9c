"""Speculative decoding. There are no floats here, so the dtype only picks the integers' width."""

import torch

from .draw import F32, Case


def _integers(g, dtype):
    def draw(low, high, *shape, written=False):
        view, memory = g.embed(g.integers(low, high, *shape).to(torch.int64 if dtype == F32 else torch.int32), 96)
        g.guarded += [(view, memory)] * written
        return view

    return draw


def propose_ngrams(g, dtype):
    draw, rows, width, (prompt, output) = _integers(g, dtype), g.rows(60), g.randint(1, 9), (g.width(), g.width())
    call = {"drafts": draw(0, 3, rows, width, written=True), "counts": draw(0, width + 1, rows, written=True)}
    call |= {"prompts": draw(0, 4, rows, prompt), "prompt_lengths": draw(0, prompt + 1, rows)}
    call |= {"outputs": draw(0, 4, rows, output), "output_lengths": draw(0, output + 1, rows)}
    call |= {"min_ngram": g.randint(1, 3), "max_ngram": g.randint(3, 7), "max_lengths": draw(0, 2 * output, rows)}
    return call | {"step_tokens": g.choice([1024, 3 * rows + 1])}


def verify_drafts(g, dtype):
    draw, rows, width = _integers(g, dtype), g.rows(), g.randint(1, 9)
    counts = draw(0, width + 1, rows)
    call = {"drafts": draw(0, 2, rows, width), "counts": counts, "targets": draw(0, 3, int(counts.sum()))}
    return call | {"stop_ids": draw(2, 5, 2), "remaining": draw(1, 6, rows)}


def limit_thinking(g, dtype):
    draw, rows, width = _integers(g, dtype), g.rows(), g.randint(1, 9)
    call = {"tokens": draw(0, 12, rows, width, written=True), "counts": draw(0, width + 1, rows, written=True)}
    call |= {name: draw(0, 2, rows, written=True) for name in ("thinking", "stopped")}
    call |= {"output_lengths": draw(9, 20, rows, written=True), "budgets": draw(-1, 25, rows)}
    return call | {"end_id": 1, "stop_ids": draw(2, 5, 2)}


CASES = [Case(build.__name__, "random", build, True) for build in (propose_ngrams, verify_drafts, limit_thinking)]
