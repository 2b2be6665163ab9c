"""A tiny checkpoint of each family that sees, and what transformers makes of a conversation with it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import tokenizers
import torch
import transformers

from tokenmill.checkpoints import Config
from tokenmill.images.tiled import Llama4Processor

from ..engine.tiny import BOS, EOS, VOCABULARY, edit_json, edit_tensors, write_tokenizer
from ..gguf.twin import weights_named

FIRST_ADDED = 312  # the id of a family's first token
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{{ '\\n' }}{% endfor %}assistant:"
)
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 5,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
_SIGLIP = _TOWER | {"image_size": 32, "patch_size": 4}
_FREE = {"hidden_size": 32, "intermediate_size": 64, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _FREE | {"patch_size": 8, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
_QWEN_TOKENS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
_QWEN_IDS = {"image_token_id": FIRST_ADDED, "vision_start_token_id": 313, "vision_end_token_id": 314}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_AREAS = {"size": {"shortest_edge": 3136, "longest_edge": 40000}}
_QWEN3_SETTINGS = _HALVES | _AREAS | {"patch_size": 8}


def _mrope(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*sections], **others}}


def _free_resolution(family, processor, images):
    inputs = dict(processor(images=images, return_tensors="pt"))
    return inputs, [
        family.written.replace(family.slot, family.slot * (int(g.prod()) // 4)) for g in inputs["image_grid_thw"]
    ]


def _gemma3(family, processor, images):
    pixels = processor(images=images, return_tensors="pt")["pixel_values"]
    return {"pixel_values": pixels}, [f"\n\n<start_of_image>{family.slot * 16}<end_of_image>\n\n"] * len(images)


def _idefics3(family, processor, images):
    inputs = processor(images=[images], return_tensors="pt", return_row_col_info=True)
    around = "<fake_token_around_image>"
    texts = []
    for rows, columns in zip(inputs["rows"][0], inputs["cols"][0], strict=True):
        lines = [
            "".join(f"{around}<row_{r + 1}_col_{c + 1}>{'<image>' * 4}" for c in range(columns)) for r in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if rows else ""
        texts.append(f"{tiles}{around}<global-img>{'<image>' * 4}{around}")
    return {"pixel_values": inputs["pixel_values"]}, texts


def _llama4(family, processor, images):
    """transformers cannot prepare these images without torchvision, so the tiles are our own."""
    ours = Llama4Processor(Config(family.settings, "settings"), 32, 16)
    tiles, texts = [], []
    for image in images:
        layout = ours.layout(image.height, image.width, 1 << 30)
        tiles += [tile.transpose(2, 0, 1) / np.float32(127.5) - 1 for tile in ours.tiles(image, layout)]
        rows, columns = layout.grid
        line = "<|tile_x_separator|>".join([family.slot * 16] * columns) + "<|tile_y_separator|>"
        texts.append(f"<|image_start|>{line * rows * (rows * columns > 1)}<|image|>{family.slot * 16}<|image_end|>")
    return {"pixel_values": torch.tensor(np.array(tiles))}, texts


def _pixtral(family, processor, images):
    inputs = dict(processor(images=images, return_tensors="pt", patch_size=16))
    grids = (torch.as_tensor(inputs["image_sizes"]) // 16).tolist()
    return inputs, ["[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" for rows, columns in grids]


def _gemma4(family, processor, images):
    inputs = dict(processor(images=images, return_tensors="pt"))
    return inputs, [f"<|image>{'<|image|>' * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]


def _gemma4_unified(family, processor, images):
    """Its own processor needs torchvision. That gives what Gemma 4's gives for patches as large as a square."""
    return _gemma4(family, type(processor)(**family.settings | {"patch_size": 12, "pooling_kernel_size": 1}), images)


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    text: dict
    vision: dict
    outer: dict
    tokens: tuple[str, ...]  # the slot's is the first
    written: str  # by the template, for an image
    processor: str | None  # its class in transformers
    settings: dict = field(default_factory=dict)
    # Returns the model's inputs for some images, and the text that each one's `written` becomes.
    expand: Callable = _free_resolution
    typed: str | None = "mm_token_type_ids"  # the input that tells the slots, if it has one

    @property
    def slot(self):
        return self.tokens[0]

    @property
    def added_tokens(self):
        return [*self.tokens, *(f"[PAD{index}]" for index in range(FIRST_ADDED + len(self.tokens), VOCABULARY))]

    @property
    def template(self):
        return _TEMPLATE.replace("IMAGE", self.written)

    def image_processor(self):
        return getattr(transformers, self.processor)(**self.settings) if self.processor else None

    def save(self, folder):
        def refill(tensors):
            for name in list(tensors):
                shape = tensors.pop(name).shape
                if self.model_type == "gemma3":  # as Google's checkpoints have it
                    name = name.replace("vision_tower.", "vision_tower.vision_model.")
                tensors[name] = weights_named(name, shape)
                if name.endswith(("put_min", "put_max")):
                    tensors[name] *= 1.5 if name.endswith("max") else -1.5

        config = transformers.AutoConfig.for_model(
            self.model_type, text_config=dict(self.text), vision_config=dict(self.vision), **self.outer
        )
        transformers.AutoModelForImageTextToText.from_config(config).float().save_pretrained(folder)
        edit_tensors(folder, refill)
        write_tokenizer(folder, added=self.added_tokens)
        edit_json(folder / "tokenizer_config.json", chat_template=self.template)
        settings = self.image_processor().to_json_string() if self.processor else json.dumps(self.settings)
        (folder / "preprocessor_config.json").write_text(settings)
        return folder

    def oracle_inputs(self, folder, messages):
        """Returns a prompt's ids, and the inputs that its images make."""
        [parts] = [message["content"] for message in messages]
        inputs, texts = self.expand(self, self.image_processor(), [part["image"] for part in parts if "image" in part])
        text = "".join(texts.pop(0) if "image" in part else part["text"] for part in parts)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return tokenizer.encode(f"<s>user: {text}\nassistant:", add_special_tokens=False).ids, inputs

    @torch.inference_mode()
    def oracle_scores(self, folder, messages, output):
        """Returns the prompt's ids, and the log-probability of each token after the first, with the `output`."""
        prompt, inputs = self.oracle_inputs(folder, messages)
        ids = torch.tensor([prompt + output])
        assert FIRST_ADDED not in output
        if self.typed:
            inputs[self.typed] = (ids == FIRST_ADDED).int()
        if self.model_type.startswith("ernie"):
            inputs["moe_mm_token_type_ids"] = torch.isin(ids, torch.arange(FIRST_ADDED, FIRST_ADDED + 3)).int()
            inputs["moe_mm_token_type_ids"][:, len(prompt) :] = 0
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        if self.model_type == "gemma4_unified":  # its `forward` alone would also lift the mask of the global layers
            embedded, places = model.get_input_embeddings()(ids), torch.arange(ids.shape[1])[None]
            inputs["attention_mask"] = model.create_masks_for_generate(
                model.config, embedded, None, None, places, inputs[self.typed]
            )
        logits = model.eval()(input_ids=ids, **inputs).logits
        return prompt, logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def _qwen(model_type, text, vision, settings):
    return Family(
        model_type=model_type,
        text=text,
        vision=vision,
        outer=_QWEN_IDS,
        tokens=_QWEN_TOKENS,
        written="<|vision_start|><|image_pad|><|vision_end|>",
        processor="Qwen2VLImageProcessorPil",
        settings=settings,
    )


