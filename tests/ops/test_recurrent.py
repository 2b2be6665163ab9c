"""The recurrent operators: their contracts, their states, and the same bits in any pieces."""

import inspect
import itertools
import mmap
from functools import partial

import pytest
import torch
from torch.nn import functional

from tokenmill import ops, runtime

from .cases import Case
from .cases import recurrent as recurrent_cases
from .test_bad_arguments import assert_refused, filled
from .test_same_bits import same_bits

assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5, check_dtype=False)


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


class Layer:
    """An operator with its weights, called as an engine calls it: on packed tokens and a pool of states."""

    def __init__(self, name, columns=64):
        self.operator, self.options = getattr(ops, name), {"stepwise": True}
        self.state_shape, self.shapes = (2, 24, columns), {"q": (1, 24), "k": (1, 24), "v": (2, columns)}
        if name == "causal_conv":
            self.options = {"weight": torch.randn(150, 4), "bias": torch.randn(150), "activation": "silu"}
            self.state_shape, self.shapes = (3, 150), {"x": (150,)}
        elif name == "selective_scan":
            self.options = {"a": -torch.rand(2), "skip": torch.randn(2), "dt_bias": torch.randn(2), "dt_max": 1.0}
            self.shapes = {"x": (2, columns), "gate": (2, columns), "dt": (2,), "b": (1, 24), "c": (1, 24)}
        elif name == "gated_linear_attention":
            self.shapes["decay"] = (2, 24)
        else:
            self.options["l2_norm_eps"] = 1e-6
            self.shapes |= {"log_decay": (2,), "beta": (2,)}

    def tokens(self, count):
        squash = {"decay": torch.sigmoid, "beta": torch.sigmoid, "log_decay": functional.logsigmoid}
        return {name: squash.get(name, torch.clone)(torch.randn(count, *s)) for name, s in self.shapes.items()}

    def pool(self, slots):
        return torch.randn(slots, *self.state_shape)

    def run(self, sequences, pool, slots, fresh=None, **options):
        """The outputs of each sequence."""
        lengths = [len(next(iter(tokens.values()))) for tokens in sequences]
        call = {name: torch.cat([tokens[name] for tokens in sequences]) for name in self.shapes}
        call |= {"starts": indices(0, *itertools.accumulate(lengths)), "slots": indices(*slots)}
        call |= {"fresh": torch.tensor(fresh or [False] * len(slots)), "state": pool, "state_out": pool}
        return self.operator(**call | self.options | options).split(lengths)


@pytest.fixture(params=["causal_conv", "gated_linear_attention", "gated_delta_rule", "selective_scan"])
def layer(request):
    return Layer(request.param)


def piece(tokens, start, stop):
    return {name: x[start:stop] for name, x in tokens.items()}


def test_views_give_ggmls_ssm_conv(backend):
    x, w = torch.randn(2, 37, 3 + 11), torch.randn(37, 4)
    expected = sum(x[:, :, j : j + 11] * w[:, j, None] for j in range(4)).mT
    final = torch.empty(2, 37, 3)
    assert_close(ops.causal_conv(x.mT[:, 3:], w, state=x.mT[:, :3], state_out=final.mT), expected)
    assert torch.equal(final, x[:, :, -3:])


def test_conv_without_a_state_is_a_padded_conv1d(backend):
    x, w, bias = torch.randn(2, 9, 70), torch.randn(70, 3), torch.randn(70)
    expected = functional.silu(functional.conv1d(x.mT, w[:, None], bias, padding=2, groups=70)[..., :9]).mT
    assert_close(ops.causal_conv(x, w, bias=bias, activation="silu"), expected)


@pytest.mark.parametrize("stepwise", [False, True])
def test_linear_attention_follows_ggml(backend, stepwise):
    (q, k, v), g, state = torch.randn(3, 2, 43, 3, 20) / 2, torch.rand(2, 43, 3, 20), torch.randn(2, 3, 20, 20)
    g[:, 13] = 0
    final, original = torch.empty_like(state), state.clone()
    out = ops.gated_linear_attention(q, k, v, g, scale=0.4, stepwise=stepwise, state=state, state_out=final)
    assert torch.equal(state, original)
    for b, h in itertools.product(range(2), range(3)):
        s = state[b, h].double()
        for t in range(43):
            s = g[b, t, h, :, None] * s + torch.outer(k[b, t, h], v[b, t, h])
            assert_close(out[b, t, h], 0.4 * (q[b, t, h].double() @ s))
        assert_close(final[b, h], s)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("decays", [1, 20], ids=["per-head", "per-channel"])
