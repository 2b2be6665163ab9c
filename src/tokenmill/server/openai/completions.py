"""The wire format of /v1/completions."""

import itertools
from collections.abc import Iterator, Sequence

from ... import limits
from ...decoding import SamplingParams
from ...engine import Chunk, Completion
from ...engine.admission import Prompt
from ...engine.setup import Loaded
from ..errors import invalid
from ..schemas import Object
from .logprobs import Scored, completion_layout, scored
from .reply import Endpoint, Output
from .sampling import grammar_for, settings_of
from .schemas import CompletionBody
from .tokens import text_of

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI


def _characters(raw: bytes) -> int:
    """Counts the characters that start in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _encode(prompt: str | list[int], add_special_tokens: bool, loaded: Loaded) -> list[int]:
    if isinstance(prompt, str):
        return loaded.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, max_tokens=loaded.context)
    if len(prompt) > loaded.context:
        raise limits.PromptTooLong(len(prompt), loaded.context)
    return prompt


class CompletionEndpoint(Endpoint):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    event_object = "text_completion"

    def __init__(self, body: CompletionBody, loaded: Loaded) -> None:
        self._tokenizer = loaded.tokenizer
        grammar = grammar_for(body)
        params = SamplingParams(
            **settings_of(body, _DEFAULT_MAX_TOKENS),
            logprobs=body.logprobs is not None,
            prompt_logprobs=body.logprobs is not None and body.echo,
            top_logprobs=body.logprobs or 0,
        )
        if body.suffix and (body.echo or not all(isinstance(one, str) for one in body.prompts)):
            raise invalid("suffix", "suffix needs a prompt of text, and excludes echo")
        self.prompts = [
            Prompt.filling_in(loaded, one, body.suffix, params, grammar)
            if body.suffix
            else Prompt(token_ids=_encode(one, body.add_special_tokens, loaded), params=params, grammar=grammar)
            for one in body.prompts
        ]
        self._echoes = [one if isinstance(one, str) else text_of(one, loaded) for one in body.prompts if body.echo]
        self._offsets: dict[int, int] = {}  # for each choice that has begun, where its next token starts

    def events(self, index: int, chunk: Chunk) -> list[Object]:
        choice = self._choice(index, chunk)
        return [choice] if choice["text"] or choice["logprobs"] or choice["finish_reason"] else []

    def whole(self, index: int, completion: Completion) -> Object:
        return self._choice(index, completion)

    def _choice(self, index: int, output: Output) -> Object:
        echoing = bool(self._echoes) and index not in self._offsets
        echo = self._echoes[output.prompt_index] if echoing else ""
        self._offsets.setdefault(index, len(echo))
        logprobs = None
        if output.logprobs is not None:
            prompt = self.prompts[output.prompt_index].token_ids
            given = scored(prompt, output.prompt_logprobs, output.prompt_top_logprobs) if echoing else []
            new = scored(output.token_ids, output.logprobs, output.top_logprobs)
            offsets = itertools.chain(self._offsets_in(echo, given), (self._advance(index, row.token) for row in new))
            logprobs = completion_layout(self._tokenizer, given + new, offsets)
        text = echo + output.text
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _offsets_in(self, text: str, rows: Sequence[Scored]) -> Iterator[int]:
        """Tokenisers add what the text does not hold, such as BOS or a first space. That takes no room."""
        raw = text.encode()
        position = 0
        characters = 0
        for row in rows:
            yield characters
            piece = self._tokenizer.token_bytes(row.token)
            found = next(form for form in (piece, piece.removeprefix(b" "), b"") if raw.startswith(form, position))
            position += len(found)
            characters += _characters(found)

    def _advance(self, index: int, token: int) -> int:
        offset = self._offsets[index]
        if token not in self._tokenizer.silent_ids:
            self._offsets[index] += _characters(self._tokenizer.token_bytes(token))
        return offset
