"""ChatGLM3: Llama with merged projections, a bias on QKV, and interleaved RoPE over half of each head."""

from typing import Any, ClassVar

from ..checkpoints import Config
from ..layers import FeedForwardSpec, MixerSpec
from ..layers.attention import AttentionNames
from .decoder import Decoder

_NAMES = AttentionNames(module="self_attention", qkv="query_key_value", out="dense")


class ChatGLM(Decoder):
    names = ("chatglm", "ChatGLMModel", "ChatGLMForConditionalGeneration")

    defaults: ClassVar[dict[str, Any]] = {"layernorm_epsilon": 1e-5, "partial_rotary_factor": 0.5}
    eps_key = "layernorm_epsilon"
    roots: ClassVar[dict[str, str]] = {"transformer": "transformer."}
    embedding_name = "embedding.word_embeddings"
    layers_name = "encoder.layers"
    final_norm_name = "encoder.final_layernorm"
    head_name = "output_layer"
    interleaved = True

    def text_config(self, config: Config) -> Config:
        config.with_defaults({"multi_query_attention": False}).require(
            position_encoding_2d=False,  # the first ChatGLM
            multi_query_attention=True,  # otherwise each head's query, key and value are stored together
            rmsnorm=True,
            post_layer_norm=True,
            apply_residual_connection_post_layernorm=False,
            pre_seq_len=None,
            quantization_bit=0,
        )
        if "chatglm2" in config.text("_name_or_path", "").lower():  # whose ratio divides the positions instead
            config.require(rope_ratio=1)
        return config.with_counts(
            vocab_size="padded_vocab_size",
            num_hidden_layers="num_layers",
            intermediate_size="ffn_hidden_size",
            head_dim="kv_channels",
            num_key_value_heads="multi_query_group_num",
            max_position_embeddings="seq_length",
        ).with_defaults({"rope_theta": 10000 * config.positive("rope_ratio", 1)})

    def configure(self) -> None:
        super().configure()
        self.bias = self.config.flag("add_bias_linear", False)

    def mixer(self, index: int) -> MixerSpec:
        qkv_bias = self.bias or self.config.flag("add_qkv_bias", False)
        return self.attention(names=_NAMES, qkv_bias=qkv_bias, out_bias=self.bias)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(projections=("dense_h_to_4h", "dense_h_to_4h", "dense_4h_to_h"), bias=self.bias)
