"""Lookups and updates, against torch and plain float64."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tokenmill import embedding as e
from tokenmill import runtime
from tokenmill.embedding import _pool

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, -(2**32)]
KEYS = torch.tensor(sorted([*EXTREMES, *(7919 * n**5 for n in range(2, 45))]))


def keys(*values):
    return torch.tensor(values)


def train(table, *values):
    out = table(keys(*values))
    out.sum().backward()
    return out.detach()[:, 0].tolist()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (e.SGD(0.1), lambda p: torch.optim.SGD(p, 0.1)),
        (e.Adagrad(0.1, 0.3), lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.3, eps=0)),
        (e.Adam(0.1, (0.8, 0.95), 1e-3), lambda p: torch.optim.SparseAdam(p, 0.1, (0.8, 0.95), 1e-3)),
    ],
    ids=["sgd", "adagrad", "adam"],
)
@pytest.mark.parametrize("dim", [1, 21, 64])
def test_optimisers_match_torch_with_a_table_that_is_used_twice(ours, theirs, dim):
    table = e.HashEmbedding(dim, ours, initializer=e.TruncatedNormal())
    twin = nn.Embedding.from_pretrained(table(KEYS).detach(), freeze=False, sparse=True)
    optimizer = theirs(twin.parameters())
    for _ in range(6):
        one, other, target = torch.randint(len(KEYS), (4, 5)), torch.randint(len(KEYS), (4, 5)), torch.randn(4, 5, dim)
        optimizer.zero_grad()
        for look_up in (lambda ids: table(KEYS[ids]), twin):
            (look_up(one).mul_(2) + look_up(other) - target).square().sum().mul(0.1).backward()
        optimizer.step()
    assert table.step == 6
    torch.testing.assert_close(table.items(), (KEYS, twin.weight.detach()), atol=2e-5, rtol=1e-5)


def _adamw(o, w, g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return w * (1 - o.lr * o.weight_decay) - o.lr * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v.sqrt() + o.eps), m, v


def _rmsprop(o, w, g, s, u, t):
    s = o.rho * s + (1 - o.rho) * g * g
    u = o.momentum * u + o.lr * g / (s + o.eps).sqrt()
    return w - u, s, u


def _ftrl(o, w, g, a, z, t):
    grown, p = a + g * g, -o.lr_power
    z = z + g - (grown**p - a**p) * w / o.lr
    return torch.where(z.abs() > o.l1, (z.sign() * o.l1 - z) / (grown**p / o.lr + 2 * o.l2), 0), grown, z


@pytest.mark.parametrize(
    ("optimizer", "formula"),
    [
        (e.AdamW(0.05, weight_decay=0.3), _adamw),
        (e.RMSProp(0.05, initial_accumulator=0.7), _rmsprop),
        (e.FTRL(0.3, l1=0.4, l2=0.2), _ftrl),
        (e.FTRL(0.3, lr_power=-0.7), _ftrl),
    ],
    ids=["adamw", "rmsprop", "ftrl", "ftrl-power"],
)
def test_optimisers_match_their_formulas(optimizer, formula, lowering):
    table = e.HashEmbedding(19, optimizer)
    state = torch.zeros(3, len(KEYS), 19, dtype=torch.float64)
    state[0], state[1] = table(KEYS).detach(), getattr(optimizer, "initial_accumulator", 0)
    for step in range(1, 8):
        ids, gradient = torch.randint(len(KEYS), (30,)), torch.randn(30, 19)
        table(KEYS[ids]).backward(gradient)
        seen, sums = ids.unique(), torch.zeros_like(state[0]).index_add(0, ids, gradient.double())
        w, first, second = state[:, seen]
        state[:, seen] = torch.stack(formula(optimizer, w, sums[seen], first, second, step))
    torch.testing.assert_close(table.items()[1].double(), state[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_match_torch(mode, weighted):
    table = e.HashEmbedding(10, e.SGD(1.0), padding_key=int(KEYS[3]))
    start = table(KEYS).detach()
    twin = nn.EmbeddingBag.from_pretrained(start.clone(), freeze=False, mode=mode, padding_idx=3)
    ids, offsets = torch.randint(6, (3000,)), keys(0, 0, 1, 9, 9, 2500, 3000)
    ids[0], gradient = 3, torch.randn(7, 10) / 50
    ours, theirs = (torch.linspace(-1, 1, 3000, requires_grad=True) if weighted else None for _ in range(2))
    out, expected = table.bags(KEYS[ids], offsets, mode=mode, weights=ours), twin(ids, offsets, theirs)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
    torch.autograd.backward([out, expected], [gradient, gradient])
    torch.testing.assert_close(table.items()[1], start - twin.weight.grad, atol=1e-3, rtol=1e-4)
    if weighted:
        torch.testing.assert_close(ours.grad, theirs.grad)
    square = KEYS[ids].view(-1, 3)
    assert torch.equal(table.bags(square, mode=mode), table.bags(square.flatten(), torch.arange(0, 3000, 3), mode=mode))


def test_empty_batches_and_odd_keys():
    table = e.HashEmbedding(3, e.Adam())
    none = torch.zeros(0, 2, dtype=torch.int32)
    for out, shape in ((table(none), (0, 2, 3)), (table.bags(none), (0, 3)), (table.bags(none.T), (2, 3))):
        assert out.shape == shape
        out.sum().backward()
    assert table(torch.tensor(5)).shape == (3,)
    assert torch.equal(table(KEYS.view(5, 10).T), table(KEYS).view(5, 10, 3).transpose(0, 1))


@pytest.mark.parametrize("initializer", [e.Uniform(-1, 3, seed=5), e.TruncatedNormal(1, 2, seed=5)], ids=str)
def test_a_row_starts_from_its_seed_and_key_alone(initializer):
    many = torch.arange(-5000, 5000)
    rows = e.HashEmbedding(20, e.SGD(), initializer=initializer)(many).detach()
    with runtime.configured(fixed_threads=1):
        assert torch.equal(e.HashEmbedding(20, e.Adam(), initializer=initializer)(many.flip(0)[:99]), rows.flip(0)[:99])
    assert (e.HashEmbedding(20, e.SGD(), initializer=replace(initializer, seed=6))(many) != rows).float().mean() > 0.999
    shares = torch.linspace(0, 1, rows.numel())
    if isinstance(initializer, e.Uniform):
        expected = 4 * shares - 1
    else:
        expected = 1 + 2 * torch.special.ndtri(0.02275013 + 0.95449974 * shares)
    torch.testing.assert_close(rows.flatten().sort().values, expected, atol=0.03, rtol=0)
    assert torch.corrcoef(torch.cat([rows[1:], rows[:-1]], 1).T).triu(1).abs().max() < 0.05


def test_evaluation_changes_nothing():
    table = e.HashEmbedding(2, e.SGD(1.0), initializer=e.Constant(5))
    assert train(table, 7, 7) == [5, 5]
    out = table.eval()(keys(7, 8))
    assert (out.tolist(), out.requires_grad, table.count(), table.step) == ([[3, 3], [0, 0]], False, 1, 1)
    assert e.HashEmbedding(1, missing_value=-2)(keys(7)).item() == -2


def test_admission_by_value():
    table = e.HashEmbedding(1, e.SGD(1.0), initializer=e.Constant(5), admission=e.Admission(3, default_value=-9))
    assert train(table, 1, 2, 2) == [-9, -9, -9]
    assert table.eval()(keys(1, 2, 3)).flatten().tolist() == [-9] * 3
    assert train(table.train(), 1, 2, 4, 4, 4) == [-9, 5, 5, 5, 5]
    assert train(table, 1, 2, 4) == [5, 4, 2]


def _admitting_at_2():
    return e.HashEmbedding(1, e.SGD(1.0), initializer=e.Constant(0), admission=e.Admission(2, default_value=5))


def test_the_gradient_of_a_default_misses_a_row_that_came_later():
    table = _admitting_at_2()
    (100 * table(keys(7)) + table(keys(7))).sum().backward()
    assert table.items()[1].item() == -1


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_lookups_do_not_count(reentrant):
    table, factor = _admitting_at_2(), torch.ones(1, requires_grad=True)
    checkpoint(lambda x: x * table(keys(7, 8, 8)), factor, use_reentrant=reentrant).sum().backward()
    assert (factor.grad.item(), *(x.tolist() for x in table.items())) == (5, [8], [[-2]])


def test_a_failed_backward_pass_leaves_nothing_and_a_frozen_table_stays():
    table, first = _admitting_at_2(), torch.ones(1, requires_grad=True) * 2
    first.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first * table(keys(7, 7))).sum().backward()
    assert train(table, 7) == [0]
    assert table.items()[1].tolist() == [[-1]]
    assert (table.requires_grad_(False)(keys(8, 8)).requires_grad, table.count()) == (False, 1)


def test_a_key_evicted_before_its_update_passes_no_gradient_to_another():
    table = e.HashEmbedding(1, e.SGD(1.0), initializer=e.Constant(0))
    out = table(keys(1))
    table._store.step += 5
    table.evict(1)
    table.assign(keys(2), torch.ones(1, 1))
    out.sum().backward()
    assert [x.tolist() for x in table.items()] == [[2], [[1]]]


def test_frozen_keys_live_as_long_as_others():
    table = e.HashEmbedding(1, e.SGD(), frozen_keys=[3], steps_to_live=1)
    train(table, 3, 4)
    train(table, 5)
    assert table.items()[0].tolist() == [3, 4, 5]


def test_admission_by_key():
    admission = e.Admission(2, default_key=0)
    table = e.HashEmbedding(1, e.SGD(1.0), initializer=e.Constant(5), admission=admission, steps_to_live=1)
    assert train(table, 0, 1) == [5, 5]
    assert [train(table, key) for key in (2, 3, 4, 4)] == [[4], [4], [4], [5]]


def test_fillers_and_frozen_keys_are_never_updated():
    table = e.HashEmbedding(1, e.SGD(1.0), initializer=e.Constant(5), padding_key=-1, completion_key=9, frozen_keys=[0])
    train(table, -1, 9, 0, 3)
    assert train(table, -1, 9, 0, 3) == [0, 5, 5, 4]
    assert table.bags(keys([-1, 9, 0, 3])).item() == 4


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.sampled_from(EXTREMES), max_size=4) | st.integers(1, 3), max_size=25),
    st.sampled_from([None, 2, 3]),
)
def test_against_a_dictionary(actions, lifetime):
    admission = e.Admission(2, default_value=99)
    table = e.HashEmbedding(
        1, e.Adagrad(1.0, 0), initializer=e.Constant(0), admission=admission, steps_to_live=lifetime
    )
    known, step = {}, 0  # count, last step, value, squares
    for action in actions:
        if isinstance(action, int):
            table.evict(action)
            known = {key: notes for key, notes in known.items() if step - notes[1] <= action}
            continue
        for key in action:
            known.setdefault(key, [0, 0, 0.0, 0.0])[0] += 1
        out = table(torch.tensor(action, dtype=torch.int64))
        assert out.flatten().tolist() == pytest.approx([known[key][2] if known[key][0] >= 2 else 99 for key in action])
        out.sum().backward()
        step += 1
        for key in set(action):
            known[key][1], gradient = step, action.count(key)
            if known[key][0] >= 2:
                known[key][3] += gradient**2
                known[key][2] -= gradient / known[key][3] ** 0.5
        known = {key: notes for key, notes in known.items() if lifetime is None or step - notes[1] <= lifetime}
    assert table.items()[0].tolist() == sorted(key for key, notes in known.items() if notes[0] >= 2)


def test_growth_keeps_rows_and_eviction_reuses_memory(monkeypatch):
    monkeypatch.setattr(_pool, "_PIECE", 1 << 16)
    growing, expiring = e.HashEmbedding(5, e.SGD(1.0)), e.HashEmbedding(5, e.SGD(1.0), steps_to_live=2)
    batches = torch.arange(200_000).view(40, -1) << 20
    for batch in batches:
        for table in (growing, expiring):
            table(batch).backward(batch[:, None].float().expand(-1, 5))
    start = e.HashEmbedding(5, e.SGD())(batches.flatten()).detach()
    assert torch.equal(growing.eval()(batches.flatten()), start - batches.view(-1, 1))
    assert expiring.count() == 3 * 5000
    assert expiring._store.rows.used <= 5 * 5000


def test_results_do_not_depend_on_threads():
    batch, gradient, results = torch.from_numpy(np.random.default_rng(0).zipf(1.1, 20000)), torch.randn(20000, 8), []
    for threads in (1, 3):
        with runtime.configured(fixed_threads=threads):
            (table := e.HashEmbedding(8, e.Adam()))(batch).backward(gradient)
        results.append(table.items()[1])
    assert torch.equal(*results)


def test_settings_can_change_and_rows_can_be_assigned():
    table = e.HashEmbedding(1, e.SGD(1.0))
    table.assign(keys(4, 2), torch.tensor([[1.0], [2.0]]))
    table.optimizer = replace(table.optimizer, lr=0.5)
    train(table, 4)
    assert table.items()[1].flatten().tolist() == [2, 0.5]


def test_a_mapped_table():
    table = e.MappedEmbedding(3, 2)
    assert torch.equal(table(keys([50, -(2**63)], [50, 7])), table.weight[keys([0, 1], [0, 2])])
    table(keys(8, 9, 7)).sum().backward()
    assert table.weight.grad[:, 0].tolist() == [0, 0, 1, 2]
    twin = e.MappedEmbedding(3, 2, initializer=e.Constant()).eval()
    assert twin(keys(50)).tolist() == [[1, 1]]
    twin.load_state_dict(table.state_dict())
    for other in (twin, copy.deepcopy(table)):
        assert torch.equal(other(keys(7, 50, 9)), table.weight[[2, 0, 3]])


def _table(**options):
    return e.HashEmbedding(2, e.SGD(), **options)


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        (lambda: e.HashEmbedding(0), ValueError, "dim"),
        (lambda: e.HashEmbedding(2.0), TypeError, "dim"),
        (lambda: e.HashEmbedding(2, "adam"), TypeError, "optimizer"),
        (lambda: _table(initializer=0.1), TypeError, "initializer"),
        (lambda: _table(padding_key=2**63), ValueError, "padding_key"),
        (lambda: _table(steps_to_live=0), ValueError, "steps_to_live"),
        (lambda: _table(group=0), TypeError, "group"),
        (lambda: _table(admission=e.Admission(1, 0), missing_value=0), ValueError, "missing_value"),
        (lambda: e.Admission(2), ValueError, "exactly one"),
        (lambda: e.Admission(-1, 0), ValueError, "count"),
        (lambda: e.Adam(betas=(0.9, 1)), ValueError, "betas"),
        (lambda: e.SGD(float("nan")), ValueError, "lr"),
        (lambda: e.FTRL(lr_power=1), ValueError, "lr_power"),
        (lambda: e.Adagrad(0.1, -1), ValueError, "initial_accumulator"),
        (lambda: e.Uniform(1, 0), ValueError, "high"),
        (lambda: _table()(torch.zeros(2)), TypeError, "keys"),
        (lambda: _table()([1]), TypeError, "keys"),
        (lambda: _table().bags(keys(1, 2)), ValueError, "keys"),
        (lambda: _table().bags(keys(1, 2), keys(0, 3)), ValueError, "offsets"),
        (lambda: _table().bags(keys(1, 2), keys(1)), ValueError, "offsets"),
        (lambda: _table().bags(keys([1]), mode="max"), ValueError, "mode"),
        (lambda: _table().bags(keys([1]), weights=torch.ones(1, 1)), ValueError, "weights"),
        (lambda: _table().assign(keys(1, 1), torch.ones(2, 2)), ValueError, "differ"),
        (lambda: _table().assign(keys(1), torch.ones(1, 3)), ValueError, "rows"),
        (lambda: setattr(_table(), "optimizer", e.Adam()), ValueError, "state"),
    ],
)
def test_bad_input_is_named(call, error, name):
    with pytest.raises(error, match=name):
        call()