@pytest.mark.parametrize("strong", [False, True], ids=["mild", "strong"])
def test_delta_rule_follows_ggml(backend, stepwise, decays, strong):
    (q, k), v = functional.normalize(torch.randn(2, 2, 43, 2, 20), dim=-1), torch.randn(2, 43, 4, 20)
    g, beta, stored = -torch.rand(2, 43, 4, decays), torch.rand(2, 43, 4, 1), torch.randn(2, 4, 20, 20)
    if strong:  # sums of these logarithms would lose the small ones, and their differences overflow
        g *= torch.tensor([1e-3, 1e-3, 1, 100, 1e6, torch.inf])[torch.randint(6, g.shape)]
    initial, options = stored.double(), {"head_order": "tiled", "stepwise": stepwise}
    out = ops.gated_delta_rule(q, k, v, g, beta[..., 0], state=stored.mT, state_out=stored.mT, **options)
    for b, h in itertools.product(range(2), range(4)):
        s = initial[b, h].T
        for t in range(43):
            query, key = q[b, t, h % 2].double(), k[b, t, h % 2].double()
            s = g[b, t, h].exp()[:, None] * s
            s = s + torch.outer(key, beta[b, t, h] * (v[b, t, h] - key @ s))
            assert_close(out[b, t, h], query @ s / 20**0.5)
        assert_close(stored[b, h].T, s)


@pytest.mark.parametrize("form", ["chunk", "recurrent"])
def test_delta_rule_agrees_with_qwen3_next(backend, form):
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    (q, k), v, (g, beta) = torch.randn(2, 150, 2, 32), torch.randn(150, 6, 48), torch.rand(2, 150, 6)
    pool, theirs = torch.randn(1, 6, 32, 48), inspect.unwrap(getattr(qwen, f"torch_{form}_gated_delta_rule"))
    inputs = [x[None] for x in (q.repeat_interleave(3, 1), k.repeat_interleave(3, 1), v, -g, beta)]
    expected, final = theirs(*inputs, initial_state=pool.clone(), output_final_state=True, use_qk_l2norm_in_kernel=True)
    tokens = {"q": q, "k": k, "v": v, "log_decay": -g, "beta": beta}
    [out] = Layer("gated_delta_rule").run([tokens], pool, [0], stepwise=form == "recurrent")
    assert_close(out, expected[0])
    assert_close(pool, final)


def test_selective_scan_agrees_with_mamba2(backend):
    mamba = pytest.importorskip("transformers.models.nemotron_h.modeling_nemotron_h")
    (x, gate), (b, c), dt = torch.randn(2, 2, 43, 6, 20), torch.randn(2, 2, 43, 2, 12) / 3, torch.randn(2, 43, 6)
    (skip, dt_bias), a, state = torch.randn(2, 6), -3 * torch.rand(6), torch.randn(2, 6, 20, 12)
    options = {"D": skip, "dt_bias": dt_bias, "dt_softplus": True, "dt_limit": (0.3, 1.5), "return_final_states": True}
    expected, final = inspect.unwrap(mamba.mamba2_chunk_scan)(x, dt, a, b, c, 16, initial_states=state, **options)
    fused = {"skip": skip, "gate": gate, "dt_bias": dt_bias, "dt_min": 0.3, "dt_max": 1.5}
    out = ops.selective_scan(x, dt, a, b, c, state=state.mT, state_out=state.mT, **fused)
    assert_close(out, expected * functional.silu(gate))
    assert_close(state, final)


def test_a_sequence_has_the_same_bits_in_any_pieces(layer):
    tokens, others, initial = layer.tokens(120), [layer.tokens(1), layer.tokens(19)], layer.pool(3)
    final = initial.clone()
    [whole] = layer.run([tokens], final, [1])
    cuts = [range(121), [0, 120], [0, 1, 1, 3, 11, 20, 52, 85, 119, 120]]
    for threads, bounds, transposed in itertools.product([1, 2, 5], cuts, [False, True]):
        pool = initial.mT.contiguous().mT if transposed else initial.clone()
        batches = ([others[0], piece(tokens, *cut), others[1]] for cut in itertools.pairwise(bounds))
        with runtime.configured(fixed_threads=threads):
            assert same_bits(torch.cat([layer.run(batch, pool, [2, 1, 0])[1] for batch in batches]), whole)
        assert same_bits(pool[1], final[1])


