"""From the settings of speculation to drafters, and the networks that they need."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...cache import PAGE_SIZE, CacheSpec, PagedCacheSpec, Precision, Visibility
from ...checkpoints import Checkpoint, Tokenizer
from ...decoding.speculation import LOOKUP_METHODS, Speculation
from ...layers import Loader
from ...layers.recurrent import RecurrentSpec
from ...models import Decoder, Model, MTPHead
from ...runtime.devices import is_gpu
from ..runner import ModelRunner
from .draft import Drafter
from .networks import ModelDrafter, MTPDrafter
from .ngram import NgramDrafter

_HEAD_STEPS = 3
_MODEL_STEPS = 24
_MIN_NGRAM = 2


def drafts_change_nothing(model: Model, precision: Precision, device: torch.device) -> bool:
    """Whether a token's logits have the same bits in any step, so that drafting cannot change a result."""
    return isinstance(model, Decoder) and not precision.recent and not is_gpu(device)


def _has_tensor(checkpoint: Checkpoint, name: str) -> bool:
    if checkpoint.gguf_file:  # which has names of its own, and has been downloaded for its settings
        return name in checkpoint.tensors()
    return any(tensor.name.endswith(name.removeprefix("model")) for tensor in checkpoint.inventory())


def head_of(model: Model, checkpoint: Checkpoint, step_tokens: int) -> MTPHead:
    """The model's head for multi-token prediction. This needs only the headers of the checkpoint's files."""
    lacks = f"{checkpoint.name} has no head for multi-token prediction"
    layout = model.mtp_layout() if isinstance(model, Decoder) else None
    if not isinstance(model, Decoder) or layout is None:
        raise ValueError(f"{lacks}: its family has none")
    norm = f"{layout.embedding_norm}.weight"
    if not _has_tensor(checkpoint, norm):
        raise ValueError(f"{lacks}: it lacks {norm}")
    return MTPHead(model, layout, step_tokens)


def check_can_draft(network: Model) -> None:
    if isinstance(network, Decoder) and any(isinstance(mixer, RecurrentSpec) for mixer, _ in network.specs):
        raise ValueError("a model with recurrent layers cannot be the draft model")


def check_same_vocabulary(draft: Checkpoint, tokenizer: Tokenizer) -> None:
    """Either may have further tokens at its end."""
    for token, (theirs, ours) in enumerate(zip(draft.tokenizer().pieces(), tokenizer.pieces(), strict=False)):
        if theirs != ours:
            raise ValueError(
                f"the draft model {draft.name} has another vocabulary: its token {token} is {theirs!r}, not {ours!r}"
            )


def drafter_cache_specs(network: Model) -> list[CacheSpec]:
    """A drafter lags behind the model, so its layers keep every page, even those that have a window."""
    specs = network.cache_specs()
    return [replace(spec, visibility=Visibility()) if isinstance(spec, PagedCacheSpec) else spec for spec in specs]


def _relative_size(network: Model, loaders: Sequence[Loader]) -> float:
    """Returns the bytes that a pass of the network reads, over those of the model. A head also reads the LM head."""
    main, own = loaders
    size = own.streamed_bytes / main.streamed_bytes
    if isinstance(network, MTPHead):
        size += network.vocab_size * network.inputs.shape[1] / (main.quantised_products + main.float_products)
    return size


def drafters_for(
    settings: Speculation, network: Model | None, main: ModelRunner, loaders: Sequence[Loader]
) -> list[Drafter]:
    """`network` is the head or draft model, and `loaders` are the model's and its own. This compiles its kernels."""
    drafters: list[Drafter] = []
    if network is not None:
        config = replace(
            main.config,
            precision=main.config.precision._replace(recent=0),
            context=min(main.config.context, network.max_context),
            step_tokens=main.config.step_tokens + main.config.max_sequences * PAGE_SIZE,
        )
        specs = drafter_cache_specs(network)
        runner = ModelRunner(
            network, specs, main.cache, config, max_sampled=config.max_sequences, device=main.device, ranks=main.ranks
        )
        runner.compile()
        size = _relative_size(network, loaders)
        if isinstance(network, MTPHead):
            steps = settings.model_steps or _HEAD_STEPS
            drafters.append(MTPDrafter(runner, network, steps, size, may_rest=settings.method == "auto"))
        else:
            drafters.append(ModelDrafter(runner, settings.model_steps or _MODEL_STEPS, main.model.vocab_size, size))
    if settings.method in LOOKUP_METHODS:
        drafters.append(NgramDrafter(settings.min_ngram or _MIN_NGRAM))
    return drafters
