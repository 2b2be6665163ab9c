"""Requests take turns. Waits are counted in steps, on a scheduler without a model."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.cache import PAGE_SIZE
from tokenmill.engine.sequence import SequenceGroup, SequenceState

from .test_scheduler import scheduler_with

_distinct = itertools.count(1)


class Pausable(SequenceGroup):
    paused = False


class Simulation:
    def __init__(self, pages=10_000, step_tokens=512, max_sequences=64, **cache):
        self.scheduler = scheduler_with(pages, pages, step_tokens, max_sequences, **cache)
        self.sizes = []  # of each step
        self.ended = []  # requests, in order

    def send(self, prompt=8, output=4, n=1, prompts=1, client=None, shared=0):
        group = Pausable(client)
        for _ in range(prompts):
            tokens = [0] * shared + [next(_distinct)] * (prompt - shared)
            for _ in range(n):
                self.scheduler.add(SequenceState(tokens, group=group, max_tokens=output))
        return group

    def step(self):
        spans = self.scheduler.schedule()
        self.sizes.append(sum(stop - start for _, start, stop in spans))
        for span in spans:
            sequence = span.sequence
            assert not sequence.blocked
            assert sequence.computed == span.start < span.stop
            if span.stop == len(sequence.tokens):
                sequence.tokens.append(next(_distinct))
            self.scheduler.cache.commit(sequence, span.stop)
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)
                self.ended += [sequence.group] * (not sequence.group.unfinished)
        return spans

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def steps_until_done(self, *groups):
        began = len(self.sizes)
        while any(group.unfinished for group in groups):
            assert self.step(), "nothing can run"
            assert len(self.sizes) - began < 100_000
        return len(self.sizes) - began


HEAVY = {
    "samples": {"n": 128, "output": 300},
    "prompts": {"prompts": 500, "output": 16},
    "long prompt": {"prompt": 30_000},
    "long prompts": {"prompt": 2000, "prompts": 100},
    "samples of a long prompt": {"prompt": 2000, "n": 128, "output": 50},
}


@pytest.mark.parametrize("client", ["the same", "another"])
@pytest.mark.parametrize("pages", [10_000, 30_016 // PAGE_SIZE], ids=["roomy", "full"])
@pytest.mark.parametrize("heavy", HEAVY)
def test_a_small_request_is_not_held_up_by_a_heavy_one(heavy, pages, client):
    simulation = Simulation(pages)
    large = simulation.send(**HEAVY[heavy], client="the same")
    simulation.run(6)
    for _ in range(3):
        assert simulation.steps_until_done(simulation.send(prompt=40, client=client)) <= 5
        simulation.step()
    assert large.unfinished
    simulation.steps_until_done(large)


def test_a_long_prompt_goes_in_small_chunks_only_beside_a_short_request():
    simulation = Simulation()
    simulation.send(prompt=30_000)
    simulation.run(2)
    simulation.steps_until_done(simulation.send(prompt=8))
    simulation.run(1)
    assert simulation.sizes == [512, 512, 8 + 64, 65, 65, 65, 512]


@pytest.mark.parametrize(("client", "output"), [("the same", 4), ("another", 5000)])
def test_many_long_requests_give_up_a_place(client, output):
    simulation = Simulation()
    for _ in range(100):
        simulation.send(output=5000, client="the same")
    simulation.run(5)
    late = simulation.send(output=output, client=client)
    simulation.run(2)
    assert (late.running, simulation.scheduler.preemptions) == (1, 1)


@pytest.mark.parametrize("clients", [1, 200])
@pytest.mark.parametrize("shape", [{"prompt": 128}, {"prompt": 2000}, {"prompt": 20, "n": 8}], ids=str)
def test_equal_requests_are_served_in_order_with_no_work_lost(shape, clients):
    simulation = Simulation()
    groups = [simulation.send(**shape, output=40, client=number % clients) for number in range(100)]
    simulation.steps_until_done(*groups)
    assert simulation.ended == groups
    assert simulation.scheduler.preemptions == 0
    assert simulation.sizes[0] == 512 or shape.get("n")


def test_requests_of_like_sizes_fill_their_steps():
    simulation = Simulation()
    for prompt in range(60, 200, 5):
        simulation.send(prompt=prompt, output=40)
    simulation.run(6)
    assert simulation.sizes == [512] * 6


def test_long_prompts_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation()
    small = simulation.send(output=30)
    simulation.steps_until_done(small, *(simulation.send(4016, 1, shared=4000, client=client) for client in range(8)))
    assert sum(simulation.sizes) == 8 + 29 + 4000 + 8 * 16


def test_a_conversation_that_is_cached_goes_before_a_shorter_one_that_is_not():
    simulation = Simulation()
    simulation.steps_until_done(simulation.send(prompt=9000, shared=9000))
    simulation.send(prompt=8000)
    assert simulation.steps_until_done(simulation.send(prompt=9010, shared=9000, output=1)) == 1


@pytest.mark.parametrize("pages", [10_000, 130])
def test_a_flood_of_small_requests_starves_no_large_one(pages):
    simulation = Simulation(pages, step_tokens=64)
    simulation.send(output=3)
    simulation.step()
    large = simulation.send(prompt=2060)
    for _ in range(1500):
        if not large.unfinished:
            break
        simulation.send(prompt=64, output=3)
        simulation.step()
    assert not large.unfinished


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("shape", [{"prompt": 3000}, {"output": 400}], ids=str)
def test_a_request_that_small_ones_displace_again_and_again_still_ends(shape, recurrent):
    simulation = Simulation(max_sequences=4, recurrent=recurrent)  # whose state is lost with its place
    large = simulation.send(**shape)
    for _ in range(600):
        while len(simulation.scheduler.groups) < 7:
            simulation.send(prompt=40, output=8)
        simulation.step()
    assert not large.unfinished
    assert simulation.scheduler.preemptions < 12


def test_a_request_that_is_not_read_gives_way_and_goes_on_later():
    simulation = Simulation(max_sequences=2)
    unread = simulation.send(n=2, output=50)
    simulation.run(3)
    unread.paused = True
    assert simulation.step() == []
    assert simulation.steps_until_done(simulation.send(n=2, output=50)) == 50
    unread.paused = False
    assert simulation.steps_until_done(unread) == 47


_REQUEST = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from([1, 5, 16, 33, 150]),
        "output": st.sampled_from([1, 3, 40]),
        "n": st.integers(1, 4),
        "prompts": st.integers(1, 3),
        "client": st.integers(0, 2),
        "shared": st.just(1),
    }
)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(_REQUEST, st.integers(0, 9), st.sampled_from(["", "", "pause", "cancel"])), max_size=10),
    st.integers(12, 30),
    st.integers(1, 80),
    st.integers(1, 6),
)
def test_any_traffic_ends_within_the_limits_and_frees_everything(traffic, pages, step_tokens, max_sequences):
    simulation = Simulation(pages, step_tokens, max_sequences)
    scheduler, groups = simulation.scheduler, []
    for request, steps, fate in traffic:
        groups.append(group := simulation.send(**request))
        simulation.run(steps)
        assert len(scheduler.running) <= max_sequences
        group.paused = fate == "pause"
        for sequence in [*group.waiting, *scheduler.running] * (fate == "cancel"):
            if sequence.group is group:
                scheduler.remove(sequence)
    for _ in range(2):  # first those that are read, which must not wait for the others
        for _ in range(20_000):
            if not any(group.unfinished and not group.paused for group in groups):
                break
            assert simulation.step(), "nothing can run"
        assert not any(group.unfinished and not group.paused for group in groups)
        for group in groups:
            group.paused = False
    assert max(simulation.sizes, default=0) <= step_tokens
    assert (scheduler.cache.pages_used, scheduler.waiting, scheduler.groups, scheduler._clients) == (0, 0, {}, {})
