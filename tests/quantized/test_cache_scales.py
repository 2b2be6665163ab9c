"""An FP8 KV cache, with a checkpoint's scales and without."""

import pytest
import torch
import transformers

from tokenmill import LLM, SamplingParams

from ..engine.families import write_family
from ..engine.tiny import edit_json, edit_tensors, oracle, random_ids, scores, write_model
from ..parallel.threads import split_llm

IDS = random_ids(90)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
SAMPLED = SamplingParams(max_tokens=8, seed=1, ignore_eos=True, logprobs=True)
# [layers, keys and values, heads]. They are small enough to clip, so that a scale that is not used shows.
SCALES = torch.tensor([[[0.004, 0.007], [0.003, 0.005]], [[0.006, 0.002], [0.008, 0.004]]])


def calibrated(folder, names=("k_scale", "v_scale"), scales=SCALES, **settings):
    stored = {
        f"model.layers.{layer}.self_attn.{name}": scales[layer, side, :, None, None].clone()
        for layer in range(2)
        for side, name in enumerate(names)
    }
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    edit_json(folder / "config.json", quantization_config=FP8 | settings)
    return folder


def scores_with_rounded_cache(model, scales):
    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, layer, *arguments, **options):
            pairs = zip((keys, values), scales[layer, :, :, None, None], strict=True)
            rounded = [(x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs]
            return super().update(*rounded, layer, *arguments, **options)

    with torch.no_grad():
        logits = model(torch.tensor([IDS]), past_key_values=Rounding()).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]


@pytest.mark.parametrize(
    ("names", "scales"),
    [
        (("k_scale", "v_scale"), SCALES),
        (("k_proj.k_scale", "v_proj.v_scale"), SCALES[..., :1]),
        (("k_proj.output_scale", "v_proj.output_scale"), SCALES[..., 1:]),
        (("kv_scale",), SCALES[:, :1, :1].expand(2, 2, 1)),
    ],
)
def test_the_cache_rounds_with_the_checkpoints_scales(tmp_path, names, scales):
    """A value that lies between two codes may round either way, so a few tokens may differ."""
    expected = scores_with_rounded_cache(oracle(write_model(tmp_path)), scales)
    calibrated(tmp_path, names, scales)
    assert (scores(LLM(tmp_path, kv_cache="fp8"), IDS) - expected).abs().median() < 1e-3
    assert (scores(LLM(tmp_path, kv_cache="f32"), IDS) - expected).abs().median() > 0.05


def test_scales_hold_in_chunks_from_disk_and_over_ranks(tmp_path):
    folder = calibrated(write_model(tmp_path / "model"))
    [expected] = LLM(folder, kv_cache="fp8").generate(IDS, SAMPLED)
    for cached in (0, 80):
        [out] = LLM(folder, kv_cache="fp8", step_tokens=23, cache_dir=tmp_path).generate(IDS, SAMPLED)
        assert (out.cached_tokens, out.logprobs) == (cached, expected.logprobs)
    with split_llm(folder, kv_cache="fp8", tensor_parallel=2) as llm:
        assert (scores(llm, IDS) - scores(LLM(folder, kv_cache="fp8"), IDS)).abs().median() < 1e-3


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
def test_without_scales_each_token_finds_its_own(tmp_path, family):
    folder = write_family(tmp_path, family)
    exact, *others = (scores(LLM(folder, kv_cache=kind), IDS) for kind in ("f32", "int8", "fp8", "int4"))
    int8, fp8, int4 = ((other - exact).abs().median() for other in others)
    assert int8 < fp8 < int4 / 2


@pytest.mark.parametrize("settings", [{"kv_cache_scheme": {"num_bits": 4}}, {"kv_cache_quant_algo": "NVFP4"}])
def test_scales_for_4_bits_are_not_taken(tmp_path, settings):
    expected = scores(LLM(write_model(tmp_path), kv_cache="fp8"), IDS)
    assert torch.equal(scores(LLM(calibrated(tmp_path, **settings), kv_cache="fp8"), IDS), expected)


@pytest.mark.parametrize(
    ("names", "scales", "cause"),
    [
        (("k_scale", "v_scale"), 0 * SCALES, "k_scale.* not positive"),
        (("k_scale", "v_scale"), torch.ones(2, 2, 3), "k_scale.* each of 2 KV heads"),
        (("k_scale",), SCALES, "v_scale"),
    ],
)
def test_a_bad_scale_is_named_where_it_would_be_used(tmp_path, names, scales, cause):
    assert LLM(calibrated(write_model(tmp_path), names, scales)).generate(IDS, SAMPLED)
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path, kv_cache="fp8")