def _smolvlm(model_type, processor):
    return Family(
        model_type=model_type,
        text=_TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        vision=_SIGLIP,
        outer={"image_token_id": FIRST_ADDED, "scale_factor": 4, "pad_token_id": 5},
        tokens=("<image>", "<fake_token_around_image>", "<global-img>"),
        written="<image>",
        processor=processor,
        settings={"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        expand=_idefics3,
        typed=None,
    )


def _gemma4_family(text, vision, model_type="gemma4", expand=_gemma4):
    layers = ["sliding_attention", "sliding_attention", "full_attention"]
    return Family(
        model_type=model_type,
        text=_TEXT | {"layer_types": layers, "sliding_window": 24, "global_head_dim": 32} | text,
        vision=vision,
        outer={"image_token_id": FIRST_ADDED, "video_token_id": 329, "audio_token_id": 330},
        tokens=("<|image|>", "<|image>", "<image|>"),
        written="<|image|>",
        processor="Gemma4ImageProcessorPil",
        settings={"patch_size": 4, "max_soft_tokens": 70},
        expand=expand,
    )


_GEMMA4 = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 128}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_RECURRENT = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    **{f"linear_{key}": 16 for key in ("key_head_dim", "value_head_dim")},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **_mrope(3, 3, 2, partial_rotary_factor=0.5),
}

