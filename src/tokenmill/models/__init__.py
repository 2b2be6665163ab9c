"""Model families: one short file each, over shared layers."""

from ..checkpoints import Checkpoint, Config
from .base import Model
from .decoder import Decoder
from .deepseek import DeepSeekV2, DeepSeekV3
from .ernie import Ernie, ErnieMoE
from .gemma3 import Gemma3
from .granite import GraniteMoE
from .llama import Llama
from .llama4 import Llama4
from .mistral import Mistral, Mixtral
from .mtp import MTPHead
from .qwen import Qwen2, Qwen2MoE, Qwen3, Qwen3MoE
from .qwen3_next import Qwen3Next

# The names that config.json has for each, in `architectures` or, failing that, in `model_type`.
_NAMES: dict[type[Decoder], str] = {
    Llama: "llama LlamaForCausalLM LLaMAForCausalLM",
    Mistral: "mistral MistralForCausalLM",
    Mixtral: "mixtral MixtralForCausalLM",
    Qwen2: "qwen2 Qwen2ForCausalLM",
    Qwen3: "qwen3 Qwen3ForCausalLM",
    Qwen2MoE: "qwen2_moe Qwen2MoeForCausalLM",
    Qwen3MoE: "qwen3_moe Qwen3MoeForCausalLM",
    Qwen3Next: "qwen3_next Qwen3NextForCausalLM",
    Gemma3: "gemma3 gemma3_text Gemma3ForCausalLM Gemma3ForConditionalGeneration",
    Ernie: "ernie4_5 Ernie4_5ForCausalLM Ernie4_5_ForCausalLM",
    ErnieMoE: "ernie4_5_moe Ernie4_5_MoeForCausalLM",
    GraniteMoE: "granitemoe GraniteMoeForCausalLM",
    Llama4: "llama4 llama4_text Llama4ForCausalLM Llama4ForConditionalGeneration",
    DeepSeekV2: "deepseek_v2 DeepseekV2ForCausalLM",
    DeepSeekV3: "deepseek_v3 DeepseekV3ForCausalLM",
}
_FAMILIES = {name: family for family, names in _NAMES.items() for name in names.split()}


def architectures(config: Config) -> list[str]:
    return config.items("architectures", str) or [config.text("model_type")]


def family_of(config: Config) -> type[Decoder] | None:
    return next((_FAMILIES[name] for name in architectures(config) if name in _FAMILIES), None)


def model_for(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Model:
    """Returns the model that the checkpoint's config describes, checked but not yet loaded."""
    if family := family_of(checkpoint.config):
        return family(checkpoint.config)
    name = architectures(checkpoint.config)[0]
    try:
        from .transformers_backend.model import TransformersModel
    except ImportError as error:
        raise ValueError(f"the architecture {name} is not supported by tokenmill alone; {error}") from error
    return TransformersModel(checkpoint, name, trust_remote_code)


__all__ = ["Decoder", "Llama", "MTPHead", "Model", "architectures", "family_of", "model_for"]