@pytest.mark.parametrize("name", ["gated_linear_attention", "gated_delta_rule"])
def test_chunks_differ_only_by_rounding_and_ignore_the_batch(name):
    layer = Layer(name, columns=72)
    tokens, pools = layer.tokens(203), layer.pool(2).repeat(3, 1, 1, 1, 1)
    [stepwise], [chunked] = (layer.run([tokens], pools[i], [0], stepwise=i == 0) for i in (0, 1))
    assert not same_bits(chunked, stepwise)
    assert_close(chunked, stepwise)
    assert_close(pools[1], pools[0])
    with runtime.configured(fixed_threads=5):
        assert same_bits(layer.run([layer.tokens(3), tokens], pools[2], [1, 0], stepwise=False)[1], chunked)


@pytest.mark.parametrize("length", [0, 1, 40])
def test_a_fresh_sequence_ignores_its_slot(backend, layer, length):
    sequences, clean = [layer.tokens(length), layer.tokens(2), layer.tokens(0)], layer.pool(4)
    clean[2] = 0
    dirty, initial = clean.index_fill(0, torch.tensor(2), torch.nan), clean.clone()
    actual = layer.run(sequences, dirty, [2, 0, 3], fresh=[True, False, False])
    assert same_bits(torch.cat(actual), torch.cat(layer.run(sequences, clean, [2, 0, 3])))
    assert torch.equal(dirty, clean)
    assert torch.equal(dirty[[1, 3]], initial[[1, 3]])


def test_a_second_pool_leaves_the_first_alone(backend, layer):
    sequences, pool = [layer.tokens(n) for n in (1, 0, 12)], layer.pool(4)
    initial, second = pool.clone(), torch.zeros_like(pool)
    actual = layer.run(sequences, pool, [3, 1, 0], state_out=second)
    assert torch.equal(pool, initial)
    assert same_bits(torch.cat(actual), torch.cat(layer.run(sequences, pool, [3, 1, 0])))
    assert torch.equal(second[[3, 1, 0]], pool[[3, 1, 0]])
    assert not second[2].any()


def test_out_may_replace_its_input(backend, layer):
    tokens, pool, name = layer.tokens(45), layer.pool(1), "x" if "x" in layer.shapes else "v"
    [expected], replaced = layer.run([tokens], pool.clone(), [0]), tokens[name].clone()
    layer.run([tokens], pool, [0], out=replaced, **{name: replaced})
    assert same_bits(replaced, expected)


def test_no_sequences(backend, layer):
    pool = layer.pool(0)
    plan = {"starts": indices(0), "slots": indices(), "fresh": indices().bool()}
    assert len(layer.operator(**layer.tokens(0), **layer.options, **plan, state=pool, state_out=pool)) == 0


def test_a_replay_reads_the_plan_from_its_buffers(layer):
    tokens, pool = layer.tokens(21), layer.pool(3)
    plan = {"starts": indices(0, 0, 0), "slots": indices(0, 0), "fresh": torch.tensor([False, False])}
    with runtime.record() as recording:
        out = layer.operator(**tokens, **layer.options, **plan, state=pool, state_out=pool)
    for cut, slots, fresh in ((1, [2, 0], [False, True]), (21, [0, 1], [False, False])):
        for buffer, values in zip(plan.values(), ([0, cut, 21], slots, fresh), strict=True):
            buffer.copy_(torch.tensor(values))
        eager = pool.clone()
        expected = layer.run([piece(tokens, 0, cut), piece(tokens, cut, 21)], eager, slots, fresh)
        recording.replay()
        assert same_bits(out, torch.cat(expected))
        assert same_bits(pool, eager)


def far_apart(x):
    """A copy whose last row starts beyond element 2^31, in memory that is mapped only where it is touched."""
    stride = 2**31 // (len(x) - 1) + 64
    try:
        memory = mmap.mmap(-1, 4 * (stride * (len(x) - 1) + x[0].numel()))
    except OSError:
        pytest.skip("cannot map 8 GiB")
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, (stride, *x.stride()[1:])).copy_(x)


@pytest.mark.parametrize("length", [3, 12])
def test_offsets_are_64_bits_wide(layer, length):
    tokens, pool, name = layer.tokens(length), layer.pool(3), "x" if "x" in layer.shapes else "v"
    far_pool, far = far_apart(pool), far_apart(tokens[name])
    layer.run([tokens], far_pool, [2], out=far, **{name: far})
    assert same_bits(far, layer.run([tokens], pool, [2])[0])
    assert same_bits(far_pool, pool)


