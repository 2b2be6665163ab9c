"""What can be said of a model without loading its weights."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..chat import ChatEncoder
from ..checkpoints import Checkpoint
from ..checkpoints.names import precision_in
from ..checkpoints.pooling import PoolingSpec, read_pooling
from ..files import read_text
from ..models import Bert, Decoder, Model, architectures, model_for
from ..models.vision import vision_of
from .config import EngineConfig

_TASKS = {"generate": "generates text", "embed": "embeds texts", "rerank": "reranks documents"}


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    task: str = "generate"  # or "embed", or "rerank"
    architecture: str
    context: int | None = None
    stored_bytes: int
    file_format: str
    precision: str
    is_encoder: bool = False
    reasons: bool = False
    takes_images: bool = False
    fills_in: bool = False  # whether it has the tokens of fill-in-the-middle

    def check_task(self, task: str) -> None:
        if task != self.task:
            raise ValueError(f"this model {_TASKS[self.task]}, and the request needs one that {_TASKS[task]}")


def pooling_of(checkpoint: Checkpoint, model: Model) -> PoolingSpec | None:
    """Returns how the model pools, if it does. It then has no head."""
    if checkpoint.gguf_file:
        return None
    pooling = read_pooling(checkpoint.folder, checkpoint.config, is_encoder=isinstance(model, Bert))
    if pooling and isinstance(model, Decoder):
        model.has_head = False
    elif pooling and not isinstance(model, Bert):
        raise ValueError(f"the architecture {architectures(checkpoint.config)[0]} is not supported for pooling")
    return pooling


def context_of(model: Model, pooling: PoolingSpec | None, options: EngineConfig) -> int:
    usual = min(pooling.max_tokens or model.context, model.max_context) if pooling else model.context
    context = int(options.max_context or usual)
    if context > model.max_context:
        raise ValueError(
            f"max_context is {context}, but the model's context is {model.max_context} (max_position_embeddings, "
            "with any scaling of RoPE)"
        )
    return context


def chat_encoder_of(checkpoint: Checkpoint, options: EngineConfig) -> ChatEncoder:
    if options.chat_template is None:
        return ChatEncoder(checkpoint.tokenizer())
    if not (file := Path(options.chat_template).expanduser()).is_file():
        raise FileNotFoundError(
            f"chat_template must be a file with a Jinja template, and there is no {str(file)!r:.200}"
        )
    chat = ChatEncoder(checkpoint.tokenizer().with_template(read_text(file)))
    chat.encode([{"role": "user", "content": "?"}])  # so that its faults come before the load
    return chat


def _precision(checkpoint: Checkpoint, options: EngineConfig) -> str:
    if checkpoint.gguf_file:
        return precision_in(checkpoint.gguf_file.name) or ""
    stored = checkpoint.quantization.values.get("quant_method") if checkpoint.quantization else options.quant
    return str(stored or checkpoint.config.values.get("dtype") or checkpoint.config.values.get("torch_dtype") or "")


def _has_tower(checkpoint: Checkpoint, options: EngineConfig) -> bool:
    found = options.mmproj or checkpoint.projector_name if checkpoint.gguf_file else vision_of(checkpoint.config)
    return options.vision and bool(found)


def card_of(
    checkpoint: Checkpoint, options: EngineConfig, model: Model, pooling: PoolingSpec | None, chat: ChatEncoder
) -> ModelCard:
    return ModelCard(
        task=pooling.task if pooling else "generate",
        architecture=checkpoint.config.text("model_type", "") or architectures(checkpoint.config)[0],
        context=context_of(model, pooling, options),
        stored_bytes=checkpoint.stored_bytes,
        file_format="gguf" if checkpoint.gguf_file else "safetensors",
        precision=_precision(checkpoint, options),
        is_encoder=isinstance(model, Bert),
        reasons=chat.reasoning is not None,
        takes_images=not pooling and _has_tower(checkpoint, options),
        fills_in=chat.infill is not None,
    )


def describe(name: str | os.PathLike[str], options: EngineConfig, progress: bool) -> ModelCard:
    """Checks a model as far as its small files go. A GGUF file on the Hub shows little until it is downloaded."""
    checkpoint = Checkpoint(name, progress, options.revision)
    if early := checkpoint.config_before_download():
        return ModelCard(
            architecture=early.text("model_type", ""),
            stored_bytes=checkpoint.stored_bytes,
            file_format="gguf",
            takes_images=_has_tower(checkpoint, options),
            precision=_precision(checkpoint, options),
        )
    model = model_for(checkpoint, options.trust_remote_code)
    return card_of(checkpoint, options, model, pooling_of(checkpoint, model), chat_encoder_of(checkpoint, options))
