"""The lookup, the cost of a step, and the choice of a draft's length."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.decoding.lookup import LONGEST_MATCH, Lookup
from tokenmill.engine.cost import Line, StepCost
from tokenmill.engine.drafting.draft import AcceptanceRate, DraftBudget, DraftKind


def matched(text, place):
    return next(n for n in range(place + 1) if n == place or text[place - 1 - n] != text[-1 - n])


@given(st.lists(st.integers(0, 2), min_size=1, max_size=24), st.lists(st.integers(0, 2), max_size=3), st.integers(1, 3))
def test_lookup_follows_the_longest_match(known, tail, size):
    lookup, text = Lookup(size), known + tail
    lookup.extend(known)
    length, tokens = lookup.continuation(tail, 5)
    lengths = {place: matched(text, place) for place in range(1, len(known))}
    best = max([n for n in lengths.values() if n >= size], default=0)
    assert (length, len(lookup)) == (best, len(known))
    assert list(tokens) in ([(text[place:] * 5)[:5] for place, n in lengths.items() if n == best] if best else [[]])


def test_lookup_stays_on_a_quotation_and_tries_few_places():
    document = [token for line in range(10, 2000) for token in (line, 1, 2, 3)]
    lookup = Lookup(2)
    lookup.extend([*document, *document[400:406]])
    assert list(lookup.continuation([], 3)[1]) == document[406:409]
    lookup.extend(document[406:440])
    assert len(list(lookup._candidates())) <= 25
    assert lookup.continuation([], 1) == (LONGEST_MATCH, lookup._text[440:441])


def test_step_cost_finds_the_line_despite_an_outlier():
    cost = StepCost()
    for step in range(200):
        rows = 1 + step % 12
        cost.observe(rows, 5.0 if step == 100 else 0.010 + 0.0004 * rows)
    assert cost.line() == pytest.approx((0.010, 0.0004), rel=0.1)


def length_of_draft(sequences, odds, seconds=0):
    pace = DraftBudget(sequences, Line(9, 1), measured=True)
    return next(length for length in range(99) if not pace.take(odds ** (length + 1), 1, seconds))


def test_drafts_shorten_with_the_odds_the_load_and_the_drafter_s_time():
    assert length_of_draft(1, 0.97) > 15 > length_of_draft(1, 0.6) > length_of_draft(1, 0.05) == 0
    assert length_of_draft(32, 0.6) == length_of_draft(1, 0.6, seconds=6) == 0


def test_odds_follow_the_record_and_recover_from_a_bad_one():
    kind, common = DraftKind("any", 0.7), AcceptanceRate(0.995)
    own = AcceptanceRate(0.97, common)
    for _ in range(40):
        own.learn(kind, False)
    assert own.of(kind) < AcceptanceRate(0.97, common).of(kind) < 0.1
    for _ in range(500):
        own.learn(kind, None)
    assert own.of(kind) > 0.3
