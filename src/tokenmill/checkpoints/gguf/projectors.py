"""What llama.cpp's converter does to each family's vision tower, by `clip.projector_type`."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from .keys import Keys

Settings = dict[str, Any]
Description = tuple[Settings, Settings, Settings]  # of the whole model, the tower and the image processor

_ENDINGS = "", ".weight", ".bias"
_MOST_SLOTS = 4096  # for Qwen, whose files do not say. This is llama.cpp's choice


class Source(NamedTuple):
    """The tensors in the file that make one in transformers, and how."""

    stored: tuple[str, ...]
    restore: Callable[..., torch.Tensor] | None = None


# From names in transformers to those in the file. A pair also holds with ".weight" or ".bias" after both.
Table = Mapping[str, str | Source]


def _apart(attention: str, out: str) -> dict[str, str]:
    return {f"{attention}.{part}_proj": f"attn_{part}" for part in "qkv"} | {f"{attention}.{out}": "attn_out"}


def _gated(mlp: str) -> dict[str, str]:
    return {f"{mlp}.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


def _shape(keys: Keys, name: str, ndim: int = 2) -> tuple[int, ...]:
    if name not in keys.entries or len(keys.entries[name].shape) != ndim:
        raise ValueError(f"{keys.origin} lacks the tensor {name}, with {ndim} dimensions")
    return keys.entries[name].shape


class Kind:
    wrappers: ClassVar[Mapping[str, str]]  # from the start of the text's `model_type` to that of the whole model
    blocks: ClassVar[str]  # what the blocks' names start with in transformers
    block: ClassVar[Table]
    outer: ClassVar[Table]

    def tower(self, keys: Keys) -> Settings:
        """Returns the usual keys of a vision_config. Some files have a wrong key for the MLP's size."""
        layers, heads = keys.count("block_count"), keys.count("attention.head_count")
        return {
            "hidden_size": keys.count("embedding_length"),
            "intermediate_size": _shape(keys, "v.blk.0.ffn_up.weight")[0],
            **{"num_hidden_layers": layers, "depth": layers, "num_attention_heads": heads, "num_heads": heads},
            "image_size": keys.count("image_size"),
            "patch_size": keys.count("patch_size"),
        }

    def describe(self, keys: Keys) -> Description:
        return {}, self.tower(keys), {}

    def outer_table(self, keys: Keys) -> Table:
        return self.outer

    def block_table(self, keys: Keys) -> Table:
        return self.block

    def sources(self, keys: Keys) -> dict[str, Source]:
        """Returns all that the file has, by its names in transformers."""
        indices = sorted({name.split(".")[2] for name in keys.entries if name.startswith("v.blk.")})
        tables = [("", "", self.outer_table(keys))]
        tables += [(f"{self.blocks}.{index}.", f"v.blk.{index}.", self.block_table(keys)) for index in indices]
        found = {}
        for ours, theirs, table in tables:
            for name, given in table.items():
                source = Source((given,)) if isinstance(given, str) else given
                for ending in _ENDINGS:
                    stored = tuple(theirs + one + ending for one in source.stored)
                    if all(one in keys.entries for one in stored):
                        found[ours + name + ending] = source._replace(stored=stored)
        return found


def _siglip(tower: str) -> dict[str, str]:
    return {
        f"{tower}.embeddings.patch_embedding": "v.patch_embd",
        f"{tower}.embeddings.position_embedding": "v.position_embd",
        f"{tower}.post_layernorm": "v.post_ln",
    }


class Idefics3(Kind):
    wrappers: ClassVar[Mapping[str, str]] = {"llama": "idefics3"}
    blocks = "vision_model.encoder.layers"
    block: ClassVar[Table] = {
        **{"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"},
        **_apart("self_attn", "out_proj"),
    }
    outer: ClassVar[Table] = _siglip("vision_model") | {"connector.modality_projection.proj": "mm.model.fc"}

    def describe(self, keys: Keys) -> Description:
        tower = self.tower(keys) | {"layer_norm_eps": keys.get("attention.layer_norm_epsilon")}
        size = {"longest_edge": keys.count("preproc_image_size", keys.count("image_size"))}
        return {"scale_factor": keys.count("projector.scale_factor", 2)}, tower, {"size": size}


