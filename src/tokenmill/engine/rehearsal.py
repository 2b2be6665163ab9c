"""Tiny steps that between them launch every variant of a GPU kernel that a model's steps can.

Triton compiles anew where a dimension has one entry, since that one broadcasts. So each count is tried as 1 and as 2.
"""

import itertools
from collections.abc import Iterator

import torch

from ..cache import BatchEntry, ForwardMode, ImageSpan, KVCacheConfig, SequenceImages, SequencePart, Step, StepImages
from ..cache.batch import RecentPages


def rehearsal_steps(config: KVCacheConfig, max_sampled: int, is_recurrent: bool) -> Iterator[Step]:
    """Their sequences all lie in the first page, so no page may be in use."""
    recent = RecentPages(0, [0]) if config.precision.recent else None
    for sequences, length, (sampled, kept) in itertools.product((1, 2), (1, 2), [(0, 0), (1, 0), (2, 0), (1, 1)]):
        tokens = sequences * length
        if (
            sequences > config.max_sequences
            or length > config.context
            or not sampled + kept <= tokens <= config.step_tokens
        ):
            continue
        entries = [BatchEntry([0] * length, 0, [[0]] * len(config.groups), recent)] * sequences
        first_kept = min(sampled, max_sampled)
        yield (step := Step(entries, sampled_rows=range(first_kept), hidden_rows=range(first_kept, sampled + kept)))
        if is_recurrent and config.working_slots and tokens <= max_sampled:
            yield step._replace(mode=ForwardMode.VERIFY, journal_rows=range(tokens))
            if sequences == 1 and not sampled:
                yield Step(entries, mode=ForwardMode.ACCEPT, journal_rows=range(tokens))


def rehearsal_images(step: Step, depth: int, hidden_size: int) -> Iterator[StepImages | None]:
    """Yields no images and then, if a tower gives rows of this `depth`, each way to put some into the `step`."""
    yield None
    if not depth or step.mode == ForwardMode.ACCEPT:
        return
    length = step.entries[0].stop
    rows = {b"": torch.zeros(depth, length, hidden_size, dtype=torch.float32, device="cpu")}
    for with_image, slots in itertools.product({1, len(step.entries)}, {1, length}):
        own = SequenceImages([ImageSpan(start=0, stop=slots, digest=b"", first_row=0)], margin=0, positions=None)
        parts = [SequencePart(0, length, own if i < with_image else None, rows) for i in range(len(step.entries))]
        yield StepImages.of(parts, depth, hidden_size)
