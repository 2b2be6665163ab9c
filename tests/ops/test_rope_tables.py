import itertools
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import LlamaConfig, Qwen2VLTextConfig, Qwen3VLTextConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLModel
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLRotaryEmbedding
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

from tokenmill import ops

assert_same = partial(assert_close, rtol=0, atol=0)
assert_frequencies_close = partial(assert_close, rtol=1.3e-6, atol=0)  # the slowest are below any absolute tolerance


def llama_config(width, base, context=2048, **rope):
    return LlamaConfig(head_dim=width, max_position_embeddings=context, rope_parameters={"rope_theta": base, **rope})


@pytest.mark.parametrize(("width", "base"), [(2, 1e4), (64, 1e4), (80, 777.0), (128, 5e5)])
def test_unscaled_frequencies_have_the_bits_of_transformers(width, base):
    expected = LlamaRotaryEmbedding(llama_config(width, base, rope_type="default")).inv_freq
    assert_same(ops.rope_frequencies(width, base), (expected, 1.0))


@pytest.mark.parametrize(("width", "base"), [(64, 1e4), (128, 5e5)])
@pytest.mark.parametrize(
    ("scaling", "options"),
    [
        ("linear", {}),
        ("llama3", {"low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("llama3", {"low_freq_factor": 2.0, "high_freq_factor": 2.0}),
        ("yarn", {}),
        ("yarn", {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}),
        ("yarn", {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False}),
        ("yarn", {"mscale": 0.707, "mscale_all_dim": 1.3}),
    ],
    ids=str,
)
def test_scaled_frequencies_are_those_of_transformers(width, base, scaling, options):
    theirs, ours = (
        {key: 256} if scaling != "linear" else {} for key in ("original_max_position_embeddings", "original_length")
    )
    config = llama_config(width, base, rope_type=scaling, factor=8.0, **options, **theirs)
    actual = ops.rope_frequencies(width, base, scaling=scaling, factor=8, **options, **ours)
    assert_frequencies_close(actual, ROPE_INIT_FUNCTIONS[scaling](config))


@pytest.mark.parametrize("length", [1, 2048, 2049, 5000, 100000])
def test_dynamic_frequencies_are_those_of_transformers(length):
    expected = ROPE_INIT_FUNCTIONS["dynamic"](llama_config(64, 1e4, rope_type="dynamic", factor=2.5), seq_len=length)
    actual = ops.rope_frequencies(64, scaling="dynamic", factor=2.5, original_length=2048, length=length)
    assert_frequencies_close(actual, expected)


def test_ntk_is_the_dynamic_form_at_a_fixed_length():
    expected = ROPE_INIT_FUNCTIONS["dynamic"](llama_config(64, 1e4, rope_type="dynamic", factor=1.0), seq_len=6 * 2048)
    assert_frequencies_close(ops.rope_frequencies(64, scaling="ntk", factor=6), expected)
    assert ops.rope_frequencies(2, scaling="ntk", factor=6)[0].tolist() == [1]


def test_equal_mscales_leave_cos_and_sin_unscaled():
    deepseek = partial(ops.rope_frequencies, 64, scaling="yarn", factor=40, original_length=4096)
    assert deepseek(mscale=1, mscale_all_dim=1)[1] == 1
    assert deepseek()[1] ** 2 == pytest.approx(1.87, abs=0.005)


def test_llama3_defaults_are_those_of_its_checkpoints():
    llama3 = partial(ops.rope_frequencies, 128, 5e5, scaling="llama3", factor=8, original_length=8192)
    assert_same(llama3(), llama3(low_freq_factor=1, high_freq_factor=4))


@given(
    n=st.sampled_from([2, 20, 64]),
    freq_base=st.sampled_from([3.0, 1e4, 1e6]),
    n_ctx_orig=st.sampled_from([1, 64, 4096, 10**6]),
    freq_scale=st.sampled_from([1, 0.25, 1 / 40, 1.4245]),
    ext_factor=st.sampled_from([0, 0.7465, 1]),
    attn_factor=st.sampled_from([1, 1.4245]),
    betas=st.sampled_from([(32, 1), (1, 1), (1, 32)]),
    neox=st.booleans(),
)
def test_ggmls_yarn(n, freq_base, n_ctx_orig, freq_scale, ext_factor, attn_factor, betas, neox):
    torch.manual_seed(0)
    (beta_fast, beta_slow), freq_factors, pos = betas, 1 + torch.rand(n // 2), [0, 1, 7]
    x = torch.rand(len(pos), 2, n + 4)

    def d(beta):
        return n * math.log(n_ctx_orig / (2 * math.pi * beta)) / (2 * math.log(freq_base))

    low, high = max(0, math.floor(d(beta_fast))), min(n - 1, math.ceil(d(beta_slow)))
    magnitude = attn_factor * (1 + 0.1 * math.log(1 / freq_scale) if ext_factor != 0 else 1)
    expected = x.clone()
    for token, i in itertools.product(range(len(pos)), range(n // 2)):
        theta = pos[token] * freq_base ** (-2 * i / n) / float(freq_factors[i])
        mix = ext_factor * (1 - min(max((i - low) / max(0.001, high - low), 0), 1))
        angle = theta * (freq_scale * (1 - mix) + mix)
        cos, sin = magnitude * math.cos(angle), magnitude * math.sin(angle)
        a, b = (i, i + n // 2) if neox else (2 * i, 2 * i + 1)
        expected[token, :, a] = x[token, :, a] * cos - x[token, :, b] * sin
        expected[token, :, b] = x[token, :, a] * sin + x[token, :, b] * cos

    options = {"original_length": n_ctx_orig, "ext_factor": ext_factor, "beta_fast": beta_fast, "beta_slow": beta_slow}
    frequencies, scale = ops.rope_frequencies(n, freq_base, scaling="ggml_yarn", factor=1 / freq_scale, **options)
    tables = ops.rope_tables(
        torch.arange(8), frequencies / freq_factors, scale=scale * attn_factor, interleaved=not neox
    )
    with ops.use_reference():
        assert_close(ops.rope(x, *tables, torch.tensor(pos), interleaved=not neox), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_round_the_angle_to_float32_and_the_result_once(interleaved):
    positions, frequencies = torch.tensor([0, 3, 15962, 2**20]), ops.rope_frequencies(8)[0]
    angles = (positions[:, None] * frequencies)[:, [0, 0, 1, 1, 2, 2, 3, 3] if interleaved else [0, 1, 2, 3] * 2]
    expected = [
        torch.tensor([[1.3 * wave(a) for a in row] for row in angles.tolist()]) for wave in (math.cos, math.sin)
    ]
    assert_same(ops.rope_tables(positions, frequencies, interleaved=interleaved, scale=1.3), expected)


@given(st.integers(1, 3), st.integers(0, 9), st.sampled_from(["positions", "frequencies", "both"]), st.data())
def test_each_sequence_gets_the_table_it_would_get_alone(batch, size, batched, data):
    torch.manual_seed(0)
    sections = data.draw(st.sampled_from([None, (1, 2, 2)]))
    build = partial(ops.rope_tables, interleaved=data.draw(st.booleans()), sections=sections)
    positions, frequencies = torch.randint(5000, (3, batch, size) if sections else (batch, size)), torch.rand(batch, 5)
    tables = build(
        positions.select(-2, 0) if batched == "frequencies" else positions,
        frequencies[0] if batched == "positions" else frequencies,
    )
    assert all(table.shape == (batch, size, 10) and table.is_contiguous() for table in tables)
    for b in range(batch):
        alone = build(positions.select(-2, b * (batched != "frequencies")), frequencies[b * (batched != "positions")])
        assert_same([table[b] for table in tables], alone)


@pytest.mark.parametrize(
    ("config", "module", "sections", "interleave"),
    [
        (Qwen2VLTextConfig, Qwen2VLRotaryEmbedding, [16, 24, 24], False),
        (Qwen3VLTextConfig, Qwen3VLTextRotaryEmbedding, [24, 20, 20], True),
        (Qwen3VLTextConfig, Qwen3VLTextRotaryEmbedding, [16, 24, 24], True),
    ],
)
def test_multi_axis_tables_are_those_of_transformers(config, module, sections, interleave):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    positions, frequencies = torch.randint(3000, (3, 2, 11)), ops.rope_frequencies(128, 1e6)[0]
    expected = module(config(hidden_size=256, num_attention_heads=2, rope_parameters=rope))(torch.zeros(1), positions)
    build = partial(ops.rope_tables, frequencies=frequencies, sections=sections, interleave_sections=interleave)
    assert_close(build(positions), expected)
    assert_same(build(ops.multimodal_positions([11])), ops.rope_tables(torch.arange(11), frequencies))


def tables_of(angles):
    return [wave.repeat(1, 2).float() for wave in (angles.cos(), angles.sin())]


@pytest.mark.parametrize(
    ("sections", "interleave", "streams"),
    [
        ((2, 3, 1, 2), False, [0, 0, 1, 1, 1, 2, 3, 3]),
        ((3, 0, 5, 0), False, [0, 0, 0, 2, 2, 2, 2, 2]),
        ((3, 2, 1, 2), True, [0, 1, 2, 0, 1, 3, 0, 3]),
        ((4, 2, 2, 0), True, [0, 1, 2, 0, 1, 2, 0, 3]),
    ],
)
def test_ggmls_four_streams(sections, interleave, streams):
    positions, frequencies = torch.randperm(20).view(4, 5), ops.rope_frequencies(16)[0]
    expected = tables_of(torch.stack([positions[s] * 1e4 ** (-i / 8) for i, s in enumerate(streams)], 1))
    assert_close(ops.rope_tables(positions, frequencies, sections=sections, interleave_sections=interleave), expected)
    assert_close(ops.rope_tables(positions[streams], frequencies, sections=[1] * 8), expected)


def test_ggmls_vision_mode_restarts_the_frequencies_in_each_section():
    n_dims, positions = 8, torch.randperm(20).view(4, 5)
    angles = torch.stack([positions[i // 4] * 1e4 ** (-2 * (i % 4) / n_dims) for i in range(n_dims)], 1)
    actual = ops.rope_tables(positions[:2], ops.rope_frequencies(n_dims)[0].repeat(2), sections=(4, 4))
    assert_close(actual, tables_of(angles))


def test_multimodal_positions():
    assert ops.multimodal_positions([2, (1, 2, 3), 0, 1, (2, 1, 1, 2.5), 1]).tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 8, 9],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 6, 9],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 9],
    ]
    assert_same(ops.multimodal_positions([]), torch.empty(3, 0, dtype=torch.int64))


_EXTENT = st.integers(1, 6)


@given(st.lists(st.tuples(_EXTENT, _EXTENT, _EXTENT, st.sampled_from([1, 0.3, 2.5, 25])), max_size=3), _EXTENT)
def test_multimodal_positions_are_those_of_transformers(videos, text):
    model = SimpleNamespace(
        config=SimpleNamespace(vision_config=SimpleNamespace(spatial_merge_size=2, tokens_per_second=1))
    )
    model.get_vision_position_ids = partial(Qwen2_5_VLModel.get_vision_position_ids, model)
    segments, kinds = [text], [0] * text
    for video in videos:
        segments += [video, text]
        kinds += [2] * math.prod(video[:3]) + [0] * text
    grids = torch.tensor([(t, 2 * h, 2 * w) for t, h, w, _ in videos])
    kinds, steps = torch.tensor([kinds]), [video[3] for video in videos]
    expected, _ = Qwen2_5_VLModel.get_rope_index(model, kinds, kinds, video_grid_thw=grids, second_per_grid_ts=steps)
    assert_same(ops.multimodal_positions(segments), expected[:, 0])


@pytest.mark.parametrize("original", [1, 100, 2048, 10**7])
def test_alpha_steps_up_just_past_each_doubling(original):
    lengths = torch.tensor([0, 1, *(original * times + extra for times in (1, 2, 4, 8) for extra in (0, 1))])
    alphas = torch.zeros(10)
    ops.update_rope_tables(*torch.empty(2, 10, 1, 2), alphas, lengths, original_length=original)
    assert alphas.tolist() == [1, 1, 1, 3, 3, 7, 7, 15, 15, 31]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("interleaved", [False, True])
def test_only_tables_whose_alpha_changed_are_rewritten(dtype, interleaved):
    table, alphas = torch.full((4, 12, 16), 9, dtype=dtype), torch.tensor([0.0, 3, 3, 7])
    lengths = torch.tensor([4, 8, 9, 2], dtype=torch.int32)
    update = partial(ops.update_rope_tables, original_length=4, base=500, interleaved=interleaved)
    update(*table.chunk(2, -1), alphas, lengths)
    assert alphas.tolist() == [1, 3, 7, 1]
    assert (table[1] == 9).all()
    pairs = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3] if interleaved else [0, 1, 2, 3] * 2, dtype=torch.float64)
    for b, alpha in ((0, 1), (2, 7), (3, 1)):
        angles = torch.arange(12)[:, None] * (500 * alpha ** (8 / 6)) ** (-2 * pairs / 8)
        assert_close(table[b], torch.cat([angles.cos(), angles.sin()], 1).to(dtype))
    update(*table.fill_(9).chunk(2, -1), alphas, lengths)
    assert (table == 9).all()


def test_results_are_on_the_device_asked_for():
    positions = ops.multimodal_positions([2, (1, 2, 2)], device="meta")
    frequencies = ops.rope_frequencies(8, device="meta")[0]
    for table in ops.rope_tables(positions, frequencies, sections=(2, 1, 1)):
        assert (table.device.type, table.shape) == ("meta", (6, 8))


def _update(table, alphas, positions, frequencies):
    ops.update_rope_tables(
        *table.chunk(2, -1), alphas, positions[0, :, 0], original_length=len(table), base=50.0 * len(table)
    )


_TRACED = {
    "plain": lambda table, alphas, p, f: ops.rope_tables(p[0, 0], f[0], scale=len(table) / 2),
    "per-sequence": lambda table, alphas, p, f: ops.rope_tables(p[0], f, interleaved=True),
    "chunked": lambda table, alphas, p, f: ops.rope_tables(p, f[0], sections=(len(table), 1, 2)),
    "interleaved": lambda table, alphas, p, f: ops.rope_tables(
        p, f, sections=(len(table), 1, 2), interleave_sections=True
    ),
    "update": _update,
}


@pytest.mark.parametrize("name", _TRACED)
def test_compiles_into_one_graph(name):
    torch.compiler.reset()
    compiled = torch.compile(_TRACED[name], fullgraph=True, backend="aot_eager")
    for n in (2, 4, 5):  # new sizes make it compile again, for symbolic ones
        positions, frequencies = torch.randint(20, (3, n, n + 4)), torch.rand(n, n + 3)
        positions[0, :2, 0] = torch.tensor([1, 19])
        traced, eager = ([torch.zeros(n, n + 4, 4 * n), torch.ones(n), positions, frequencies] for _ in range(2))
        assert_close(compiled(*traced), _TRACED[name](*eager))
        assert_close(traced, eager)


_YARN = {"scaling": "yarn", "factor": 2, "original_length": 64}


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "width", {"width": 7}),
        (ValueError, "width", {"width": 0}),
        (ValueError, "base", {"base": 1}),
        (TypeError, "base", {"base": "10000"}),
        (ValueError, "scaling", {"scaling": "spiral"}),
        (ValueError, "factor does not apply", {"factor": 2}),
        (ValueError, "factor is needed", {"scaling": "linear"}),
        (ValueError, "factor", {"scaling": "ntk", "factor": 0}),
        (ValueError, "factor", {"scaling": "linear", "factor": math.nan}),
        (ValueError, "original_length does not apply", _YARN | {"scaling": "linear"}),
        (ValueError, "original_length is needed", {"scaling": "llama3", "factor": 2}),
        (ValueError, "original_length", _YARN | {"original_length": 0}),
        (ValueError, "length is needed", _YARN | {"scaling": "dynamic"}),
        (ValueError, "length does not apply", _YARN | {"length": 9}),
        (ValueError, "ext_factor does not apply", _YARN | {"ext_factor": 0}),
        (ValueError, "ext_factor", _YARN | {"scaling": "ggml_yarn", "ext_factor": -1}),
        (ValueError, "truncate does not apply", _YARN | {"scaling": "llama3", "truncate": False}),
        (ValueError, "truncate", _YARN | {"truncate": "no"}),
        (ValueError, "beta_slow", _YARN | {"beta_slow": 0}),
    ],
)
def test_bad_argument_of_frequencies(error, message, changes):
    with pytest.raises(error, match=f"^{message}"):
        ops.rope_frequencies(**{"width": 8} | changes)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "positions", {"positions": torch.zeros(3)}),
        (ValueError, "positions", {"positions": torch.tensor(1)}),
        (ValueError, "positions", {"positions": torch.zeros(3, 1, 5, dtype=torch.int32)}),
        (ValueError, "positions", {"sections": (2, 2)}),
        (TypeError, "frequencies", {"frequencies": torch.ones(4, dtype=torch.float64)}),
        (ValueError, "frequencies", {"frequencies": torch.ones(1, 1, 4)}),
        (ValueError, "frequencies", {"frequencies": torch.ones(1, 4)}),
        (ValueError, "frequencies", {"frequencies": torch.ones(4, device="meta")}),
        (ValueError, "scale", {"scale": math.inf}),
        (ValueError, "sections", {"sections": (2, 2, 4)}),
        (ValueError, "sections", {"sections": (3, 2, -1)}),
        (TypeError, "sections", {"sections": (2, 1, 1.0)}),
        (ValueError, "interleave_sections", {"interleave_sections": True}),
        (ValueError, "interleave_sections", {"interleave_sections": True, "sections": (2, 2)}),
    ],
)
def test_bad_argument_of_tables(error, message, changes):
    with pytest.raises(error, match=f"^{message}"):
        ops.rope_tables(**{"positions": torch.zeros(3, 5, dtype=torch.int32), "frequencies": torch.ones(4)} | changes)


