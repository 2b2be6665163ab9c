"""From the settings of speculation to drafters, and the networks that they need."""

from ...cache import PAGE_SIZE, Precision, RecurrentState
from ...checkpoints import Checkpoint, Tensors, Tokenizer
from ...decoding.speculation import LOOKUP_METHODS, Speculation
from ...models import Decoder, Model, MTPHead
from ..runner import Runner
from .draft import Drafter
from .networks import ModelDrafter, MTPDrafter
from .ngram import NgramDrafter

_HEAD_STEPS, _MIN_NGRAM = 3, 2


def head_of(model: Model, name: str, tensors: Tensors, step_tokens: int) -> MTPHead:
    layout = model.mtp_layout() if isinstance(model, Decoder) else None
    if not isinstance(model, Decoder) or layout is None:
        raise ValueError(f"{name} has no head for multi-token prediction: only DeepSeek V3 and ERNIE 4.5 MoE do")
    if f"{layout.embedding_norm}.weight" not in tensors:
        raise ValueError(f"{name} has no head for multi-token prediction: it lacks {layout.embedding_norm}.weight")
    return MTPHead(model, layout, step_tokens)


def check_same_vocabulary(draft: Checkpoint, tokenizer: Tokenizer) -> None:
    """Either may have further tokens at its end."""
    for token, (theirs, ours) in enumerate(zip(draft.tokenizer().pieces(), tokenizer.pieces(), strict=False)):
        if theirs != ours:
            raise ValueError(
                f"the draft model {draft.name} has another vocabulary: its token {token} is {theirs!r}, not {ours!r}"
            )


def drafters_for(settings: Speculation, network: Model | None, precision: Precision, main: Runner) -> list[Drafter]:
    """`network` is the loaded head or draft model. This compiles its kernels."""
    drafters: list[Drafter] = []
    if network is not None:
        if any(isinstance(state, RecurrentState) for state in network.states()):
            raise ValueError("a model with recurrent layers cannot be the draft model")
        room = main.room
        context, step_tokens = min(room.context, network.context), room.step_tokens + room.sequences * PAGE_SIZE
        room = room._replace(context=context, step_tokens=step_tokens, sampled=room.sequences)
        runner = Runner(network, precision._replace(recent=0), room)
        runner.timed = True
        runner.compile()
        if isinstance(network, MTPHead):
            drafters.append(MTPDrafter(runner, network, settings.model_steps or _HEAD_STEPS))
        else:
            drafters.append(ModelDrafter(runner, settings.model_steps or settings.max_tokens, main.model.vocabulary))
    if settings.method in LOOKUP_METHODS:
        drafters.append(NgramDrafter(settings.min_ngram or _MIN_NGRAM))
    return drafters
