"""The command `generate`, and what `chat` shares with it. Text goes to stdout; progress and speed go to stderr."""

import contextlib
import sys
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from . import stdin
from .options import (
    DEFAULT_MODEL,
    SAMPLING_OPTIONS,
    Model,
    OptionValues,
    engine_options,
    is_follower_rank,
    load_model,
    only_adapter,
    with_option_groups,
)

if TYPE_CHECKING:
    from .. import LLM, Completion, SamplingParams
    from ..chat import ChatEncoder

System = Annotated[str | None, Option(help="A system message.")]
ReadStdin = Annotated[
    bool | None,
    Option(
        "--stdin/--no-stdin",
        help="Wait for standard input however long it takes, or leave it unread. "
        f"By default, beside a prompt it has {stdin.WAIT_SECONDS} seconds to begin.",
    ),
]
_STDIN_ADVICE = "--stdin waits for it, and --no-stdin leaves it unread"


class Session(NamedTuple):
    llm: "LLM"
    params: "SamplingParams"
    encoder: "ChatEncoder"
    lora: str | None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C has stopped an answer, which had come as far as `text`."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text


def start_session(model: str, engine: OptionValues, sampling: OptionValues) -> Session:
    from .. import LLM, SamplingParams

    params = SamplingParams(**sampling)  # checked before the long load
    lora = only_adapter(engine)
    loaded = load_model(model, engine)
    loaded.card.check_task("generate")
    return Session(llm=LLM(loaded), params=params, encoder=loaded.chat, lora=lora)


def _speed(completion: "Completion", start: float, first_token_time: float) -> str:
    prompt_tokens = len(completion.prompt_token_ids)
    output_tokens = len(completion.token_ids)
    prefill_speed = prompt_tokens / (first_token_time - start)
    line = f"prompt: {prompt_tokens} tokens at {prefill_speed:.0f}/s; output: {output_tokens} tokens"
    if output_tokens > 1:
        line += f" at {(output_tokens - 1) / (time.perf_counter() - first_token_time):.1f}/s"
    if drafted := completion.drafted_tokens:
        line += f"; {completion.accepted_tokens} of {drafted} draft tokens accepted"
    if completion.finish_reason == "length":
        line += "; cut at the length limit"
    return line


def answer(session: Session, prompt: Any) -> dict[str, Any]:
    """Streams the answer to stdout and its speed to stderr, and returns it as a message of the assistant's."""
    start = time.perf_counter()
    first_token_time = 0.0
    shown = []
    try:
        with contextlib.closing(session.llm.stream(prompt, session.params, lora=session.lora)) as chunks:
            for chunk in chunks:
                first_token_time = first_token_time or time.perf_counter()
                shown.append(chunk)
                print(chunk, end="", flush=True)
        print(flush=True)
        completion = chunk.completion
        assert completion is not None
        print(f"[{_speed(completion, start, first_token_time)}]", file=sys.stderr)
    except KeyboardInterrupt:
        raise Interrupted("".join(shown)) from None
    return {"role": "assistant", "content": completion.content, "reasoning_content": completion.reasoning}


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def image_part(name: str) -> dict[str, Any]:
    """Reads a file now, so that a wrong name is reported at once, and a saved conversation holds its images."""
    from ..images import decoding, sources

    if name.lower().startswith(("data:", "http://", "https://")):
        return {"type": "image_url", "image_url": {"url": name}, "name": name[:80]}
    try:
        decoding.open_image(content := sources.from_file(name))
    except ValueError as error:
        raise ValueError(f"the image {name} cannot be used: {error}") from None
    return {"type": "image_url", "image_url": {"url": sources.to_data_url(content)}, "name": name}


def user_message(text: str, images: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def _joined(argument: str | None, piped: str) -> str:
    return "\n\n".join(filter(None, [argument, piped]))


@with_option_groups(engine=engine_options(), sampling=SAMPLING_OPTIONS)
def generate(
    prompt: Annotated[str | None, Argument(help="By default, standard input.")] = None,
    *,
    read_stdin: ReadStdin = None,
    model: Model = DEFAULT_MODEL,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: System = None,
    image: Annotated[
        list[str] | None, Option(help="An image file, which comes before the prompt. May be repeated.")
    ] = None,
    engine: OptionValues,
    sampling: OptionValues,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Do not stop at the end-of-text token.")] = False,
) -> None:
    """Stream the answer to one prompt. A model without a chat template continues the text.

    Text on standard input follows the prompt, after a blank line.
    """
    if is_follower_rank(engine):
        start_session(model, engine, sampling)
    if raw and (system is not None or image):
        option = "--image" if image else "--system"
        raise ValueError(f"{option} needs the chat template, so it cannot be combined with --raw")
    images = [image_part(name) for name in image or ()]
    deadline = time.monotonic() + stdin.WAIT_SECONDS
    expected = stdin.is_redirected() if read_stdin is None else read_stdin
    # Jobs often inherit a pipe that nobody will write to, and it looks just like one whose writer is slow.
    may_be_silent = bool(expected and read_stdin is None and prompt and not stdin.is_ready())
    if expected and not may_be_silent:
        prompt = _joined(prompt, stdin.read_all())
    if not prompt:
        raise ValueError("give a prompt, as an argument or on standard input")
    session = start_session(model, engine, {**sampling, "ignore_eos": ignore_eos})
    given_up = may_be_silent and not stdin.is_ready(deadline)
    if given_up:
        warnings.warn(f"standard input is silent, so the prompt is the argument alone; {_STDIN_ADVICE}", stacklevel=1)
    elif may_be_silent:
        prompt = _joined(prompt, stdin.read_all())
    as_chat = system is not None or images or (not raw and session.encoder.has_template)
    answer(session, [*system_messages(system), user_message(prompt, images)] if as_chat else prompt)
    if given_up and stdin.has_data():
        raise ValueError(f"text came on standard input too late for the model to see it; {_STDIN_ADVICE}")
