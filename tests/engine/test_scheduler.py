from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.cache import PAGE_SIZE, PagePool
from tokenmill.engine.scheduler import Scheduler, Sequence


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 36)), max_size=12),
    st.integers(6, 20),
    st.integers(1, 80),
    st.integers(1, 5),
)
def test_every_sequence_finishes_within_the_limits_and_frees_its_pages(sizes, pages, budget, most):
    scheduler = Scheduler(PagePool(pages), budget, most)
    goals = {Sequence([0] * prompt): prompt + output for prompt, output in sizes}
    for sequence in goals:
        scheduler.add(sequence)
    while spans := scheduler.schedule():
        assert len(spans) <= most
        assert sum(stop - start for _, start, stop in spans) <= budget
        held = [page for sequence in scheduler.running for page in sequence.pages]
        assert len(set(held)) == len(held) == pages - scheduler.pool.free
        for sequence, start, stop in spans:
            assert sequence.computed == start < stop <= len(sequence.pages) * PAGE_SIZE
            sequence.computed = stop
            if stop == len(sequence.tokens):
                sequence.tokens.append(0)
            if len(sequence.tokens) == goals[sequence]:
                scheduler.remove(sequence)
    assert all(len(sequence.tokens) == goal for sequence, goal in goals.items())
    assert scheduler.pool.free == pages


def test_the_youngest_sequence_is_preempted():
    scheduler = Scheduler(PagePool(2), 64, 4)
    old, young = Sequence([0] * PAGE_SIZE), Sequence([0] * 3)
    for sequence in (old, young):
        scheduler.add(sequence)
    for sequence, _, stop in scheduler.schedule():
        sequence.computed = stop
        sequence.tokens.append(0)
    assert scheduler.schedule() == [(old, PAGE_SIZE, PAGE_SIZE + 1)]
    assert (list(scheduler.waiting), young.computed) == ([young], 0)
