"""The lookup, the cost of a step, and the choice of a draft's length."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from tokenmill.decoding.lookup import LONGEST_MATCH, Lookup
from tokenmill.engine.cost import AttentionCost, StepCost
from tokenmill.engine.drafting.budget import DraftBudget, StepSizes
from tokenmill.engine.drafting.draft import AcceptanceRate, Draft, DraftKind

DENSE = StepCost(dense=9, per_row=1, attention=(AttentionCost(reach=10**6, per_sequence=0.001, per_row=0.001),))


def matched(text, place):
    return next(n for n in range(place + 1) if n == place or text[place - 1 - n] != text[-1 - n])


@given(
    st.lists(st.sampled_from([0, 1, 2**31 - 1]), min_size=1, max_size=24),
    st.integers(0, 24),
    st.lists(st.integers(0, 1), max_size=3),
    st.integers(1, 3),
)
def test_lookup_follows_the_longest_match(known, initial, tail, size):
    lookup, text = Lookup(size, known[:initial]), known + tail
    found = lookup.catch_up(known)
    length, tokens = lookup.continuation(tail, 5)
    lengths = {place: matched(text, place) for place in range(1, len(known))}
    best = max([n for n in lengths.values() if n >= size], default=0)
    assert (length, list(lookup._text)) == (best, known)
    assert found or tail or not best
    assert list(tokens) in ([(text[place:] * 5)[:5] for place, n in lengths.items() if n == best] if best else [[]])


def test_lookup_stays_on_a_quotation_and_tries_few_places():
    document = [token for line in range(10, 2000) for token in (line, 1, 2, 3)]
    lookup = Lookup(2, document)
    lookup.catch_up(document + document[400:406])
    assert list(lookup.continuation([], 3)[1]) == document[406:409]
    lookup.catch_up(document + document[400:480])
    assert len(list(lookup._candidates())) <= 25
    assert lookup.continuation([], 1) == (LONGEST_MATCH, lookup._text[480:481])


def test_lookup_takes_up_a_quotation_one_token_after_an_edit():
    document = list(range(100, 200))
    lookup = Lookup(2, document + document[:20])
    lookup.continuation([], 1)
    assert lookup.catch_up([*document, *document[:30], 7, 8, 9, document[32]])
    length, tokens = lookup.continuation([], 3)
    assert length > 2
    assert list(tokens) == document[33:36]


def planned(odds, cost=DENSE, length=100):
    """(the budget, the drafts' lengths) for sequences whose tokens are each accepted with these odds"""
    budget = DraftBudget(cost, len(odds), length)
    drafts = [Draft(SimpleNamespace(tokens=range(length)), 63, AcceptanceRate(1)) for _ in odds]
    for _ in range(63):
        for draft, kind in zip(drafts, (DraftKind("any", one) for one in odds), strict=True):
            if budget.pays(draft, chance := draft.chance_with(kind)):
                budget.take(draft, chance)
                draft.add(0, kind)
    return budget, [len(draft.tokens) for draft in drafts]


def longest(*arguments, **options):
    return max(planned(*arguments, **options)[1])


def test_drafts_shorten_with_the_odds_the_load_and_the_context():
    assert longest([0.999]) == 63
    assert longest([0.97]) > 10 > longest([0.6]) > longest([0.02]) == 0
    assert longest([0.6] * 32) == 0
    assert longest([0.97], length=30_000) < longest([0.97])


def test_experts_and_recurrent_state_shorten_drafts():
    sparse = StepCost(dense=3, per_row=1, experts=96, expert_share=1 / 16)
    assert longest([0.4], sparse) == longest([0.4], StepCost(dense=9, per_row=1, state=3)) == 0 < longest([0.4])


def test_one_quotation_does_not_hold_up_the_others():
    _, (quoting, *others) = planned([0.999, 0, 0, 0])
    assert not any(others)
    assert quoting > 0
    assert DENSE.of_decoding(4 + quoting, 100) < 1.5 * DENSE.of_decoding(4, 100)


def test_a_drafting_network_must_repay_its_pass():
    budget, _ = planned([0])
    chances = {Draft(SimpleNamespace(tokens=range(100)), 3, AcceptanceRate(1)): 0.6}
    assert budget.pass_pays(chances, 0.1)
    assert not budget.pass_pays(chances, 0.6)


def test_a_size_of_step_is_used_once_it_would_have_repaid_its_recording():
    def choices(odds, every):
        budget, sizes = planned([odds])[0], StepSizes()
        return [sizes.choose(budget, 1, 1, step * every) for step in range(100)]

    assert set(choices(0.999, 1)) == {63}
    often = choices(0.5, 1)
    assert not any(often[:5])
    assert all(often[30:])
    assert not any(choices(0.5, 50))


def test_odds_follow_the_record_and_recover_from_a_bad_one():
    kind, common = DraftKind("any", 0.7), AcceptanceRate(0.995)
    own = AcceptanceRate(0.97, common)
    for _ in range(40):
        own.learn(kind, False)
    assert own.of(kind) < AcceptanceRate(0.97, common).of(kind) < 0.1
    for _ in range(500):
        own.learn(kind, None)
    assert own.of(kind) > 0.3
