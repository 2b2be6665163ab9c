"""Options that several commands share. The engine's are derived from `EngineConfig`."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..engine.config import OPTIONS, EngineConfig
from ..imports import importing

if TYPE_CHECKING:
    from ..engine.setup import Loaded

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MODEL_HELP = (
    "A name on the Hugging Face Hub, such as OWNER/REPO or OWNER/REPO:Q4_K_M, its URL, a folder or a GGUF file."
)

Model = Annotated[str, Option("--model", "-m", help=MODEL_HELP)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

OptionGroup = list[inspect.Parameter]
OptionValues = Mapping[str, Any]  # what a command receives for a group, by the options' names in Python
_Command = Callable[..., None]


def _parameter(name: str, annotation: Any, help: str, default: Any = None) -> inspect.Parameter:
    spellings = [f"--{name.replace('_', '-')}"] if default is False else []  # such a switch needs no --no- form
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[annotation, Option(*spellings, help=help)],
    )


def engine_options(*names: str) -> OptionGroup:
    """Returns the named options of the engine, or all of them. `speculate` brings two that complete a `Speculation`."""
    group = []
    for name in names or OPTIONS:
        option = OPTIONS[name]
        if name == "speculate":
            group += [
                _parameter(name, str | None, f"{option.help} By default, {option.default}."),
                _parameter("draft_model", str | None, "Speculate with this smaller model as the drafter."),
                _parameter("draft_tokens", int | None, "The most draft tokens for a sequence in one step."),
            ]
        elif name == "lora":
            help = (
                "A LoRA adapter in PEFT's format, as NAME=PATH or PATH. A Hub name will do for a path. May be repeated."
            )
            group.append(_parameter(name, list[str] | None, help))
        elif name in ("chat_template", "mmproj", "cache_dir"):
            group.append(_parameter(name, str | None, option.help))
        else:
            group.append(_parameter(name, option.annotation, option.help, option.default))
    return group


_FROM_MODEL = "By default, as the model's generation config says."
SAMPLING_OPTIONS = [  # fields of `SamplingParams`
    _parameter("max_tokens", int | None, "By default, until the model stops or the context is full."),
    _parameter("temperature", float | None, f"0 is greedy. {_FROM_MODEL}"),
    _parameter("top_k", int | None, f"Sample among this many best tokens. {_FROM_MODEL}"),
    _parameter("top_p", float | None, f"Sample among the best tokens that hold this share. {_FROM_MODEL}"),
    _parameter("min_p", float | None, f"Drop tokens below this share of the best one's probability. {_FROM_MODEL}"),
    _parameter("repetition_penalty", float | None, f"Above 1, discourages tokens seen so far. {_FROM_MODEL}"),
    _parameter("presence_penalty", float, "Subtracted from the logit of each token in the output.", 0.0),
    _parameter("frequency_penalty", float, "Subtracted once for each time that a token is in the output.", 0.0),
    _parameter("seed", int | None, "Makes sampling repeatable."),
    _parameter("stop", list[str] | None, "Text that ends the output. May be repeated."),
    _parameter("thinking_budget", int | None, "The most tokens that a reasoning model may think for."),
]


def with_option_groups(**groups: OptionGroup) -> Callable[[_Command], _Command]:
    """Shows Typer a group's options in place of the keyword-only parameter of that name, which gets their values."""

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def gather(**values: Any) -> None:
            grouped = {name: {one.name: values.pop(one.name) for one in group} for name, group in groups.items()}
            command(**values, **grouped)

        declared = inspect.signature(command).parameters
        parameters = [one for name, parameter in declared.items() for one in groups.get(name, [parameter])]
        gather.__dict__["__signature__"] = inspect.Signature(parameters)
        gather.__annotations__ = {one.name: one.annotation for one in parameters}
        return gather

    return decorate


def _adapters(given: Sequence[str]) -> dict[str, str]:
    """An adapter without a name gets the last part of its path."""
    pairs = [
        one.split("=", 1) if "=" in one and not os.path.isdir(one) else [Path(one).resolve().name, one] for one in given
    ]
    if len(adapters := dict(pairs)) < len(pairs):
        raise ValueError("two adapters have the same name; give each as --lora NAME=PATH")
    return adapters


def only_adapter(engine: OptionValues) -> str | None:
    """Returns the name of the adapter, for a command that has one conversation."""
    if len(names := list(_adapters(engine["lora"] or ()))) > 1:
        raise ValueError("this command takes one --lora")
    return names[0] if names else None


def engine_config(engine: OptionValues) -> EngineConfig:
    """Checks the values of `engine_options`. This imports torch, which takes seconds."""
    from .. import Speculation

    values = dict(engine)
    draft_model = values.pop("draft_model", None)
    draft_tokens = values.pop("draft_tokens", None)
    method = values.pop("speculate", None)
    if method is None:
        method = OPTIONS["speculate"].default if draft_model is None else "model"
    if method != "none":
        max_tokens = Speculation.max_tokens if draft_tokens is None else draft_tokens
        values["speculate"] = Speculation(method, model=draft_model, max_tokens=max_tokens)
    elif draft_model is None and draft_tokens is None:
        values["speculate"] = None
    else:
        raise ValueError("--draft-model and --draft-tokens do not combine with --speculate none")
    if values.get("rebalance_tokens") == 0:
        values["rebalance_tokens"] = None
    values["lora"] = _adapters(values.get("lora") or ())
    return EngineConfig(**values)


def load_model(model: str, engine: OptionValues) -> "Loaded":
    """Starts an engine, and reports its progress on stderr. On a follower rank it never returns."""
    with importing("tokenmill.engine.setup"):
        from ..engine.setup import start

    return start(model, engine_config(engine), progress=True)


def is_follower_rank(engine: OptionValues) -> bool:
    """Whether torchrun started this process as a rank other than the first, which takes no prompt and no port."""
    with importing("torch"):
        from ..parallel import is_follower

    return is_follower(max(engine["tensor_parallel"], engine["expert_parallel"], engine["data_parallel"]))