FAMILIES = {
    "idefics3": _smolvlm("idefics3", "Idefics3ImageProcessorPil"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLMImageProcessorPil"),
    "ernie": Family(
        model_type="ernie4_5_vl_moe",
        text=_TEXT | _mrope(3, 3, 2) | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [40, 24]},
        vision=_FREE | {"patch_size": 7},
        outer={"image_token_id": FIRST_ADDED, "image_start_token_id": 313, "image_end_token_id": 314},
        tokens=("<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>"),
        written="<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        processor="Ernie4_5_VLMoeImageProcessorPil",
        settings=_AREAS | {"patch_size": 7},
    ),
    "gemma3": Family(
        model_type="gemma3",
        text=_TEXT | {"sliding_window": 12, "query_pre_attn_scalar": 16, "num_hidden_layers": 7},
        vision=_SIGLIP,
        outer={"image_token_index": FIRST_ADDED, "mm_tokens_per_image": 16},
        tokens=("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        written="<start_of_image>",
        processor="Gemma3ImageProcessorPil",
        settings={"size": {"height": 32, "width": 32}, "image_seq_length": 16},
        expand=_gemma3,
        typed="token_type_ids",
    ),
    "qwen2_5_vl": _qwen("qwen2_5_vl", _TEXT | _mrope(2, 3, 3), _FREE | {"fullatt_block_indexes": [1]}, _AREAS),
    "qwen3_vl": _qwen("qwen3_vl", _TEXT | _mrope(4, 2, 2), _QWEN3, _QWEN3_SETTINGS),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe", _TEXT | _mrope(4, 2, 2) | _EXPERTS | {"num_hidden_layers": 2}, _QWEN3, _QWEN3_SETTINGS
    ),
    "qwen3_5": _qwen("qwen3_5", _TEXT | _RECURRENT, _QWEN3 | {"deepstack_visual_indexes": []}, _QWEN3_SETTINGS),
    "llama4": Family(
        model_type="llama4",
        text=_TEXT | {"intermediate_size_mlp": 64, "num_local_experts": 2, "attention_chunk_size": 40},
        vision=_SIGLIP
        | {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32},
        outer={"image_token_index": FIRST_ADDED},
        tokens=tuple(
            f"<|{name}|>"
            for name in ["patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
        ),
        written="<|image|>",
        processor=None,
        settings=_HALVES | {"max_patches": 6},
        expand=_llama4,
        typed=None,
    ),
    "ministral3": Family(
        model_type="mistral3",
        text=_TEXT | {"model_type": "ministral3"},
        vision=_TOWER
        | {"model_type": "pixtral", "patch_size": 8, "image_size": 128, "head_dim": 16, "hidden_act": "silu"},
        outer={"image_token_index": FIRST_ADDED},
        tokens=("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        written="[IMG]",
        processor="PixtralImageProcessorPil",
        settings={"size": {"longest_edge": 128}, "patch_size": 8},
        expand=_pixtral,
        typed=None,
    ),
    "gemma4": _gemma4_family(
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}, _GEMMA4 | {"standardize": True}
    ),
    "gemma4_small": _gemma4_family(
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
        _GEMMA4 | {"use_clipped_linears": True},
    ),
    "gemma4_unified": _gemma4_family(
        {"use_bidirectional_attention": "vision"},
        {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
        "gemma4_unified",
        _gemma4_unified,
    ),
}