CONV, LINEAR, DELTA, SCAN = (
    Case(name, "pool", getattr(recurrent_cases, name))
    for name in ("causal_conv", "gated_linear_attention", "gated_delta_rule", "selective_scan")
)


def inside(owner, name):
    """A tensor like the argument `name`, in the memory of `owner`."""
    return lambda c: c[owner].flatten().view(c[name].dtype)[: c[name].numel()].view_as(c[name])


@pytest.mark.parametrize("case", [CONV, LINEAR, DELTA, SCAN], ids=str)
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("starts", None),
        ("starts", indices()),
        ("starts", lambda c: c["starts"] * 2),
        ("starts", lambda c: c["starts"].clamp(min=1)),
        ("starts", lambda c: c["starts"].index_fill(0, torch.tensor(1), 999)),
        ("starts", lambda c: c["starts"].to("meta")),
        ("slots", filled("slots", 1)),
        ("slots", lambda c: c["slots"] - c["slots"].min() - 1),
        ("slots", lambda c: c["slots"] - c["slots"].max() + len(c["state"])),
        ("slots", lambda c: c["slots"][1:]),
        ("slots", inside("state", "slots")),
        ("fresh", lambda c: c["fresh"][1:]),
        ("fresh", inside("out", "fresh")),
        ("state", lambda c: c["state"].half()),
        ("state", lambda c: c["state"][:, 1:]),
        ("state_out", lambda c: c["state"][1:].clone()),
        ("state_out", lambda c: c["state"][:1].clone().expand_as(c["state"])),
        ("state_out", lambda c: c["state"].as_strided(c["state"].shape, c["state"].stride(), 66)),
        ("out", lambda c: c["out"][1:]),
        ("out", lambda c: c["out"][:1].expand_as(c["out"])),
    ],
)
def test_bad_sequences_are_refused(case, name, spoil):
    assert_refused(case, name, spoil)


@pytest.mark.parametrize(
    ("case", "name", "spoil"),
    [
        (CONV, "x", lambda c: c["x"][:, :0]),
        (CONV, "x", lambda c: c["x"][None]),
        (CONV, "weight", lambda c: c["weight"][1:]),
        (CONV, "weight", lambda c: c["weight"][:, :0]),
        (CONV, "weight", inside("state", "weight")),
        (CONV, "bias", lambda c: c["bias"][1:]),
        (CONV, "bias", lambda c: c["out"][0]),
        (CONV, "activation", "swish"),
        (LINEAR, "decay", lambda c: c["decay"][1:]),
        (LINEAR, "decay", None),
        (DELTA, "q", lambda c: c["q"][:, :0]),
        (DELTA, "q", inside("out", "q")),
        (DELTA, "k", lambda c: c["k"].repeat(1, 1, 2)),
        (DELTA, "v", lambda c: c["v"][1:]),
        (DELTA, "v", lambda c: c["v"].to("meta")),
        (DELTA, "log_decay", lambda c: c["beta"][..., None].expand(-1, -1, 3)),
        (DELTA, "beta", lambda c: c["beta"][..., None]),
        (DELTA, "beta", None),
        (DELTA, "scale", float("nan")),
        (DELTA, "l2_norm_eps", 0),
        (DELTA, "l2_norm_eps", True),
        (DELTA, "head_order", "modulo"),
        (SCAN, "dt", lambda c: c["dt"][1:]),
        (SCAN, "a", None),
        (SCAN, "b", lambda c: c["b"][1:]),
        (SCAN, "c", lambda c: c["c"].repeat(1, 1, 2)),
        (SCAN, "skip", lambda c: c["skip"].repeat(2)),
        (SCAN, "gate", lambda c: c["out"]),
        (SCAN, "dt_min", -1),
        (SCAN, "dt_max", 0.1),
    ],
)
def test_bad_value_is_refused(case, name, spoil):
    assert_refused(case, name, spoil)


def test_heads_must_divide():
    q, v = torch.ones(1, 1, 2, 4), torch.ones(1, 1, 3, 4)
    with pytest.raises(ValueError, match="v has 3 heads"):
        ops.gated_linear_attention(q, q, v, v)
    with pytest.raises(ValueError, match="x has 3 heads"):
        ops.selective_scan(v, v[..., 0], -torch.ones(3), q, q)


def test_slots_need_a_pool():
    with pytest.raises(ValueError, match="slots"):
        ops.causal_conv(torch.ones(1, 1, 4), torch.ones(4, 2), slots=indices(0))
