"""The wire format of /tokenize and /detokenize. An answer holds the fields of both vLLM's and llama-server's."""

from ... import limits
from ...engine.admission import check_token_ids
from ...engine.setup import Loaded
from ..errors import invalid
from ..schemas import Object
from .conversation import read_conversation
from .logprobs import token_label
from .schemas import DetokenizeBody, TokenizeBody


def tokenize(body: TokenizeBody, loaded: Loaded) -> Object:
    tokenizer = loaded.tokenizer
    text = body.content if body.prompt is None else body.prompt
    if (text is None) == (not body.messages):
        raise invalid("prompt", "give one of prompt, content and messages")
    special = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
    most = max(loaded.context, limits.TOKENIZE_TOKENS)
    try:
        if text is None:
            ids = read_conversation(body).encode(loaded.chat, most).token_ids
        else:
            ids = tokenizer.encode(text, add_special_tokens=special, max_tokens=most)
    except limits.PromptTooLong:
        raise invalid("prompt", f"the text has more than {most} tokens") from None
    return {
        "tokens": ({"id": i, "piece": _piece(tokenizer.token_bytes(i))} for i in ids) if body.with_pieces else ids,
        "token_strs": (token_label(tokenizer, token) for token in ids) if body.return_token_strs else None,
        "count": len(ids),
        "max_model_len": loaded.context,
    }


def detokenize(body: DetokenizeBody, loaded: Loaded) -> Object:
    if len(body.tokens) > (most := max(loaded.context, limits.TOKENIZE_TOKENS)):
        raise invalid("tokens", f"there are more than {most} tokens")
    text = text_of(body.tokens, loaded)
    return {"prompt": text, "content": text}


def text_of(ids: list[int], loaded: Loaded) -> str:
    check_token_ids("the request", ids, loaded.vocab_size)
    return loaded.tokenizer.decode(ids, keep_special=True)


def _piece(raw: bytes) -> str | list[int]:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)