@pytest.mark.parametrize(
    ("error", "segments"),
    [
        (TypeError, 5),
        (TypeError, [2.0]),
        (TypeError, [(2, 2)]),
        (ValueError, [-1]),
        (ValueError, [(1, 0, 2)]),
        (ValueError, [(1, 2, 2, -1)]),
    ],
)
def test_bad_segments(error, segments):
    with pytest.raises(error, match="segments"):
        ops.multimodal_positions(segments)


@pytest.mark.parametrize(
    ("error", "name", "spoil"),
    [
        (ValueError, "cos", lambda cos, **_: cos[0]),
        (ValueError, "cos", lambda cos, **_: cos[..., :3]),
        (ValueError, "cos", lambda sin, **_: sin),
        (TypeError, "sin", lambda sin, **_: sin.double()),
        (ValueError, "sin", lambda sin, **_: sin[:, :2]),
        (ValueError, "sin", lambda sin, **_: sin[:1].expand(2, 3, 4)),
        (TypeError, "alphas", lambda alphas, **_: alphas.half()),
        (ValueError, "alphas", lambda alphas, **_: alphas[:1].expand(2)),
        (ValueError, "alphas", lambda cos, **_: cos[0, 0, :2]),
        (ValueError, "lengths", lambda lengths, **_: lengths[:1]),
        (ValueError, "lengths", lambda lengths, **_: lengths - 2),
        (ValueError, "lengths", lambda lengths, **_: lengths.to("meta")),
        (ValueError, "original_length", lambda **_: 0),
        (ValueError, "base", lambda **_: 0.5),
    ],
)
def test_bad_update_writes_nothing(error, name, spoil):
    written = {"cos": torch.zeros(2, 3, 4), "sin": torch.zeros(2, 3, 4), "alphas": torch.zeros(2)}
    arguments = written | {"lengths": torch.tensor([9, 1]), "original_length": 4}
    with pytest.raises(error, match=f"^{name}"):
        ops.update_rope_tables(**arguments | {name: spoil(**arguments)})
    assert not any(x.any() for x in written.values())
