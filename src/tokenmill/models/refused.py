"""Models that are refused by name. Each resembles one that runs, and might otherwise run with wrong results."""

from ..checkpoints import Config

_INDEXER = "its attention picks keys with an indexer"
_DRAFTER = "it is a drafter that reads another model's hidden states or cache"
_REASONS = {
    name: reason
    for reason, names in {
        f"{_INDEXER}, and it has four residual streams and n-gram embeddings": (
            "qwen4_exp qwen4_exp_text Qwen4ExpForCausalLM Qwen4ExpForConditionalGeneration"
        ),
        _INDEXER: "deepseek_v32 DeepseekV32ForCausalLM glm_moe_dsa GlmMoeDsaForCausalLM",
        f"{_INDEXER}, and it has four residual streams and a compressed cache": (
            "deepseek_v4 DeepseekV4ForCausalLM DeepseekV41ForCausalLM"
        ),
        _DRAFTER: (
            "gemma4_assistant Gemma4AssistantForCausalLM gemma4_unified_assistant Gemma4UnifiedAssistantForCausalLM "
            "muse_glimmer_assistant MuseGlimmerAssistantModel"
        ),
    }.items()
    for name in names.split()
}


def refuse_by_name(config: Config) -> None:
    """Raises ValueError if any name in the config is that of a refused model, even beside one that is not."""
    sections = config, config.section("text_config")
    names = [name for one in sections for name in (*one.items("architectures", str), *one.items("model_type", str))]
    if name := next((name for name in names if name in _REASONS), None):
        raise ValueError(f"the architecture {name} is not supported: {_REASONS[name]}")
    if names and any(one.values.get("index_topk") for one in sections):  # DeepSeek V3.2, renamed for older libraries
        raise ValueError(f"the architecture {names[0]} is not supported with index_topk: {_INDEXER}")
