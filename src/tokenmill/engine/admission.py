"""Checks prompts and settings, and makes requests of them."""

from collections.abc import Callable, Sequence

from ..cache import new_root
from ..decoding import SamplingParams, TextStream, Thinking
from ..decoding.params import with_defaults
from .outputs import Chunk
from .request import Job, Request
from .setup import Loaded


def _job(
    loaded: Loaded, index: int, prompt: list[int], params: SamplingParams, deliver: Callable[[Chunk], None]
) -> Job:
    if not prompt:
        raise ValueError(f"prompt {index} is empty")
    room = loaded.context - len(prompt)
    if room < (params.max_tokens != 0):
        raise ValueError(
            f"prompt {index} has {len(prompt)} tokens, which leaves no room in the context of {loaded.context}"
        )
    listed = (
        (f"prompt {index}", prompt),
        ("stop_token_ids", params.stop_token_ids),
        ("logit_bias", params.logit_bias or ()),
    )
    for name, ids in listed:
        if strays := [token for token in ids if not 0 <= token < loaded.vocabulary]:
            raise ValueError(f"{name} holds the token id {strays[0]}, but ids run from 0 to {loaded.vocabulary - 1}")
    if params.thinking_budget is not None and loaded.markers is None:
        raise ValueError("thinking_budget needs a model with the tokens <think> and </think>")
    if params.min_tokens > room:
        raise ValueError(f"min_tokens is {params.min_tokens}, but prompt {index} leaves room for only {room}")
    max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
    stop_ids = frozenset({*params.stop_token_ids, *(() if params.ignore_eos else loaded.eos_ids)})
    root = 0 if loaded.prefix_cache else new_root()
    return Job(index, prompt, with_defaults(params, loaded.defaults), max_tokens, stop_ids, root, deliver)


def make_requests(
    loaded: Loaded, prompts: Sequence[list[int]], params: Sequence[SamplingParams], deliver: Callable[[Chunk], None]
) -> list[Request]:
    """`n` requests for each prompt. Starts nothing, so bad input is refused whole. Steps will call `deliver`."""
    jobs = [_job(loaded, index, *pair, deliver) for index, pair in enumerate(zip(prompts, params, strict=True))]
    matchers = {key: loaded.grammars.matcher(one) for key, one in {id(one): one for one in params}.items()}
    requests = []
    for job, given in zip(jobs, params, strict=True):
        last = loaded.markers.last_in(job.prompt) if loaded.markers else None
        for sample in range(given.n):
            text, matcher = TextStream(loaded.tokenizer, job.prompt, given.stop), matchers[id(given)]
            thinking = Thinking(loaded.markers, last, given) if loaded.markers else None
            requests.append(Request(job, sample, text, matcher and matcher.copy(), thinking))
    return requests
