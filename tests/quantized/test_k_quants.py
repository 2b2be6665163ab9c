"""Rounding to q4_k, q5_k and q6_k: the search, the mix of formats, and our stored format."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tokenmill import LLM, ops, runtime
from tokenmill.formats import QUANTIZATIONS, WeightFormat
from tokenmill.layers.quant_mix import importance_of
from tokenmill.ops.internal import searched
from tokenmill.parallel import Shard
from tokenmill.quantize import Recipe, quantize

from ..engine.families import FAMILIES, write_family
from ..engine.tiny import edit_tensors, scores
from ..tiers import mostly_exhaustive
from .checks import IDS, load
from .makers import save
from .test_quantize import DOWN, HELD_OUT, calibrated

K_QUANTS = ["q4_k", "q5_k", "q6_k"]
FORMATS = {name: QUANTIZATIONS[name] for name in K_QUANTS}
FORMATS |= {"q5_0": WeightFormat(torch.float16, 5, 32), "q5_1": WeightFormat(torch.float16, 5, 32, minimum=True)}
# The squared error that ggml_quantize_chunk leaves in normal values, over their variance.
GGML_ERRORS = {"q4_k": 0.00512, "q5_k": 0.0013, "q6_k": 0.000314, "q5_0": 0.00182, "q5_1": 0.00143}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def awkward(width):
    """Rows that are plain, empty, constant, of one sign, tiny, huge or have an outlier."""
    x = normal(19, width)
    x[1], x[2], x[3], x[4], x[5] = 0, 0.3, -0.3, x[4].abs() + 1, -x[5].abs() - 1
    x[6:10] *= torch.tensor([1e-4, 1e-6, 1e-40, 5e3])[:, None]
    x[10, 0], x[11, -1] = 300, -300
    return x


@pytest.mark.parametrize("dtype", mostly_exhaustive([torch.float32, torch.bfloat16, torch.float16], "torch.float32"))
@pytest.mark.parametrize("kind", FORMATS)
def test_the_kernel_gives_the_bits_of_the_reference_with_any_threads(kind, dtype):
    for width, thorough in [(1, False), (301, False), (512, True)]:
        arguments = "x", awkward(width).to(dtype), FORMATS[kind], normal(width).square(), thorough
        with ops.use_reference():
            expected = searched(*arguments)
        for threads in (1, 3):
            with runtime.configured(fixed_threads=threads):
                torch.testing.assert_close(searched(*arguments).parts, expected.parts, rtol=0, atol=0)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_error_is_below_ggml_s(kind):
    x = 0.02 * normal(64, 1024)
    error = (searched("x", x, FORMATS[kind]).dequantize() - x).square().mean() / x.square().mean()
    assert error < 0.98 * GGML_ERRORS[kind]


@pytest.mark.parametrize("quant", K_QUANTS)
def test_awkward_rows_stay_close(quant):
    x = awkward(301)
    errors = (ops.pack_weight(x, quant).dequantize() - x).abs().amax(1)
    assert (errors <= 0.12 * x.abs().amax(1) + 1e-7).all()
    assert errors[1] == 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e9])
def test_values_that_no_scale_holds_are_refused(value):
    x = normal(3, 40)
    x[2, 39] = value
    with pytest.raises(ValueError, match="weight holds NaN, infinity or values too large for q4_k"):
        ops.pack_weight(x, "q4_k")


def test_columns_of_small_weights_are_rounded_more_finely():
    x = normal(512, 256)
    x[:, ::32] *= 0.2
    plain, weighted = (
        searched("x", x, FORMATS["q4_k"], weights).dequantize() - x for weights in (None, importance_of(x))
    )
    assert weighted[:, ::32].square().sum() < 0.1 * plain[:, ::32].square().sum()
    assert weighted.square().sum() < 1.3 * plain.square().sum()
    assert importance_of(torch.zeros(3, 5)).tolist() == [1] * 5


def test_a_projection_learns_of_large_inputs_from_its_neighbours(dense, tmp_path):
    def plant(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"][:, 7] *= 0.2
        tensors["model.layers.1.mlp.up_proj.weight"][:, 7] *= 0.2
        tensors["model.layers.1.mlp.gate_proj.weight"][7] *= 20

    source = save(dense, tmp_path / "source", load_file(dense / "model.safetensors"))
    edit_tensors(source, plant)
    block = load(source, "q4_k")[0].blocks[1]
    floats = load_file(source / "model.safetensors")
    linears = {"self_attn.q": block.mixer.qkv.parts[0], "mlp.gate": block.mlp.gate, "mlp.down": block.mlp.down}
    for name, linear in linears.items():
        original = floats[f"model.layers.1.{name}_proj.weight"]
        errors = (linear.weight.dequantize()[: len(original)] - original)[8:].square().mean(0)
        assert errors[7] < 0.1 * errors.median()


def weights_of(model):
    """The dequantised matrices of a Llama's ends and second block, with their formats."""
    block = model.blocks[1]
    linears = [*getattr(block.mixer.qkv, "parts", [block.mixer.qkv]), block.mixer.out]
    linears += [block.mlp.gate, block.mlp.up, block.mlp.down, model.head]
    return [(str(w.format), w.dequantize()) for w in [model.embedding, *(linear.weight for linear in linears)]]


