"""The LlmBoost registry, and its back ends against transformers."""

import types

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokenmill.compat.llm_boost import LlamaBoost, LlmBoostRegister, QwenBoost

from ..docs import blocks_of
from ..engine.tiny import VOCABULARY, random_ids
from ..parallel.threads import on_ranks

SETTINGS = {
    "compute_dtype": torch.float32,
    "hidden_size": 192,
    "num_heads": 6,
    "n_kv_heads": 2,
    "num_layers": 2,
    "max_decode_length": 20,
    "num_blocks": 9,
    "block_size": 5,
}
TABLES = [[7, 2, 5, 0], [4, 8, 1, -1]]
PROMPTS = [random_ids(13), random_ids(6, seed=1)]
STACKS = {
    "attention.w_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.wo": ["self_attn.o_proj"],
    "feed_forward.w_gate_hidden": ["mlp.gate_proj", "mlp.up_proj"],
    "feed_forward.w2": ["mlp.down_proj"],
    "attention_norm": ["input_layernorm"],
    "ffn_norm": ["post_attention_layernorm"],
}


class Host:
    """Drives a back end as a framework would, with the weights of a transformers model."""

    def __init__(self, kind="llama", **changes):
        sizes = {"hidden_size": 192, "intermediate_size": 109, "num_attention_heads": 6, "num_key_value_heads": 2}
        sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "initializer_range": 0.1, "rope_theta": 300.0}
        self.oracle = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes)).eval()
        for parameter in self.oracle.requires_grad_(False).parameters():
            parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
        self.cos, self.sin = (x[0] for x in self.oracle.model.rotary_emb(torch.zeros(1), torch.arange(20)[None]))

    def weights(self):
        state = self.oracle.state_dict()
        found = {
            "model.tok_embeddings.embedding_weight": state["model.embed_tokens.weight"],
            "model.norm_out.weight": state["model.norm.weight"],
            "lm_head.weight": state["lm_head.weight"],
        }
        for layer, kind in ((f"model.layers.{i}", kind) for i in range(2) for kind in ("weight", "bias")):
            for name, parts in STACKS.items():
                if f"{layer}.{parts[0]}.{kind}" in state:
                    found[f"{layer}.{name}.{kind}"] = torch.cat([state[f"{layer}.{part}.{kind}"] for part in parts])
        return found

    def boost(self, name="Llama"):
        boost = LlmBoostRegister.get_instance(model_name=name, config=types.SimpleNamespace(**SETTINGS))
        boost.set_weights(self.weights(), torch.float32)
        boost.set_kvcache()
        return boost

    def inputs(self, spans):
        places = [(index, position) for index, span in enumerate(spans) for position in span]
        return {
            "input_ids": np.array([PROMPTS[index][position] for index, position in places]),
            "position_ids": torch.tensor([position for _, position in places]),
            "cos_embed": self.cos,
            "sin_embed": self.sin,
            "block_tables": TABLES,
            "slot_mapping": [TABLES[index][position // 5] * 5 + position % 5 for index, position in places],
            "batch_valid_length": [span.stop for span in spans],
            "lm_head_indices": [0, len(spans[0]) - 1, len(places) - 1],
            "seq_lens": [len(span) for span in spans],
        }

    def expected(self, *places):
        return torch.stack([self.oracle(torch.tensor([PROMPTS[i]])).logits[0, position] for i, position in places])


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("Llama", "llama", {"rms_norm_eps": 1e-5}),
        ("Qwen", "qwen2", {}),
        pytest.param("Qwen", "llama", {"attention_bias": True, "mlp_bias": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_prefill_in_two_pieces_and_decode(name, kind, changes):
    host = Host(kind, **changes)
    boost = host.boost(name)
    boost.add_flags(is_first_iteration=True)
    assert_close(boost.forward(host.inputs([range(8), range(3)])), host.expected((0, 0), (0, 7), (1, 2)))
    assert_close(boost.forward(host.inputs([range(8, 11), range(3, 4)])), host.expected((0, 8), (0, 10), (1, 3)))
    boost.add_flags(is_first_iteration=False)
    for first, second in ((11, 4), (12, 5)):
        inputs = host.inputs([range(first, first + 1), range(second, second + 1)])
        got = boost.forward(inputs | {"position_ids": None, "lm_head_indices": None})
        assert_close(got, host.expected((0, first), (1, second)))


def part_of(weights, rank, divided_head):
    """One of two ranks' weights. The MLP's 109 channels and the vocabulary do not divide evenly."""

    def own(name, tensor):
        if "w_qkv" in name or "w_gate_hidden" in name:
            stacked = tensor.split([192, 64, 64]) if "w_qkv" in name else tensor.chunk(2)
            return torch.cat([part.chunk(2)[rank] for part in stacked])
        if name.endswith(("wo.weight", "w2.weight")):
            return tensor.chunk(2, 1)[rank]
        return tensor.chunk(2)[rank] if divided_head and "lm_head" in name else tensor

    return {name: own(name, tensor) for name, tensor in weights.items()}


@pytest.mark.parametrize("divided_head", [False, True])
def test_two_ranks_each_get_all_logits(divided_head):
    host = Host(attention_bias=True, mlp_bias=True)

    def run(group):
        boost = LlmBoostRegister.get_instance(model_name="Qwen", config=SETTINGS, group=group)
        boost.set_weights(part_of(host.weights(), group.rank(), divided_head), torch.float32)
        boost.set_kvcache()
        assert boost.k_caches[0].shape == (9, 5, 1, 32)
        boost.add_flags(True)
        prefill = boost.forward(host.inputs([range(8), range(3)]))
        boost.add_flags(False)
        return torch.cat([prefill, boost.forward(host.inputs([range(8, 9), range(3, 4)]))])

    first, second = on_ranks(2, run)
    assert torch.equal(first, second)
    assert_close(first, host.expected((0, 0), (0, 7), (1, 2), (0, 8), (1, 3)))


def test_what_one_rank_gets_wrong_is_an_error_on_all():
    host = Host(rms_norm_eps=1e-5)
    inputs = host.inputs([range(8), range(3)])

    def run(group):
        with pytest.raises(ValueError, match="n_kv_heads is 3, which 2 ranks cannot divide"):
            LlamaBoost(SETTINGS | {"n_kv_heads": 3}, group)
        boost, rank = LlamaBoost(SETTINGS, group), group.rank()
        own = part_of(host.weights(), rank, True)
        with pytest.raises(ValueError, match=r"w_qkv.weight has shape \[320, 192\]"):
            boost.set_weights(host.weights() if rank else own)
        with pytest.raises(ValueError, match=r"lm_head.weight has shape \[166 \+ 331"):
            boost.set_weights(part_of(host.weights(), rank, not rank))
        boost.set_weights(own, torch.float32)
        boost.set_kvcache()
        boost.add_flags(True)
        for changes, message in ({"seq_lens": [1]}, "seq_lens has 1 entries"), ({"lm_head_indices": [1]}, "different"):
            with pytest.raises(ValueError, match=message):
                boost.forward(inputs | changes if rank else inputs)
        return boost.forward(inputs)

    assert_close(on_ranks(2, run)[1], host.expected((0, 0), (0, 7), (1, 2)))


def test_supplied_caches_are_written_with_tokens_before_heads():
    host = Host(rms_norm_eps=1e-5)
    boost, (keys, values) = host.boost(), torch.full((2, 2, 9, 5, 2, 32), torch.nan)
    boost.set_kvcache(list(keys), list(values))
    boost.add_flags(True)
    assert boost.forward(host.inputs([range(13), range(6)])).isfinite().all()
    cache = host.oracle(torch.tensor([PROMPTS[0]]), use_cache=True).past_key_values
    for k, v, layer in zip(keys, values, cache.layers, strict=True):
        assert_close(k[TABLES[0]].flatten(0, 1)[:13], layer.keys[0].transpose(0, 1))
        assert_close(v[TABLES[0]].flatten(0, 1)[:13], layer.values[0].transpose(0, 1))
    assert keys[:, [0, 1, 3, 6]].isnan().all()


def test_only_set_kvcache_binds_caches():
    boost = LlamaBoost(SETTINGS)
    public = {name for name in dir(boost) if not name.startswith("_")}
    assert public == {"add_flags", "forward", "k_caches", "set_kvcache", "set_weights", "v_caches"}
    assert boost.k_caches == boost.v_caches == ()
    keys = list(torch.zeros(2, 9, 5, 2, 32))
    boost.set_kvcache(keys)
    assert boost.k_caches[1] is keys[1]
    with pytest.raises(AttributeError):
        boost.k_caches = keys
    with pytest.raises(TypeError):
        boost.v_caches[0] = keys[0]


@pytest.mark.exhaustive
def test_weights_are_float16_by_default():
    host = Host()
    boost = QwenBoost(SETTINGS | {"compute_dtype": np.float16})
    boost.set_weights(host.weights())
    boost.set_kvcache()
    boost.add_flags(True)
    host.oracle.load_state_dict({name: x.half() for name, x in host.oracle.state_dict().items()})
    inputs = host.inputs([range(8), range(3)]) | {"cos_embed": host.cos.half(), "sin_embed": host.sin.half()}
    torch.testing.assert_close(boost.forward(inputs), host.expected((0, 0), (0, 7), (1, 2)), atol=2e-2, rtol=0)
    assert boost.k_caches[1].dtype == torch.float16


def test_the_example_in_the_docs_prefills():
    host, [example], names = Host(), blocks_of("docs/llm_boost.md", "python"), {}
    exec(example, names)
    logits = names["prefill"](SETTINGS, host.weights(), host.inputs([range(13), range(6)]))
    assert torch.equal(logits.argmax(1), host.expected((0, 0), (0, 12), (1, 5)).argmax(1))


def test_registry(monkeypatch):
    monkeypatch.setattr(LlmBoostRegister, "_registry", dict(LlmBoostRegister._registry))
    assert LlmBoostRegister.get_cls("BuildIn", "LlamaBoost") is LlamaBoost
    assert not LlmBoostRegister.is_exist("Mine")
    assert LlmBoostRegister.register("Mine")(dict) is dict
    LlmBoostRegister.register("Mine", alias="dict")(types.SimpleNamespace)
    assert LlmBoostRegister.is_exist("Mine")
    assert not LlmBoostRegister.is_exist("Mine", "Llama")
    assert LlmBoostRegister.get_instance("Mine", "dict", a=1) == types.SimpleNamespace(a=1)
    assert LlmBoostRegister.get_instance(model_name=dict, a=1) == {"a": 1}
    for key in (("Mine", "Llama"), ("Other", "dict")):
        with pytest.raises(ValueError, match=r"has no model 'Llama'|unknown boost_type 'Other'"):
            LlmBoostRegister.get_cls(*key)


def test_faulty_setup_is_named():
    for change, message in (({"num_layers": None}, "lacks num_layers"), ({"compute_dtype": "int8"}, "compute_dtype")):
        with pytest.raises(ValueError, match=message):
            LlamaBoost(SETTINGS | change)
    boost, weights, key = LlamaBoost(SETTINGS), Host().weights(), "model.layers.1.attention.w_qkv.weight"
    with pytest.raises(RuntimeError, match="call set_weights"):
        boost.forward({})
    with pytest.raises(ValueError, match=f"lacks {key}"):
        boost.set_weights({name: x for name, x in weights.items() if name != key})
    with pytest.raises(ValueError, match=rf"{key} has shape \[319, 192\]"):
        boost.set_weights(weights | {key: weights[key][1:]})
    for value in (torch.nan, 1e5):
        with pytest.raises(ValueError, match=f"{key} holds NaN, infinity or values too large for torch.float16"):
            boost.set_weights(weights | {key: torch.as_tensor(weights[key]).index_fill(0, torch.tensor(7), value)})
    with pytest.raises(ValueError, match=r"does not use 1 parameters, such as model\.layers\.2\.ffn_norm"):
        boost.set_weights(weights | {"model.layers.2.ffn_norm.weight": torch.ones(192)})
    with pytest.raises(ValueError, match="num_layers in config must be at most 1024"):
        LlamaBoost(SETTINGS | {"num_layers": 10**9})
    with pytest.raises(MemoryError, match=r"k_caches needs .* GB of memory, but"):
        LlamaBoost(SETTINGS | {"num_blocks": 10**9, "block_size": 10**6}).set_kvcache()
    with pytest.warns(UserWarning, match="does not use 1 parameters, such as extra"):
        boost.set_weights(weights | {"extra": torch.zeros(1)}, "float32")
    with pytest.raises(ValueError, match=r"v_caches must be 2 tensors of shape \[9, 5, 2, 32\]"):
        boost.set_kvcache(None, [torch.zeros(9, 2, 5, 32)] * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_lens": ...}, "lacks seq_lens"),
        ({"input_ids": [1, 2]}, "input_ids has 2 entries, but there must be 3"),
        ({"input_ids": [1.0, 2.0, 3.0]}, "input_ids must hold"),
        ({"input_ids": [1, 2, VOCABULARY]}, str(VOCABULARY)),
        ({"slot_mapping": [0, 1, 45]}, "slots"),
        ({"position_ids": [0, 1, 20]}, "positions"),
        ({"block_tables": [[9], [0]]}, "page_table"),
        ({"block_tables": [[0]]}, "a row for each"),
        ({"batch_valid_length": [21, 1]}, "max_decode_length"),
        ({"lm_head_indices": [3]}, "lm_head_indices must lie"),
        ({"cos_embed": torch.zeros(20, 16)}, "cos_embed must be"),
    ],
)
def test_faulty_inputs_are_named(change, message):
    host = Host()
    boost = host.boost()
    boost.add_flags(True)
    inputs = {key: value for key, value in (host.inputs([range(2), range(1)]) | change).items() if value is not ...}
    with pytest.raises((ValueError, IndexError), match=message):
        boost.forward(inputs)
