"""The scheduler and the cache manager together, over pages that remember what was written to them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.cache import PAGE_SIZE, PRECISIONS, KVCacheConfig, KVCacheManager, Visibility, unique_salt
from tokenmill.cache.config import PagedGroup
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import SequenceState

FULL, WINDOW, CHUNK = Visibility(), Visibility(window=20), Visibility(chunk=40)


def scheduler_with(pages, idle=0, step_tokens=512, max_sequences=8, layers=(FULL,), recurrent=False):
    config = KVCacheConfig(
        precision=PRECISIONS["auto"],
        groups=tuple(PagedGroup(visibility, pages, idle) for visibility in layers),
        context=pages * PAGE_SIZE,
        step_tokens=step_tokens,
        max_sequences=max_sequences,
        working_slots=max_sequences * recurrent,
        snapshots=4 * recurrent,
    )
    return Scheduler(KVCacheManager(config))


def run(scheduler, goals, after_each=lambda spans: None, memory=None):
    """A slot here remembers the whole prefix of the token that it was given, as real keys depend on it."""
    memory, computed, cache = {} if memory is None else memory, 0, scheduler.cache

    def slots(sequence, first_of, stop):
        tables = cache.batch_entry(sequence, 0, []).page_tables
        for group, table in enumerate(tables):
            positions = range(first_of(cache.config.groups[group].visibility), stop)
            yield from (((group, table[p // PAGE_SIZE], p % PAGE_SIZE), sequence.tokens[: p + 1]) for p in positions)

    for sequence in goals:
        scheduler.add(sequence)
    while spans := scheduler.schedule():
        for sequence, start, stop in spans:
            assert sequence.computed == start < stop
            memory |= dict(slots(sequence, lambda _, start=start: start, stop))
            computed += stop - start
        after_each(spans)
        for sequence, start, stop in spans:
            seen = slots(sequence, lambda visibility, start=start: visibility.first_key(start), stop)
            assert all(memory[slot] == prefix for slot, prefix in seen)
        for sequence, _, stop in spans:
            if stop == len(sequence.tokens):
                sequence.tokens.append(0)
            cache.commit(sequence, stop)
            if len(sequence.tokens) == goals[sequence]:
                scheduler.remove(sequence)
    assert all(len(sequence.tokens) == goal for sequence, goal in goals.items())
    assert cache.pages_used == 0
    return computed


_PROMPTS = st.builds(
    lambda pages, cut: [t for t in pages for _ in range(PAGE_SIZE)][cut:],
    st.lists(st.integers(0, 1), min_size=1, max_size=7),
    st.sampled_from([0, 0, 5]),
)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(_PROMPTS, st.integers(1, 36)), max_size=8),
    st.integers(10, 20),
    st.sampled_from([0, 2, 99]),
    st.integers(1, 80),
    st.integers(1, 5),
    st.sampled_from([[FULL], [WINDOW], [FULL, WINDOW], [FULL, WINDOW, CHUNK], [WINDOW, CHUNK]]),
    st.booleans(),
)
def test_every_sequence_reads_its_own_prefix_within_the_limits_and_frees_its_pages(
    work, pages, idle, budget, most, layers, recurrent
):
    scheduler = scheduler_with(pages, idle, budget, most, layers, recurrent)

    def within_limits(spans):
        assert len(spans) <= most
        assert sum(stop - start for _, start, stop in spans) <= budget
        tables = [
            (index, table) for index, group in enumerate(scheduler.cache.paged) for table in group._tables.values()
        ]
        assert (
            len({(i, page) for i, table in tables for page in table.pages[table.first :]}) == scheduler.cache.pages_used
        )

    run(scheduler, {SequenceState(prompt): len(prompt) + output for prompt, output in work}, within_limits)


@pytest.mark.parametrize("layers", [[FULL], [FULL, WINDOW], [CHUNK]], ids=["full", "hybrid", "chunked"])
@pytest.mark.parametrize("budget", [7, 512])
def test_equal_prompts_that_arrive_together_are_computed_once(budget, layers):
    scheduler = scheduler_with(99, step_tokens=budget, layers=layers)
    assert run(scheduler, {SequenceState(range(67)): 70 for _ in range(5)}) == 64 + 5 * (3 + 2)


def test_another_salt_shares_nothing():
    assert run(scheduler_with(99), {SequenceState(range(40), unique_salt()): 41 for _ in range(2)}) == 80


def sender(scheduler):
    memory = {}
    return lambda prompt: run(scheduler, {SequenceState(prompt): len(prompt) + 1}, memory=memory)


def test_idle_prefixes_stay_within_their_allowance_and_the_oldest_goes_first():
    send = sender(scheduler := scheduler_with(1000, idle=4))
    assert [send([number] * 33) for number in (1, 2, 1, 3, 1, 4, 1, 2)] == [33, 33, 1, 33, 1, 33, 1, 33]
    for number in range(5, 99):
        send([number] * 33)
    assert scheduler.cache.paged[0].pool.touched <= 4 + 4


def test_a_window_is_kept_near_the_end_of_a_prompt_and_where_prompts_part():
    send = sender(scheduler_with(1000, idle=1000, layers=[FULL, WINDOW]))
    system = [0] * 320
    assert [send(system + [number] * 600) for number in (1, 2, 3)] == [920, 920, 600]
    assert send(system + [1] * 400 + [4] * 10) == 10


def test_without_full_attention_a_window_is_found_wherever_it_ends():
    send = sender(scheduler_with(1000, idle=1000, layers=[WINDOW]))
    assert [send([0] * 320 + [number] * 600) for number in (1, 2)] == [920, 600]


def test_a_window_is_found_though_the_pages_before_it_are_gone():
    send = sender(scheduler_with(8, idle=8, step_tokens=16, layers=[WINDOW]))
    assert [send(list(range(330))) for _ in range(2)] == [330, 10]


def test_the_youngest_sequence_is_preempted():
    scheduler = scheduler_with(2, step_tokens=64)
    old, young = SequenceState([0] * PAGE_SIZE), SequenceState([1] * PAGE_SIZE)
    for sequence in (old, young):
        scheduler.add(sequence)
    for sequence, _, stop in scheduler.schedule():
        sequence.tokens.append(0)
        scheduler.cache.commit(sequence, stop)
    assert scheduler.schedule() == [(old, PAGE_SIZE, PAGE_SIZE + 1)]
    assert (list(young.group.waiting), young.computed) == ([young], 0)
