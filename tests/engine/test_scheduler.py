import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.cache import PAGE_SIZE, PagePool, new_root
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence


def run(scheduler, goals, after_each=lambda spans: None, memory=None):
    """A page here remembers the whole prefix of each token that it was given, as real keys depend on it."""
    memory, computed = {} if memory is None else memory, 0
    for sequence in goals:
        scheduler.add(sequence)
    while spans := scheduler.schedule():
        for sequence, start, stop in spans:
            assert sequence.computed == start < stop <= len(sequence.pages) * PAGE_SIZE
            memory |= {
                (sequence.pages[p // PAGE_SIZE], p % PAGE_SIZE): sequence.tokens[: p + 1] for p in range(start, stop)
            }
            computed += stop - start
        after_each(spans)
        for sequence, _, stop in spans:
            assert all(
                memory[sequence.pages[p // PAGE_SIZE], p % PAGE_SIZE] == sequence.tokens[: p + 1] for p in range(stop)
            )
            sequence.computed = stop
            if stop == len(sequence.tokens):
                sequence.tokens.append(0)
            if len(sequence.tokens) == goals[sequence]:
                scheduler.remove(sequence)
    assert all(len(sequence.tokens) == goal for sequence, goal in goals.items())
    assert scheduler.pool.free == scheduler.pool.capacity
    return computed


_PROMPTS = st.builds(
    lambda pages, cut: [t for t in pages for _ in range(PAGE_SIZE)][cut:],
    st.lists(st.integers(0, 1), min_size=1, max_size=4),
    st.sampled_from([0, 0, 5]),
)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(_PROMPTS, st.integers(1, 36)), max_size=12),
    st.integers(7, 20),
    st.sampled_from([0, 2, 99]),
    st.integers(1, 80),
    st.integers(1, 5),
)
def test_every_sequence_reads_its_own_prefix_within_the_limits_and_frees_its_pages(work, pages, idle, budget, most):
    scheduler = Scheduler(PagePool(pages, idle), budget, most)

    def within_limits(spans):
        assert len(spans) <= most
        assert sum(stop - start for _, start, stop in spans) <= budget
        assert len({page for sequence in scheduler.running for page in sequence.pages}) == pages - scheduler.pool.free

    run(scheduler, {Sequence(prompt): len(prompt) + output for prompt, output in work}, within_limits)


@pytest.mark.parametrize("budget", [7, 512])
def test_equal_prompts_that_arrive_together_are_computed_once(budget):
    assert run(Scheduler(PagePool(99), budget, 8), {Sequence(range(67)): 70 for _ in range(5)}) == 64 + 5 * (3 + 2)


def test_another_root_shares_nothing():
    assert run(Scheduler(PagePool(99), 512, 8), {Sequence(range(40), new_root()): 41 for _ in range(2)}) == 80


def test_idle_prefixes_stay_within_their_allowance_and_the_oldest_goes_first():
    scheduler, memory = Scheduler(PagePool(1000, 4), 512, 1), {}

    def send(number):
        return run(scheduler, {Sequence([number] * 33): 34}, memory=memory)

    assert [send(number) for number in (1, 2, 1, 3, 1, 4, 1, 2)] == [33, 33, 1, 33, 1, 33, 1, 33]
    for number in range(5, 99):
        send(number)
    assert max(page for page, _ in memory) < 4 + 4


def test_the_youngest_sequence_is_preempted():
    scheduler = Scheduler(PagePool(2), 64, 4)
    old, young = Sequence([0] * PAGE_SIZE), Sequence([1] * PAGE_SIZE)
    for sequence in (old, young):
        scheduler.add(sequence)
    for sequence, _, stop in scheduler.schedule():
        sequence.computed = stop
        sequence.tokens.append(0)
    assert scheduler.schedule() == [(old, PAGE_SIZE, PAGE_SIZE + 1)]
    assert (list(young.group.waiting), young.computed) == ([young], 0)
