"""`generate` and `chat`. Text goes to stdout; progress and speed go to stderr."""

import contextlib
import sys
import time
import warnings
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from . import stdin
from .options import (
    DEFAULT_MODEL,
    Device,
    DraftModel,
    DraftTokens,
    ExpertParallel,
    KVCache,
    Model,
    Quant,
    RebalanceTokens,
    RedundantExperts,
    Speculate,
    TensorParallel,
    Threads,
    TrustRemoteCode,
    load_model,
    only_follows,
)

if TYPE_CHECKING:
    from .. import LLM, SamplingParams

_FROM_MODEL = "By default, as the model's generation config says."
System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int | None, Option(help="By default, until the model stops or the context is full.")]
Temperature = Annotated[float | None, Option(help=f"0 is greedy. {_FROM_MODEL}")]
TopK = Annotated[int | None, Option(help=f"Sample among this many best tokens. {_FROM_MODEL}")]
TopP = Annotated[float | None, Option(help=f"Sample among the best tokens that hold this share. {_FROM_MODEL}")]
MinP = Annotated[
    float | None, Option(help=f"Drop tokens below this share of the best one's probability. {_FROM_MODEL}")
]
Repetition = Annotated[float | None, Option(help=f"Above 1, discourages tokens seen so far. {_FROM_MODEL}")]
Presence = Annotated[float, Option(help="Subtracted from the logit of each token in the output.")]
Frequency = Annotated[float, Option(help="Subtracted once for each time that a token is in the output.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="Text that ends the output. May be repeated.")]
ThinkingBudget = Annotated[int | None, Option(help="The most tokens that a reasoning model may think for.")]
ReadStdin = Annotated[
    bool | None,
    Option(
        "--stdin/--no-stdin",
        help="Wait for standard input however long it takes, or leave it unread. "
        f"By default, beside a prompt it has {stdin.WAIT_SECONDS} seconds to begin.",
    ),
]
_STDIN_ADVICE = "--stdin waits for it, and --no-stdin leaves it unread"


def _start(options: dict[str, Any]) -> "tuple[LLM, SamplingParams]":
    from .. import SamplingParams

    params = SamplingParams(**{name: options[name] for name in options.keys() & SamplingParams.__dataclass_fields__})
    return load_model(options), params


def _answer(llm: "LLM", prompt: Any, params: "SamplingParams") -> str:
    start = time.perf_counter()
    first = 0.0
    with contextlib.closing(llm.stream(prompt, params)) as chunks:
        for chunk in chunks:
            first = first or time.perf_counter()
            print(chunk, end="", flush=True)
    print(flush=True)
    assert chunk.completion is not None
    read = len(chunk.completion.prompt_token_ids)
    written = len(chunk.completion.token_ids)
    line = f"prompt: {read} tokens at {read / (first - start):.0f}/s; output: {written} tokens"
    line += f" at {(written - 1) / (time.perf_counter() - first):.1f}/s" if written > 1 else ""
    if drafted := chunk.completion.drafted_tokens:
        line += f"; {chunk.completion.accepted_tokens} of {drafted} guesses accepted"
    print(f"[{line}{'; cut at the length limit' * (chunk.finish_reason == 'length')}]", file=sys.stderr)
    return chunk.completion.text


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _joined(argument: str | None, piped: str) -> str:
    return "\n\n".join(filter(None, [argument, piped]))


def generate(
    prompt: Annotated[str | None, Argument(help="By default, standard input.")] = None,
    read_stdin: ReadStdin = None,
    model: Model = DEFAULT_MODEL,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: System = None,
    quant: Quant = None,
    kv_cache: KVCache = "auto",
    speculate: Speculate = None,
    draft_model: DraftModel = None,
    draft_tokens: DraftTokens = None,
    threads: Threads = None,
    device: Device = "auto",
    tensor_parallel: TensorParallel = 1,
    expert_parallel: ExpertParallel = 1,
    redundant_experts: RedundantExperts = 0,
    rebalance_tokens: RebalanceTokens = None,
    trust_remote_code: TrustRemoteCode = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Repetition = None,
    presence_penalty: Presence = 0.0,
    frequency_penalty: Frequency = 0.0,
    seed: Seed = None,
    stop: Stop = None,
    thinking_budget: ThinkingBudget = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Do not stop at the end-of-text token.")] = False,
) -> None:
    """Stream the answer to one prompt. A model without a chat template continues the text.

    Text on standard input follows the prompt, after a blank line.
    """
    options = dict(locals())
    if only_follows(options):
        _start(options)
    if raw and system is not None:
        raise ValueError("--system needs the chat template, so it cannot be combined with --raw")
    deadline = time.monotonic() + stdin.WAIT_SECONDS
    expected = stdin.is_redirected() if read_stdin is None else read_stdin
    # Jobs often inherit a pipe that nobody will write to, and it looks just like one whose writer is slow.
    doubtful = bool(expected and read_stdin is None and prompt and not stdin.is_ready())
    if expected and not doubtful:
        prompt = _joined(prompt, stdin.read_all())
    if not prompt:
        raise ValueError("give a prompt, as an argument or on standard input")
    llm, params = _start(options)
    given_up = doubtful and not stdin.is_ready(deadline)
    if given_up:
        warnings.warn(f"standard input is silent, so the prompt is the argument alone; {_STDIN_ADVICE}", stacklevel=1)
    elif doubtful:
        prompt = _joined(prompt, stdin.read_all())
    as_chat = system is not None or (not raw and llm._loaded.chat.has_template)
    _answer(llm, [*_opening(system), {"role": "user", "content": prompt}] if as_chat else prompt, params)
    if given_up and stdin.has_data():
        raise ValueError(f"text came on standard input too late for the model to see it; {_STDIN_ADVICE}")


def chat(
    model: Model = DEFAULT_MODEL,
    system: System = None,
    quant: Quant = None,
    kv_cache: KVCache = "auto",
    speculate: Speculate = None,
    draft_model: DraftModel = None,
    draft_tokens: DraftTokens = None,
    threads: Threads = None,
    device: Device = "auto",
    tensor_parallel: TensorParallel = 1,
    expert_parallel: ExpertParallel = 1,
    redundant_experts: RedundantExperts = 0,
    rebalance_tokens: RebalanceTokens = None,
    trust_remote_code: TrustRemoteCode = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Repetition = None,
    presence_penalty: Presence = 0.0,
    frequency_penalty: Frequency = 0.0,
    seed: Seed = None,
    stop: Stop = None,
    thinking_budget: ThinkingBudget = None,
) -> None:
    """Talk to a model. /clear starts over, Ctrl-C drops an answer, and /exit or Ctrl-D ends.

    On a terminal, pasted lines are one message, and Alt-Enter starts a new line. From a pipe, each line is a message.
    """
    options = dict(locals())
    if only_follows(options):
        _start(options)
    with stdin.keeping_typeahead():
        llm, params = _start(options)
        if not llm._loaded.chat.has_template:
            raise ValueError(f"{model} has no chat template; use `tokenmill generate`")
        _converse(llm, params, system)


def _converse(llm: "LLM", params: "SamplingParams", system: str | None) -> None:
    messages = _opening(system)
    interactive = stdin.is_terminal()
    for text in stdin.typed_messages(("/clear", "/exit")) if interactive else stdin.piped_messages():
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            messages = _opening(system)
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
            except (KeyboardInterrupt, ValueError) as error:
                if not interactive:
                    raise
                print(f"\n[{str(error) or 'interrupted'}; this turn is dropped]", file=sys.stderr)