class Gemma3(Idefics3):
    wrappers: ClassVar[Mapping[str, str]] = {"gemma3": "gemma3"}
    blocks = "vision_tower.encoder.layers"
    outer: ClassVar[Table] = {
        **_siglip("vision_tower"),
        "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
        "multi_modal_projector.mm_soft_emb_norm": Source(("mm.soft_emb_norm",), lambda weight: weight - 1),
    }

    def describe(self, keys: Keys) -> Description:
        _, tower, _ = super().describe(keys)
        across = tower["image_size"] // tower["patch_size"] // keys.count("projector.scale_factor", 4)
        return {"mm_tokens_per_image": across**2}, tower, {}


_FRAMES = Source(("v.patch_embd.weight", "v.patch_embd.weight.1"), lambda *frames: torch.stack(frames, 2))
_QWEN_BLOCK = {"norm1": "ln1", "norm2": "ln2", "attn.proj": "attn_out"}


def _qwen_areas(keys: Keys, least_slots: int) -> Settings:
    slot = (keys.count("patch_size") * keys.count("spatial_merge_size", 2)) ** 2
    return {
        "min_pixels": keys.count("image_min_pixels", least_slots * slot),
        "max_pixels": keys.count("image_max_pixels", _MOST_SLOTS * slot),
    }


class Qwen25(Kind):
    wrappers: ClassVar[Mapping[str, str]] = {"qwen2_5_vl": "qwen2_5_vl"}
    blocks = "visual.blocks"
    block: ClassVar[Table] = {
        **_QWEN_BLOCK,
        **_gated("mlp"),
        "attn.qkv": Source(("attn_q", "attn_k", "attn_v"), lambda *parts: torch.cat(parts)),
    }
    outer: ClassVar[Table] = {
        "visual.patch_embed.proj.weight": _FRAMES,
        "visual.merger.ln_q": "v.post_ln",
        "visual.merger.mlp.0": "mm.0",
        "visual.merger.mlp.2": "mm.2",
    }

    def describe(self, keys: Keys) -> Description:
        period = keys.count("n_wa_pattern")
        unwindowed = list(range(period - 1, keys.count("block_count"), period))
        return {}, self.tower(keys) | {"fullatt_block_indexes": unwindowed}, _qwen_areas(keys, 4)


class Qwen3(Kind):
    wrappers: ClassVar[Mapping[str, str]] = {"qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5"}
    blocks = "visual.blocks"
    block: ClassVar[Table] = _QWEN_BLOCK | {
        "attn.qkv": "attn_qkv",
        "mlp.linear_fc1": "ffn_up",
        "mlp.linear_fc2": "ffn_down",
    }
    outer: ClassVar[Table] = {
        "visual.patch_embed.proj.weight": _FRAMES,
        "visual.patch_embed.proj.bias": "v.patch_embd.bias",
        "visual.pos_embed": "v.position_embd",
        "visual.merger.norm": "v.post_ln",
        "visual.merger.linear_fc1": "mm.0",
        "visual.merger.linear_fc2": "mm.2",
    }

    def _tapped(self, keys: Keys) -> list[int]:
        return [one for one in range(keys.count("block_count")) if f"v.deepstack.{one}.norm.weight" in keys.entries]

    def describe(self, keys: Keys) -> Description:
        tower = self.tower(keys) | {
            "spatial_merge_size": keys.count("spatial_merge_size", 2),
            "num_position_embeddings": _shape(keys, "v.position_embd.weight")[0],
            "deepstack_visual_indexes": self._tapped(keys),
        }
        return {}, tower, _qwen_areas(keys, 64)

    def outer_table(self, keys: Keys) -> Table:
        parts = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
        return dict(self.outer) | {
            f"visual.deepstack_merger_list.{number}.{ours}": f"v.deepstack.{block}.{theirs}"
            for number, block in enumerate(self._tapped(keys))
            for ours, theirs in parts.items()
        }


