"""Reads how a checkpoint turns a text into an embedding or a score, as sentence-transformers does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from .config import Config, read_list

# The older files have a flag for each mode, and the results are joined in this order.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "Sigmoid": "sigmoid", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_SETTINGS_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta", "camembert")]
POOLING_FILES = [
    "modules.json",
    "config_sentence_transformers.json",
    *_SETTINGS_FILES,
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
]


class Dense(NamedTuple):
    """A linear layer after the pooling, which has a folder of its own."""

    folder: Path
    shape: tuple[int, int]
    bias: bool
    activation: str | None


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    task: Literal["embed", "rerank"]
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True  # whether the prompt's tokens are pooled too
    steps: tuple[Dense | None, ...] = ()  # after the pooling. None normalises
    score_activation: str | None = None
    max_tokens: int | None = None
    lower_case: bool = False
    truncates_right: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""


def _activation(config: Config, key: str, default: str) -> str | None:
    path = config.text(key, default)
    if (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ValueError(f"{key} in {config.origin} is {path}; known are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Returns the kind and the folder of each module in modules.json."""
    modules = []
    for entry in read_list(folder / "modules.json"):
        path = entry.text("path", "")
        if Path(path).name != path or path == "..":
            raise ValueError(f"{entry.origin} names {path}, which is outside its folder")
        modules.append((entry.text("type").rpartition(".")[2], folder / path))
    return modules


def _modes(config: Config) -> tuple[str, ...]:
    modes = config.items("pooling_mode", str) or [mode for mode, key in _MODE_FLAGS.items() if config.flag(key, False)]
    if not modes or not {*modes} <= _MODE_FLAGS.keys():
        raise ValueError(f"{config.origin} must choose a pooling mode among {', '.join(_MODE_FLAGS)}")
    return tuple(modes)


def _step(kind: str, folder: Path) -> Dense | None:
    if kind == "Normalize":
        return None
    if kind != "Dense":
        raise ValueError(f"the module {kind} in {folder.parent / 'modules.json'} is not supported after the pooling")
    config = Config.read(folder / "config.json")
    return Dense(
        folder=folder,
        shape=(config.count("out_features"), config.count("in_features")),
        bias=config.flag("bias", True),
        activation=_activation(config, "activation_function", "Tanh"),
    )


def _score_activation(config: Config, settings: Config) -> str | None:
    labels = len(config.section("id2label").values) or config.count("num_labels", 2)
    if labels != 1:
        raise ValueError(f"{config.origin} describes a classifier with {labels} labels, and a reranker has one")
    places = [
        (settings, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    return _activation(*next((place for place in places if place[1] in place[0]), places[0]), "Sigmoid")


def read_pooling(folder: Path, config: Config, *, is_encoder: bool) -> PoolingSpec | None:
    """Returns None for a model that generates. An encoder that says nothing of pooling takes the mean."""
    modules = _modules(folder)
    kinds = [kind for kind, _ in modules]
    classifies = any(name.endswith("ForSequenceClassification") for name in config.items("architectures", str))
    if not (is_encoder or classifies or "Pooling" in kinds):
        return None
    if not is_encoder and not config.flag("is_causal", True):
        raise ValueError(f"is_causal in {config.origin} is false, and decoders that attend both ways are not supported")
    settings = Config.read(folder / "config_sentence_transformers.json", optional=True)
    own = next((Config.read(folder / name) for name in _SETTINGS_FILES if (folder / name).is_file()), Config({}, ""))
    tokenizer = Config.read(folder / "tokenizer_config.json", optional=True)
    longest = tokenizer.values.get("model_max_length")  # which is 1e30 where there is no limit
    prompts = {name: settings.section("prompts").text(name) for name in settings.section("prompts").values}
    common = PoolingSpec(
        task="embed",
        max_tokens=own.count("max_seq_length")
        if "max_seq_length" in own
        else longest
        if type(longest) is int
        else None,
        lower_case=own.flag("do_lower_case", False),
        truncates_right=tokenizer.text("truncation_side", "right") == "right",
        prompts=prompts,
        default_prompt=prompts.get(settings.choice("default_prompt_name", prompts, ""), ""),
    )
    if "Pooling" not in kinds:
        if not classifies:
            return common
        modes = ("cls" if is_encoder else "lasttoken",)
        return replace(common, task="rerank", modes=modes, score_activation=_score_activation(config, settings))
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0][1] != folder:
        raise ValueError(f"{folder / 'modules.json'} must start with a Transformer in its own folder, and its Pooling")
    pooling = Config.read(modules[1][1] / "config.json")
    steps = tuple(_step(*module) for module in modules[2:])
    return replace(common, modes=_modes(pooling), include_prompt=pooling.flag("include_prompt", True), steps=steps)
