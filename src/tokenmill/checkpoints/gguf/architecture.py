"""The base of every file in `architectures/`: what llama.cpp's converter does to a family's checkpoints."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from ..config import Config
from .keys import Keys
from .rope import rope_parameters
from .transforms import Added, Transform, interleaved

Settings = dict[str, Any]


class Rule:
    """The name of a tensor in transformers, and the `transforms` that the converter applied to it, in their order.

    `{}` in the name stands for an expert: the file stacks the experts on its first axis.
    """

    def __init__(self, name: str, *transforms: Transform) -> None:
        self.name = name
        self.transforms = transforms


class Fused:
    """A stored tensor that holds the rows of several `parts`, which are keys of the same table.

    All parts but the first have equally many rows, as keys and values do.
    """

    def __init__(self, *parts: str) -> None:
        self.parts = parts


class Joined(NamedTuple):
    """One tensor in transformers, which `join` makes from the floats of the stored tensor and of the `others`.

    It is dequantised, so a layer should read large matrices apart.
    """

    name: str
    others: tuple[str, ...]
    join: Callable[..., torch.Tensor]


# From names in the file to names in transformers, both without the prefix of their block. A pair of names also holds
# with ".weight" or ".bias" after both. A name that starts with "/" lies outside the block. None is a tensor to skip.
Table = Mapping[str, str | Rule | Fused | Joined | None]


def mlp_tensors(owner: str, suffix: str = "") -> dict[str, str]:
    """Returns the table of a gated MLP. The file marks experts with the `suffix` "_exps", a shared one "_shexp"."""
    return {f"ffn_{part}{suffix}": f"{owner}.{part}_proj" for part in ("gate", "up", "down")}


def layer_types(sliding: Iterable[bool]) -> list[str]:
    """Returns the config's `layer_types`, given whether each layer has a sliding window."""
    return ["sliding_attention" if slides else "full_attention" for slides in sliding]


# Most families' names in a block. A family's `tensors` add to these, and replace some.
_USUAL: Table = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": Fused("attn_q", "attn_k", "attn_v"),
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    **mlp_tensors("mlp"),
    "ffn_gate_inp": "mlp.gate",
    **mlp_tensors("mlp.experts.{}", "_exps"),
    "ffn_gate_up_exps": Fused("ffn_gate_exps", "ffn_up_exps"),
    **mlp_tensors("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}
_USUAL_OUTER: Table = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_OTHER_TOWERS = ("v.", "a.", "mm.", "model.vision_tower.")  # Ollama keeps vision and audio in the same file
_INTERLEAVED: Table = {
    "attn_q": Rule("self_attn.q_proj", interleaved("num_attention_heads")),
    "attn_k": Rule("self_attn.k_proj", interleaved("num_key_value_heads")),
}


class Architecture:
    """A family's files. It has no state: `settings` reads a file's keys, and the tables follow from the config."""

    names: ClassVar[tuple[str, ...]]  # in `general.architecture`: llama.cpp's first, then Ollama's
    model_type: ClassVar[str]  # in transformers

    # Keys that are plain copies, from the file's name to the config's. Counts are required, and `copied` are not.
    counts: ClassVar[Mapping[str, str]] = {}
    copied: ClassVar[Mapping[str, str]] = {}
    varying: ClassVar[tuple[str, ...]] = ()  # usual counts that may differ by layer; the first that is not 0 is taken
    eps_keys: ClassVar[tuple[str, ...]] = ("attention.layer_norm_rms_epsilon",)  # the first that is present counts

    tensors: ClassVar[Table] = {}  # of a block, where they are not named as usual
    outer: ClassVar[Table] = {}  # the same for tensors outside the blocks, by their whole names
    skipped: ClassVar[tuple[str, ...]] = _OTHER_TOWERS  # prefixes of tensors that are not read
    interleaves = False  # rows of queries and keys are reordered, for a RoPE that rotates adjacent pairs
    norm_offset = 0.0  # added to the weights of norms
    plain_norms: ClassVar[tuple[str, ...]] = ()  # that do not get that offset, such as "ssm_norm"

    def matches(self, keys: Keys) -> bool:
        """Whether a file holds this model type, where several share a name. A subclass is asked before its base."""
        return True

    # Settings.

    def _count(self, keys: Keys, key: str, *default: int) -> int:
        if key in self.varying and isinstance(keys.get(key), list):
            return next(filter(None, keys.by_layer(key)), 0)
        return keys.uniform(key, *default)

    def heads(self, keys: Keys) -> Settings:
        """Returns the sizes of attention, and its RoPE."""
        num_heads = self._count(keys, "attention.head_count")
        head_dim = keys.count("attention.key_length", max(keys.count("embedding_length") // max(num_heads, 1), 1))
        if keys.count("attention.value_length", head_dim) != head_dim:
            raise keys.refuse("attention.value_length")
        return {
            "num_attention_heads": num_heads,
            "num_key_value_heads": self._count(keys, "attention.head_count_kv", num_heads),
            "head_dim": head_dim,
            "rope_parameters": rope_parameters(keys, head_dim, partial=not self.interleaves),
        }

    def settings(self, keys: Keys) -> Settings:
        """Returns the config.json that the file amounts to. A family adds to the result of `super()`."""
        names = {name.split(".", 2)[-1] for name in keys.entries if name.startswith("blk.")}
        sizes = keys.get("feed_forward_length")
        has_mlp = any(sizes) if isinstance(sizes, list) else sizes
        return {
            "model_type": self.model_type,
            "vocab_size": keys.entries["token_embd.weight"].rows,
            "max_position_embeddings": keys.count("context_length"),
            "hidden_size": keys.count("embedding_length"),
            "intermediate_size": self._count(keys, "feed_forward_length") if has_mlp else None,
            "num_hidden_layers": keys.num_layers,
            "num_nextn_predict_layers": keys.count("block_count") - keys.num_layers,
            "hidden_act": "silu",
            "rms_norm_eps": keys.positive(next((key for key in self.eps_keys if key in keys), self.eps_keys[0])),
            "tie_word_embeddings": "output.weight" not in keys.entries,
            "attention_bias": "attn_q.bias" in names or "attn_qkv.bias" in names,
            "mlp_bias": "ffn_down.bias" in names,
            **self.heads(keys),
            **{ours: keys.uniform(theirs) for theirs, ours in self.counts.items()},
            **{ours: keys.get(theirs) for theirs, ours in self.copied.items() if keys.get(theirs)},
        }

    # Tensors. Blocks for multi-token prediction come after the model's own, from the index `num_hidden_layers`.

    def block_name(self, config: Config, index: int) -> str:
        """Returns what transformers calls the file's block `index`."""
        return f"model.layers.{index}"

    def block_table(self, config: Config, index: int) -> Table:
        """Returns the table of the block `index`. A family overrides this if a name's meaning depends on the layer."""
        return {**_USUAL, **(_INTERLEAVED if self.interleaves else {}), **self.tensors}

    def outer_table(self, config: Config) -> Table:
        return {**_USUAL_OUTER, **self.outer}

    def transforms(self, stored: str, rule: Rule) -> tuple[Transform, ...]:
        """Returns all that the converter did to the tensor that it `stored` under this whole name."""
        module = stored.removesuffix(".weight")
        is_shifted = self.norm_offset and module != stored and module.endswith("norm")
        if is_shifted and not module.endswith(self.plain_norms):
            return Added(self.norm_offset), *rule.transforms
        return rule.transforms
