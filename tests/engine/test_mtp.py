"""Heads for multi-token prediction: trained here on a toy language, and stored as their makers store them."""

import copy
import re

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import modeling_layers

from tokenmill import LLM, SamplingParams, Speculation

from ..tiers import mostly_exhaustive
from .families import write_family
from .tiny import edit_tensors, oracle, perturbed, random_ids

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
_DEEPSEEK = {"mtp_block": "model.layers.2", "post_norm": "model.layers.2.shared_head.norm"}
_DEEPSEEK |= {part: f"model.layers.2.{part}" for part in ("enorm", "hnorm", "eh_proj")}
_QWEN = {
    "mtp_block": "mtp.layers.0",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
}
LAYOUTS = {
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "glm4_moe_lite"], _DEEPSEEK),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _QWEN),
    "ernie4_5_moe": {
        "mtp_block": "model.mtp_block.0",
        "enorm": "model.mtp_emb_norm.0",
        "hnorm": "model.mtp_hidden_norm.0",
        "eh_proj": "model.mtp_linear_proj.0",
        "post_norm": "model.norm",
    },
}


def sentences(count, length):
    """Each token is the sum of the two before it, modulo 8, so a head needs both of its inputs."""
    columns = list(torch.randint(8, (2, count)))
    while len(columns) < length:
        columns.append((columns[-1] + columns[-2]) % 8)
    return torch.stack(columns, 1) + 10


def head_states(head, hidden, following):
    return head.forward_layer(0, hidden, torch.arange(following.shape[1])[None], None, input_ids=following)


def train(model, head):
    """Until both know the language. How many steps that takes depends on the processor's rounding."""
    optimizer = torch.optim.Adam({*model.parameters(), *head.parameters()}, 4e-3)
    for _ in range(600):
        text = sentences(12, 45)
        hidden, loss = model.model(text[:, :-1]).last_hidden_state, 0
        for ahead in (1, 2, 3):
            hidden = head_states(head, hidden[:, :-1], text[:, ahead - 1 : -1]) if ahead > 1 else hidden
            loss += cross_entropy(model.lm_head(hidden)[:, 1:].mT, text[:, ahead + 1 :])
        if loss < 0.15:
            return
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    pytest.fail(f"the loss is still {loss:.2f}")


def new_head(model):
    """The head of transformers. For Qwen and GLM-4.7-Flash it must be told of its layer, which is as in vLLM."""
    told = copy.copy(model)
    told.config = copy.deepcopy(model.config)
    told.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"], "mtp_mlp_layer_types": ["sparse"]})
    head = modeling_layers.MtpModel(told, 1)
    [layer] = head.layers
    for name in ("enorm", "hnorm", "post_norm"):  # it copies the last layer's first norm, which may be a gated one
        setattr(layer, name, type(model.model.norm)(model.config.hidden_size, eps=model.config.rms_norm_eps))
    return head.eval()


def write_with_head(folder, family, trained, **changes):
    return _with_head(folder, family, trained, **changes)[0]


def _with_head(folder, family, trained, **changes):
    """(the folder, the model, its head)"""
    write_family(folder, family, num_nextn_predict_layers=1, initializer_range=0.05 if trained else 0.15, **changes)
    model = oracle(folder)
    head = new_head(model)
    for weight in head.layers.parameters():
        if weight.ndim > 1:  # experts are left uninitialised
            torch.nn.init.normal_(weight, std=model.config.initializer_range)
    perturbed(head.layers)
    if family == "ernie4_5_moe":
        head.layers[0].post_norm = model.model.norm
    if trained:
        train(model, head)
    stored = {}
    for name, tensor in head.layers[0].state_dict().items():
        name = re.sub(r"^\w+", lambda part: LAYOUTS[family][part[0]], name)
        if stacked := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name):
            parts = stacked[2].split("_")
            for expert, matrix in enumerate(tensor):
                stored |= {
                    f"{stacked[1]}.{expert}.{part}_proj.weight": rows.clone()
                    for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
                }
        else:
            stored[name] = tensor.clone()
    model.save_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    return folder, model, head


def head_steps(llm, max_tokens, monkeypatch):
    """Returns, for each step of the MTP head, the tokens, the drafts so far, and its log-probabilities."""
    [drafter], seen = llm._loaded.engine._speculator._drafters, []
    predict = drafter._predict

    def spy(drafts):
        predict(drafts)
        seen.append((list(drafts[0].request.tokens), list(drafts[0].tokens), drafter._runner.logits[0].log_softmax(-1)))

    monkeypatch.setattr(drafter, "_predict", spy)
    llm.generate([random_ids(60)], SamplingParams(max_tokens=max_tokens, seed=0, ignore_eos=True))
    assert {len(guesses) for _, guesses, _ in seen} == {0, 1, 2}
    return seen


@pytest.mark.parametrize("family", mostly_exhaustive(LAYOUTS, "deepseek_v3", "ernie4_5_moe", "qwen3_5_text"))
@torch.no_grad()
def test_head_agrees_with_transformers_over_several_steps(tmp_path, family, monkeypatch):
    folder, model, head = _with_head(tmp_path, family, trained=False)
    llm = LLM(folder, kv_cache="f32", step_tokens=23, speculate=Speculation("mtp", adaptive=False))
    seen = head_steps(llm, 8, monkeypatch)

    if family in ("deepseek_v3", "ernie4_5_moe", "glm4_moe"):  # whose tensors transformers can find by itself
        model = oracle(folder)
        monkeypatch.setattr(model, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2\.", "mtp"])
        head = modeling_layers.MtpModel.from_pretrained(model)
    for tokens, guesses, ours in seen:
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(guesses) + 1):
            last = head_states(head, hidden, torch.tensor([tokens[1:] + guesses[:count]]))[:, -1:]
            hidden = torch.cat([hidden, last], 1)
        torch.testing.assert_close(ours, model.lm_head(last)[0, 0].log_softmax(-1), atol=2e-3, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe", "qwen3_5_text"])
def test_a_trained_head_is_accepted_and_lookup_adds_to_it(tmp_path, family):
    folder, prompts = write_with_head(tmp_path, family, trained=True), sentences(6, 5).tolist()
    plain, accepted = LLM(folder, speculate=None), {}
    sampled = SamplingParams(max_tokens=40, temperature=1.5, seed=2, n=2, logprobs=True, prompt_logprobs=True)
    for method in ("mtp", "hybrid"):
        llm = LLM(folder, speculate=Speculation(method, model_steps=2, adaptive=False), cache_tokens=200)
        outputs = llm.generate(prompts, GREEDY)
        assert outputs == plain.generate(prompts, GREEDY)
        assert llm.generate(prompts, sampled) == plain.generate(prompts, sampled)
        hits = sum(out.accepted_tokens for out in outputs)
        accepted[method] = hits / (sum(len(out.token_ids) for out in outputs) - hits)  # per step
    assert 1.2 < accepted["mtp"] <= 2 < accepted["hybrid"]
    for method in ("hybrid", "auto"):
        llm = LLM(folder, speculate=method)
        outputs = [out for prompt in prompts for out in llm.generate([prompt], GREEDY)]
        assert outputs == plain.generate(prompts, GREEDY)
        assert sum(out.accepted_tokens for out in outputs) > 100
