"""Makes prompts of texts to embed or to rerank, and finishes their results."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..decoding import SamplingParams
from ..decoding.params import check_flag, check_integer
from ..layers.pooler import Pooler, normalized
from ..limits import PromptTooLong
from .admission import Prompt
from .outputs import Chunk
from .setup import Loaded

_NO_OUTPUT = SamplingParams(max_tokens=0)


def _pooler_for(loaded: Loaded, task: str) -> Pooler:
    loaded.card.check_task(task)
    assert loaded.pooler is not None
    return loaded.pooler


def _as_texts(name: str, given: Any) -> Sequence[str]:
    texts = given.tolist() if hasattr(given, "tolist") else given
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} must be a string or a list of strings")
    return texts


class _Framer:
    """Tokenises one text or a pair within the context, and puts the tokenizer's own tokens around them."""

    def __init__(self, loaded: Loaded, pooler: Pooler, texts: int, truncate: bool) -> None:
        check_flag("truncate", truncate)
        self._loaded = loaded
        self._pooler = pooler
        self._truncate = truncate and pooler.spec.truncates_right
        self._frame = loaded.tokenizer.frame(texts)
        self._room = loaded.context - len(self._frame) + texts
        self.opening = next(index for index, (token, _) in enumerate(self._frame) if token is None)

    def encode(self, text: str) -> list[int]:
        """Returns the text's ids, but of a long one only enough to overfill the context."""
        return self._loaded.tokenizer.encode_start(
            text.lower() if self._pooler.spec.lower_case else text, self._room + 1
        )

    def prompt(self, name: str, parts: Sequence[list[int]], prompt_tokens: int = 0) -> Prompt:
        """Of a pair that is too long, the longer text is cut first."""
        sizes = [len(part) for part in parts]
        if sum(sizes) > self._room:
            if not self._truncate or self._room < len(parts):
                length = sum(sizes) + self._loaded.context - self._room
                raise PromptTooLong(length, self._loaded.context, exact=False, text=name)
            short = min(*sizes, self._room // 2) if len(parts) > 1 else 0
            sizes = (
                [self._room - short, short] if len(parts) == 1 or sizes[0] > sizes[1] else [short, self._room - short]
            )
        texts = (part[:size] for part, size in zip(parts, sizes, strict=False))
        ids: list[int] = []
        types: list[int] = []
        for token, kind in self._frame:
            ids += next(texts) if token is None else [token]
            types += [kind] * (len(ids) - len(types))
        if not ids:
            raise ValueError(f"{name} is empty")
        pooled = self._pooler.positions(len(ids), prompt_tokens)
        return Prompt(ids, _NO_OUTPUT, token_types=types if self._loaded.token_types > 1 else (), pooled=pooled)


def _prompt_text(pooler: Pooler, name: str | None, text: str | None) -> str:
    prompts = pooler.spec.prompts
    if name is not None and text is not None:
        raise ValueError("give prompt or prompt_name, not both")
    if name is not None and name not in prompts:
        raise ValueError(f"prompt_name is {name!r}, but the model's prompts are: {', '.join(prompts) or 'none'}")
    if not isinstance(text, str | None):
        raise TypeError(f"prompt must be a string, not {type(text).__name__}")
    return prompts[name] if name is not None else pooler.spec.default_prompt if text is None else text


def embedding_prompts(
    loaded: Loaded,
    texts: Any,
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    dimensions: int | None,
    truncate: bool,
) -> list[Prompt]:
    pooler = _pooler_for(loaded, "embed")
    if dimensions is not None:
        check_integer("dimensions", dimensions, 1, pooler.size)
    framer = _Framer(loaded, pooler, 1, truncate)
    start = _prompt_text(pooler, prompt_name, prompt)
    skipped = framer.opening + len(framer.encode(start)) if start else 0
    return [
        framer.prompt(f"text {index}", [framer.encode(start + text)], skipped)
        for index, text in enumerate(_as_texts("the texts", texts))
    ]


def reranking_prompts(loaded: Loaded, query: Any, documents: Any, *, truncate: bool) -> list[Prompt]:
    pooler = _pooler_for(loaded, "rerank")
    if not isinstance(query, str):
        raise TypeError(f"query must be a string, not {type(query).__name__}")
    framer = _Framer(loaded, pooler, 2, truncate)
    asked = framer.encode(pooler.spec.default_prompt + query)
    return [
        framer.prompt(f"the query with document {index}", [asked, framer.encode(document)])
        for index, document in enumerate(_as_texts("documents", documents))
    ]


def gather_vectors(
    loaded: Loaded, chunks: Iterable[Chunk], count: int, dimensions: int | None = None, *, normalize: bool = False
) -> np.ndarray:
    """Returns float32 [count, dimensions], in the order of the prompts. A unit vector that is cut stays one."""
    assert loaded.pooler is not None
    size = dimensions or loaded.pooler.size
    normalize |= size < loaded.pooler.size and loaded.pooler.spec.steps[-1:] == (None,)
    vectors = np.empty((count, size), np.float32)
    for chunk in chunks:
        vectors[chunk.prompt_index] = normalized(chunk._pooled[:size]) if normalize else chunk._pooled[:size]
    return vectors
