"""Every family, cut over ranks that are threads, against one process."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import LLM, SamplingParams, Speculation
from tokenmill.parallel import balance
from tokenmill.parallel.communicator import even_cuts

from ..engine.cheating import Cheat
from ..engine.families import FAMILIES, has_experts, write_family
from ..engine.test_mtp import write_with_head
from ..engine.tiny import edit_tensors, random_ids, write_model
from ..tiers import mostly_exhaustive
from .threads import split_llm

pytestmark = pytest.mark.filterwarnings("error:the model in config.json does not use")

PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=True, prompt_logprobs=True)
PROMPTS = [random_ids(75), random_ids(9, seed=1), random_ids(1, seed=2)]
WITH_EXPERTS = list(filter(has_experts, FAMILIES))


def assert_like_one_process(outputs, expected):
    for out, wanted in zip(outputs, expected, strict=True):
        assert out.token_ids == wanted.token_ids
        ours, theirs = (torch.tensor(one.prompt_logprobs[1:] + one.logprobs) for one in (out, wanted))
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", mostly_exhaustive(FAMILIES, "gemma3_text", "qwen2_moe", "deepseek_v3", "qwen3_next"))
def test_tensor_parallel(tmp_path, family):
    expected = LLM(folder := write_family(tmp_path, family), kv_cache="f32").generate(PROMPTS, PARAMS)
    with split_llm(folder, kv_cache="f32", tensor_parallel=2 if family == "qwen3_next" else 4) as llm:
        assert_like_one_process(llm.generate(PROMPTS, PARAMS), expected)


@pytest.mark.parametrize("family", mostly_exhaustive(WITH_EXPERTS, "mixtral", "deepseek_v3"))
@pytest.mark.parametrize("quant", [None, "q4_0", pytest.param("q4_k", marks=pytest.mark.exhaustive)])
def test_experts_give_the_same_bits_wherever_they_lie(tmp_path, family, quant):
    expected = LLM(folder := write_family(tmp_path, family), quant=quant).generate(PROMPTS, PARAMS)
    with split_llm(folder, quant=quant, expert_parallel=3, redundant_experts=2, rebalance_tokens=4) as llm:
        assert llm.generate(PROMPTS, PARAMS) == expected
        assert llm._loaded.engine.status().expert_moves > 0


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_quantised_shards_hold_the_codes_of_the_whole(tmp_path, quant):
    folder = write_model(tmp_path, intermediate_size=160, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    whole = LLM(folder, quant=quant, kv_cache="f32")
    with split_llm(folder, quant=quant, kv_cache="f32", tensor_parallel=2) as llm:
        assert_like_one_process(llm.generate(PROMPTS[1:], PARAMS), whole.generate(PROMPTS[1:], PARAMS))


def test_batching_and_speculation_change_no_bit(tmp_path):
    folder, params = write_family(tmp_path, "qwen3_moe"), replace(PARAMS, temperature=1, seed=4, max_tokens=12)
    with split_llm(folder, tensor_parallel=3, prefix_cache=False) as llm:
        expected = [llm.generate([prompt], params)[0].logprobs for prompt in PROMPTS]
    itself = Speculation("model", model=folder, max_tokens=np.int64(3), adaptive=False)
    with split_llm(folder, tensor_parallel=3, speculate=itself, step_tokens=40) as llm:
        outputs = llm.generate(PROMPTS, params)
    assert [out.logprobs for out in outputs] == expected
    assert all(out.drafted_tokens for out in outputs)


def test_an_mtp_head_guesses_as_in_one_process(tmp_path):
    folder, guesses = write_with_head(tmp_path, "deepseek_v3", trained=False), []

    def run(llm):
        [drafter] = llm._loaded.engine._speculator._drafters
        outputs = llm.generate(PROMPTS[1:2], PARAMS)
        guesses.append(drafter._runner.logits[0].clone())
        return outputs

    options = {"kv_cache": "f32", "speculate": Speculation("mtp", adaptive=False)}
    with split_llm(folder, tensor_parallel=2, expert_parallel=2, **options) as llm:
        assert_like_one_process(run(llm), run(LLM(folder, **options)))
    assert guesses[0].any()
    torch.testing.assert_close(*guesses, atol=2e-3, rtol=0)


def test_recurrent_snapshots_and_a_mixed_cache(tmp_path):
    folder, prompts = write_family(tmp_path, "qwen3_next"), [random_ids(70), [*random_ids(70)[:65], 5]]
    params, options = (
        replace(PARAMS, prompt_logprobs=False),
        {"kv_cache": "mixed", "speculate": "ngram", "step_tokens": 32},
    )
    whole = LLM(folder, **options)
    with split_llm(folder, expert_parallel=2, **options) as llm:
        for prompt in prompts:
            [out] = llm.generate([prompt], params)
            assert out.logprobs == whole.generate([prompt], params)[0].logprobs
    assert out.cached_tokens > 0


def test_every_rank_takes_its_recurrent_state_through_the_accepted_tokens(tmp_path):
    folder, params = write_family(tmp_path, "qwen3_next"), replace(PARAMS, max_tokens=20)
    expected = LLM(folder, kv_cache="f32").generate(PROMPTS, params)
    with split_llm(folder, kv_cache="f32", tensor_parallel=2, speculate=Speculation("ngram", adaptive=False)) as llm:
        llm._loaded.engine._speculator._drafters = [Cheat(expected, 0.3)]
        outputs = llm.generate(PROMPTS, params)
    assert_like_one_process(outputs, expected)
    assert all(out.drafted_tokens > out.accepted_tokens > 0 for out in outputs)


def test_rebalancing_evens_out_a_skewed_load(tmp_path):
    def favour_the_first(tensors):
        for name, bias in tensors.items():
            if "correction_bias" in name:
                bias.zero_()[:2] = 5

    edit_tensors(folder := write_family(tmp_path, "deepseek_v3", n_group=1, topk_group=1), favour_the_first)
    prompts, params = [random_ids(200, seed) for seed in range(2)], replace(PARAMS, max_tokens=1)
    with split_llm(folder, expert_parallel=4, redundant_experts=4, rebalance_tokens=200) as llm:
        imbalances = []
        for prompt in prompts:
            assert llm.generate([prompt], params) == LLM(folder).generate([prompt], params)
            imbalances.append(llm._loaded.engine.status().expert_imbalance)
    assert imbalances[0] > 1.4
    assert imbalances[1] < 1.2


@given(st.lists(st.integers(0, 1000), min_size=4, max_size=24), st.integers(2, 4), st.integers(0, 4))
def test_moves_lead_to_a_layout_with_every_expert(loads, ranks, redundant):
    loads, cuts = np.array(loads), even_cuts(len(loads) + redundant, ranks)
    old = balance.first_layout(len(loads), cuts)
    new = balance.balanced_layout(old, loads, cuts)
    assert set(new) == set(range(len(loads)))
    sources, targets = balance.moves_between(old, new, cuts)
    old[targets] = old[sources]
    assert (old == new).all()


def test_a_long_tail_over_many_ranks():
    loads, cuts = 1e6 / np.arange(1, 257), even_cuts(256 + 32, 32)
    old = balance.first_layout(256, cuts)
    assert balance.imbalance(old, loads, cuts) > 5
    assert balance.imbalance(balance.balanced_layout(old, loads, cuts), loads, cuts) < 1.2


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mistral", {"tensor_parallel": 7}, "only 6 attention heads"),
        ("qwen3_next", {"tensor_parallel": 3}, "only 2 key heads"),
        ("mistral", {"expert_parallel": 2}, "has no experts"),
        ("mixtral", {"expert_parallel": 6}, "redundant_experts must be from 1 to 25"),
        ("mixtral", {"expert_parallel": 2, "redundant_experts": 6}, "from 0 to 5, not 6"),
        ("mixtral", {"expert_parallel": 2, "tensor_parallel": 3}, "must be equal"),
        ("mixtral", {"redundant_experts": 1}, "need expert_parallel"),
        ("mixtral", {"tensor_parallel": 0}, "tensor_parallel must be"),
    ],
)
def test_an_impossible_split_is_refused_before_loading(tmp_path, family, options, message):
    (write_family(tmp_path, family) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, **options)
