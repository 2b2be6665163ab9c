"""LoRA adapters: against their merged weights, in mixed batches, and on any format of weights."""

from dataclasses import replace

import pytest
import torch

from tokenmill import LLM, SamplingParams, Speculation

from ..parallel.threads import split_llm
from ..tiers import mostly_exhaustive
from .adapters import write_adapter
from .tiny import edit_json, oracle, oracle_scores, random_ids, write_model

PARAMS = SamplingParams(max_tokens=8, temperature=0, logprobs=True, ignore_eos=True)
IDS = random_ids(40)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def scores(llm, lora):
    [out] = llm.generate([IDS], SamplingParams(max_tokens=0, prompt_logprobs=True), lora=lora)
    return torch.tensor(out.prompt_logprobs[1:])


@pytest.fixture(scope="module")
def two(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "a": write_adapter(tiny, folder / "a"),
        "b": write_adapter(tiny, folder / "b", 1, r=19, target_modules=["v_proj", "up_proj"]),
    }


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (None, {}),
        (None, {"use_rslora": True, "rank_pattern": {"k_proj": 7}, "alpha_pattern": {r"layers\.1\..*up_proj": 30}}),
        ("phi3", {}),
        ("granite", {}),
        ("qwen3_moe", {"target_modules": ATTENTION}),
        ("nemotron_h", {"target_modules": ["in_proj", "up_proj", "q_proj"]}),
    ],
)
def test_an_adapter_gives_what_its_merged_weights_do(tiny, checkpoints, tmp_path, family, settings):
    base = checkpoints(family) if family else tiny
    adapter = write_adapter(base, tmp_path / "adapter", merged=tmp_path / "merged", **settings)
    llm = LLM(base, kv_cache="f32", lora={"mine": adapter})
    torch.testing.assert_close(scores(llm, "mine"), oracle_scores(oracle(tmp_path / "merged"), IDS), atol=2e-3, rtol=0)
    torch.testing.assert_close(scores(llm, None), oracle_scores(oracle(base), IDS), atol=2e-3, rtol=0)
    assert (scores(llm, "mine") - scores(llm, None)).abs().max() > 0.05


@pytest.mark.parametrize("quant", mostly_exhaustive([None, "q8_0", "q4_k"], "None", "q8_0"))
def test_a_mixed_batch_changes_no_bit_and_shares_no_page(tiny, two, quant):
    names = ["b", None, "a", "b", None, "a"]
    prompts = [IDS, IDS, IDS, [5], random_ids(9) * 3, random_ids(9) * 3]
    alone = {name: LLM(tiny, quant=quant, lora=name and {name: two[name]}, speculate=None) for name in {*names}}
    expected = [
        alone[name].generate([prompt], PARAMS, lora=name)[0] for name, prompt in zip(names, prompts, strict=True)
    ]
    llm = LLM(tiny, quant=quant, lora=two, step_tokens=50, speculate=Speculation("ngram", adaptive=False, min_ngram=1))
    first, second = (llm.generate(prompts, PARAMS, lora=names) for _ in range(2))
    assert first == second == expected
    assert [out.cached_tokens for out in first[:3] + second[:3]] == [0, 0, 0, 32, 32, 32]


def test_quantised_weights_take_the_same_change(tiny, two):
    exact, rounded = (LLM(tiny, quant=quant, lora=two) for quant in (None, "q8_0"))
    error = (scores(rounded, "a") - scores(exact, "a")).abs().mean()
    assert (
        error
        < 2 * (scores(rounded, None) - scores(exact, None)).abs().mean()
        < (scores(exact, "a") - scores(exact, None)).abs().mean() / 5
    )


def test_ranks_divide_an_adapter(tiny, two):
    expected = scores(LLM(tiny, kv_cache="f32", lora=two), "a")
    with split_llm(tiny, kv_cache="f32", tensor_parallel=2, lora=two) as llm:
        torch.testing.assert_close(scores(llm, "a"), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "lora_magnitude|use_dora"),
        ({"modules_to_save": ["norm"]}, "norm.weight, which this model has no place for"),
        ({"target_modules": ["lm_head"]}, "lm_head.*no place for"),
        ({"bias": "all"}, "bias in .* must be one of none"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_no_part_of_an_adapter_is_left_out(tiny, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, lora={"mine": write_adapter(tiny, tmp_path, **settings)})


def test_refusals(tiny, two, tmp_path):
    with pytest.raises(ValueError, match="does not fit this model"):
        LLM(write_model(tmp_path / "other", intermediate_size=50), lora=two)
    with pytest.raises(FileNotFoundError, match="should hold a LoRA adapter"):
        LLM(tiny, lora={"mine": tmp_path / "none"})
    edit_json(write_adapter(tiny, tmp_path / "pissa") / "adapter_config.json", init_lora_weights="pissa_niter_4")
    with pytest.raises(ValueError, match="changes the base weights"):
        LLM(tiny, lora={"mine": tmp_path / "pissa"})
    llm = LLM(tiny, lora=two)
    with pytest.raises(ValueError, match="lora is 'c', but the adapters are: a, b"):
        llm.generate("a", replace(PARAMS, max_tokens=1), lora="c")
    with pytest.raises(ValueError, match="2 prompts but 1 entries"):
        llm.generate(["a", "b"], lora=["a"])