class Llama4(Kind):
    wrappers: ClassVar[Mapping[str, str]] = {"llama4": "llama4"}
    blocks = "vision_model.model.layers"
    block: ClassVar[Table] = {
        **{"input_layernorm": "ln1", "post_attention_layernorm": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"},
        **_apart("self_attn", "o_proj"),
        # Since Gemma 4, whose norm of this name comes after the branch, the converter gives Llama 4's that one's name.
        **{f"post_attention_layernorm.{part}": f"attn_post_norm.{part}" for part in ("weight", "bias")},
    }
    outer: ClassVar[Table] = {
        "vision_model.class_embedding": "v.class_embd",
        "vision_model.patch_embedding.linear": "v.patch_embd",
        "vision_model.positional_embedding_vlm": "v.position_embd.weight",
        "vision_model.layernorm_pre": "v.pre_ln",
        "vision_model.layernorm_post": "v.post_ln",
        "vision_model.vision_adapter.mlp.fc1": "mm.model.mlp.1",
        "vision_model.vision_adapter.mlp.fc2": "mm.model.mlp.2",
        "multi_modal_projector.linear_1": "mm.model.fc",
    }

    def describe(self, keys: Keys) -> Description:
        outputs, inputs = _shape(keys, "mm.model.mlp.2.weight")
        sizes = {"projector_input_dim": inputs, "projector_output_dim": outputs}
        return {}, self.tower(keys) | sizes | {"pixel_shuffle_ratio": 1 / keys.count("projector.scale_factor", 2)}, {}


class Pixtral(Kind):
    # The converter stores the text models of Mistral Small 3 as Llama.
    wrappers: ClassVar[Mapping[str, str]] = dict.fromkeys(("llama", "mistral", "ministral3"), "mistral3")
    blocks = "vision_tower.transformer.layers"
    block: ClassVar[Table] = {
        **{"attention_norm": "ln1", "ffn_norm": "ln2"},
        **_apart("attention", "o_proj"),
        **_gated("feed_forward"),
    }
    outer: ClassVar[Table] = {
        "vision_tower.patch_conv": "v.patch_embd",
        "vision_tower.ln_pre": "v.pre_ln",
        "multi_modal_projector.norm": "mm.input_norm",
        "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
        "multi_modal_projector.linear_1": "mm.1",
        "multi_modal_projector.linear_2": "mm.2",
    }

    def describe(self, keys: Keys) -> Description:
        outer = {
            "spatial_merge_size": keys.count("spatial_merge_size"),
            "multimodal_projector_bias": "mm.1.bias" in keys.entries,
        }
        activation = "gelu" if keys.metadata.flag("clip.use_gelu", False) else "silu"
        return (
            outer,
            self.tower(keys) | {"hidden_act": activation},
            {"size": {"longest_edge": keys.count("image_size")}},
        )

    def block_table(self, keys: Keys) -> Table:
        """The halves of each head of the queries and keys are interleaved."""
        heads = keys.count("attention.head_count")

        def in_halves(weight: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(weight, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)

        return dict(self.block) | {f"attention.{part}_proj": Source((f"attn_{part}",), in_halves) for part in "qk"}


_CLIPPED = _apart("self_attn", "o_proj") | _gated("mlp")
_BOUNDS = "input_min", "input_max", "output_min", "output_max"


class Gemma4(Kind):
    wrappers: ClassVar[Mapping[str, str]] = {"gemma4": "gemma4"}
    blocks = "vision_tower.encoder.layers"
    block: ClassVar[Table] = {
        **{"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"},
        **{"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        **{f"{ours}.linear": theirs for ours, theirs in _CLIPPED.items()},
        **{f"{ours}.{bound}": f"{theirs}.{bound}" for ours, theirs in _CLIPPED.items() for bound in _BOUNDS},
    }
    outer: ClassVar[Table] = {
        "vision_tower.patch_embedder.input_proj": Source(("v.patch_embd",), lambda w: w.movedim(1, 3).flatten(1)),
        "vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
        "vision_tower.std_bias": "v.std_bias",
        "vision_tower.std_scale": "v.std_scale",
        "embed_vision.embedding_projection": "mm.input_projection",
    }

    def describe(self, keys: Keys) -> Description:
        tower = self.tower(keys) | {
            "head_dim": _shape(keys, "v.blk.0.attn_q_norm.weight", 1)[0],
            "position_embedding_size": _shape(keys, "v.position_embd.weight", 3)[1],
            "pooling_kernel_size": keys.count("projector.scale_factor", 3),
            "standardize": "v.std_bias" in keys.entries,
        }
        return {}, tower, {}


KINDS: dict[str, Kind] = {
    "idefics3": Idefics3(),
    "gemma3": Gemma3(),
    "gemma4v": Gemma4(),
    "qwen2.5vl_merger": Qwen25(),
    "qwen3vl_merger": Qwen3(),
    "llama4": Llama4(),
    "pixtral": Pixtral(),
}
