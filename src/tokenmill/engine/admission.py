"""Checks prompts and settings, and makes requests of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

from ..cache import unique_salt
from ..chat import ChatPrompt, InvalidChat
from ..decoding import LogitBias, SamplingParams, TextStream, grammar_of
from ..decoding.params import with_defaults
from ..images import PromptImage
from ..limits import PromptTooLong
from ..structured_output import Constraint, Grammar
from .image_encoder import spans_of
from .parent_request import ParentRequest, RequestGroup
from .request import Request

if TYPE_CHECKING:
    from .setup import Loaded


class Prompt(NamedTuple):
    """One prompt of a request, tokenised, with all that decides its output."""

    token_ids: list[int]
    params: SamplingParams
    grammar: Grammar | None = None  # in the place of a constraint in `params`
    asks_for_reply: bool = False  # whether the output is a text of its own, as in chat, and does not continue this one
    lora: str | None = None  # the adapter's name
    images: Sequence[PromptImage] = ()
    token_types: Sequence[int] = ()
    pooled: range = range(0)  # for a model that pools: the positions whose hidden states it needs

    @classmethod
    def from_chat(cls, chat: ChatPrompt) -> Self:
        return cls(
            token_ids=chat.token_ids,
            params=chat.params,
            grammar=chat.grammar,
            asks_for_reply=chat.asks_for_reply,
            images=chat.images,
        )

    @classmethod
    def filling_in(
        cls, loaded: "Loaded", prefix: str, suffix: str, params: SamplingParams, grammar: Grammar | None
    ) -> Self:
        """Returns the prompt for the text between `prefix` and `suffix`."""
        if (infill := loaded.chat.infill) is None:
            raise InvalidChat("suffix", "suffix needs a model with the tokens of fill-in-the-middle, and this has none")
        params = replace(params, stop_token_ids=[*params.stop_token_ids, *infill.stop_ids])
        return cls(token_ids=infill.encode(prefix, suffix, loaded.context), params=params, grammar=grammar)

    def after(self, earlier: Sequence[int], loaded: "Loaded") -> Self:
        """Returns the prompt behind earlier tokens, without a BOS of its own."""
        frame = [token for token, _ in loaded.tokenizer.frame(1)]
        opening = frame[: frame.index(None)]
        skipped = len(opening) if self.token_ids[: len(opening)] == opening else 0
        shift = len(earlier) - skipped
        images = [
            PromptImage(image, [range(span.start + shift, span.stop + shift) for span in spans])
            for image, spans in self.images
        ]
        return self._replace(token_ids=[*earlier, *self.token_ids[skipped:]], images=images)


class _Settings(NamedTuple):
    """What is worked out once for all prompts that have the same `params`."""

    params: SamplingParams  # with the model's defaults
    stop_ids: frozenset[int]
    logit_bias: LogitBias | None
    constraint: Constraint | None


def check_token_ids(name: str, ids: Sequence[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        stray = next(token for token in ids if not 0 <= token < vocab_size)
        raise ValueError(f"{name} holds the token id {stray}, but ids run from 0 to {vocab_size - 1}")


def _check_prompt(loaded: "Loaded", index: int, prompt: Prompt) -> None:
    if prompt.lora is not None and prompt.lora not in loaded.adapters:
        raise ValueError(f"lora is {prompt.lora!r}, but the adapters are: {', '.join(loaded.adapters) or 'none'}")
    if not prompt.token_ids:
        raise ValueError(f"prompt {index} is empty")
    room = loaded.context - len(prompt.token_ids)
    if room < (prompt.params.max_tokens != 0):
        raise PromptTooLong(len(prompt.token_ids), loaded.context)
    check_token_ids(f"prompt {index}", prompt.token_ids, loaded.vocab_size)
    if prompt.params.min_tokens > room:
        raise ValueError(f"min_tokens is {prompt.params.min_tokens}, but prompt {index} leaves room for only {room}")


def _settings(loaded: "Loaded", prompt: Prompt, compile_grammar: Callable[[Grammar], Constraint]) -> _Settings:
    params = prompt.params
    check_token_ids("stop_token_ids", params.stop_token_ids, loaded.vocab_size)
    check_token_ids("logit_bias", list(params.logit_bias or ()), loaded.vocab_size)
    if params.thinking_budget is not None and loaded.markers is None:
        raise ValueError(
            "thinking_budget needs a model with the tokens <think> and </think>, or a template that reasons"
        )
    grammar = prompt.grammar or grammar_of(params)
    suppressed = {
        token: bias for token, bias in (loaded.defaults.logit_bias or {}).items() if token < loaded.vocab_size
    }
    biases = suppressed | dict(params.logit_bias or {})
    return _Settings(
        params=with_defaults(params, loaded.defaults),
        stop_ids=frozenset({*params.stop_token_ids, *(() if params.ignore_eos else loaded.eos_ids)}),
        logit_bias=LogitBias.of(biases) if biases else None,
        constraint=compile_grammar(grammar) if grammar else None,
    )


def _indivisible(loaded: "Loaded", prompt: Prompt) -> Sequence[range]:
    if loaded.card.is_encoder:
        return [range(len(prompt.token_ids))]
    return (
        [span for _, spans in prompt.images for span in spans] if loaded.vision and loaded.vision.longest_span else ()
    )


def make_requests(
    loaded: "Loaded",
    prompts: Sequence[Prompt],
    group: RequestGroup,
    cache_salt: Hashable = 0,
    cancelled: Callable[[], bool] = lambda: False,
    *,
    first_index: int = 0,
) -> list[Request]:
    """Returns `n` requests for each prompt. It starts nothing, so bad input is refused whole.

    Their pages are shared only under the same `cache_salt`. It waits for constraints to compile, unless `cancelled()`.
    """
    for index, prompt in enumerate(prompts):
        _check_prompt(loaded, index, prompt)
    constraints: dict[bytes, Constraint] = {}

    def compile_once(grammar: Grammar) -> Constraint:
        if (key := grammar.to_bytes()) not in constraints:
            constraints[key] = loaded.grammars.compile(grammar, group.client, cancelled)
        return constraints[key]

    distinct = {(id(prompt.params), id(prompt.grammar)): prompt for prompt in prompts}
    settings = {key: _settings(loaded, prompt, compile_once) for key, prompt in distinct.items()}
    client_salt = cache_salt if isinstance(cache_salt, str) else repr(cache_salt)  # as it can travel to another rank
    requests = []
    for index, prompt in enumerate(prompts, first_index):
        params, stop_ids, logit_bias, constraint = settings[id(prompt.params), id(prompt.grammar)]
        token_ids = prompt.token_ids
        adapter = 0 if prompt.lora is None else loaded.adapters.index(prompt.lora) + 1
        room = loaded.context - len(token_ids)
        parent = ParentRequest(
            index=index,
            prompt=token_ids,
            params=params,
            max_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            stop_ids=stop_ids,
            logit_bias=logit_bias,
            client_salt=client_salt,
            source=prompt,
            cache_salt=(client_salt, adapter) if loaded.prefix_cache else unique_salt(),
            group=group,
            adapter=adapter,
            token_types=prompt.token_types,
            indivisible=_indivisible(loaded, prompt),
            images=prompt.images,
            spans=spans_of(loaded.vision, prompt.images, len(token_ids)) if loaded.vision and prompt.images else None,
            pooled=prompt.pooled,
        )
        tail = loaded.markers.tail_of(token_ids) if loaded.markers else b""
        # A text of its own loses the space that SentencePiece puts first, unless a constraint has counted that.
        before = [] if prompt.asks_for_reply and not constraint else token_ids
        for sample in range(params.n):
            thinking = loaded.markers.start(tail, params, bool(constraint)) if loaded.markers else None
            text = TextStream(loaded.tokenizer, before, params.stop)
            requests.append(Request(parent, sample, text, constraint.matcher() if constraint else None, thinking))
    return requests