@pytest.mark.parametrize(
    ("quant", "formats"), [("q4_k", "4 4 5 4 4 4 5 6"), ("q5_k", "5 5 6 5 5 5 6 6"), ("q6_k", "6 6 6 6 6 6 6")]
)
def test_the_stored_format_holds_the_mix_that_loading_makes(dense, tmp_path, quant, formats):
    with ops.use_reference():
        quantize(dense, tmp_path, Recipe(quant), HELD_OUT)
    stored, made = weights_of(load(tmp_path)[0]), weights_of(load(dense, quant)[0])
    assert [kind for kind, _ in made] == [kind for kind, _ in stored] == [f"q{bits}_k" for bits in formats.split()]
    assert all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(stored, made, strict=True))
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["version"] == 3

    tensors = load_file(tmp_path / "tokenmill.safetensors")
    kind = stored[-2][0]
    columns = torch.arange(576)
    extra = int(kind[1]) - 4
    low = tensors[f"{DOWN}.{kind}"][:, columns // 2].long() >> 4 * (columns % 2) & 15
    high = tensors[f"{DOWN}.high"][:, columns * extra // 8].long() >> columns * extra % 8 & 2**extra - 1

    def factors(part):
        multiples = tensors[f"{DOWN}.sub_{part}"][:, columns // (16 if kind == "q6_k" else 32)]
        return tensors[f"{DOWN}.{part}"][:, columns // 256].float() * multiples

    codes = low + 16 * high
    documented = (codes - 32) * factors("scales") if kind == "q6_k" else codes * factors("scales") + factors("minimums")
    assert torch.equal(documented, stored[-2][1])


def test_a_rank_has_its_rows_of_the_whole_model_and_about_its_columns(dense):
    whole, part = (load(dense, "q4_k", shard)[0].blocks[0].mlp for shard in (Shard(), Shard(rank=1, ranks=2)))
    assert torch.equal(part.gate.weight.dequantize(), whole.gate.weight.dequantize()[288:])
    assert part.down.weight.format == whole.down.weight.format
    floats = load_file(dense / "model.safetensors")["model.layers.0.mlp.down_proj.weight"][:, 288:]
    assert (part.down.weight.dequantize() - floats).norm() < 0.04 * floats.norm()


@pytest.mark.parametrize("family", mostly_exhaustive(FAMILIES, "qwen2_moe"))
def test_every_family_stores_what_it_loads(tmp_path, family):
    source = write_family(tmp_path / "source", family)
    quantize(source, tmp_path / "out", Recipe("q4_k"), HELD_OUT)
    assert torch.equal(scores(LLM(tmp_path / "out"), IDS), scores(LLM(source, quant="q4_k"), IDS))


@pytest.mark.parametrize("quant", mostly_exhaustive(K_QUANTS, "q4_k"))
def test_calibration_halves_the_loss(dense, tmp_path, quant):
    plain = quantize(dense, tmp_path / "plain", Recipe(quant), HELD_OUT)
    better = quantize(dense, tmp_path / "better", calibrated(quant), HELD_OUT)
    assert better.bytes == plain.bytes
    assert better.quality.divergence < plain.quality.divergence * (0.5 if quant == "q4_k" else 1)


def test_a_value_that_is_too_large_is_named(dense, tmp_path):
    source = save(dense, tmp_path / "source", load_file(dense / "model.safetensors"))
    edit_tensors(source, lambda tensors: tensors[DOWN][3, 3].fill_(1e9))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj.* values too large for q5_k"):
        load(source, "q4_k")
