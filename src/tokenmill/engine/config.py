"""The engine's options. Each is declared once, here, and `LLM` and the commands derive their parameters from it.

`tokenmill --help` reads this module, so whatever needs torch is imported only when a value is checked.
"""

import difflib
import inspect
import json
import os
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

if TYPE_CHECKING:
    from ..decoding import Speculation

_MAX_COUNT = 1 << 16

_Check = Callable[[str, Any], None]  # takes the option's name and its value
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _integer(low: int, high: int | None = None, *, optional: bool = False) -> _Check:
    def check(name: str, value: Any) -> None:
        from ..decoding.params import check_integer

        if not (optional and value is None):
            check_integer(name, value, low, high)

    return check


def _check_flag(name: str, value: Any) -> None:
    from ..decoding.params import check_flag

    check_flag(name, value)


def _check_choice(name: str, value: Any, choices: list[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def _check_quant(name: str, value: Any) -> None:
    from ..formats import QUANTIZATIONS

    _check_choice(name, value, [*QUANTIZATIONS, None])


def _check_kv_cache(name: str, value: Any) -> None:
    from ..cache import PRECISIONS

    _check_choice(name, value, [*PRECISIONS])


def _check_speculate(name: str, value: Any) -> None:
    from ..decoding import Speculation

    if not isinstance(value, Speculation | None):
        raise TypeError(f"{name} must be the name of a method, or a Speculation, not {value!r}")


def _check_threads(name: str, value: Any) -> None:
    from ..runtime import MAX_THREADS

    _integer(1, MAX_THREADS, optional=True)(name, value)


def _check_device(name: str, value: Any) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", value):
        raise ValueError(f"{name} must be one of auto, cpu, cuda and cuda:N, not {value!r}")


def _check_cache_tokens(name: str, value: Any) -> None:
    from ..cache import PAGE_SIZE

    _integer(1, 2**31 - PAGE_SIZE, optional=True)(name, value)


def _check_text(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise TypeError(f"{name} must be a string that is not empty, not {value!r}")


def _check_path(name: str, value: Any) -> None:
    _check_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _check_lora(name: str, value: Any) -> None:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a dict from names to the adapters' folders or Hub names, not {value!r}")
    for key, source in (value or {}).items():
        _check_text(f"a name in {name}", key or "")
        _check_path(f"{name}[{key!r}]", source or "")


def _check_hosts(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, list | tuple) and all(isinstance(host, str) for host in value)):
        raise TypeError(f"{name} must be a list of host names, not {value!r}")
    if stray := [host for host in value or () if not re.fullmatch(r"[\w.-]+(:\d{1,5})?", host)]:
        raise ValueError(f"{name} takes hosts such as example.com or localhost:8080, not {stray[0]!r}")


def _option(default: Any, check: _Check, help: str, *, accepts: str | None = None) -> Any:
    """Declares a field of `EngineConfig`. `accepts` is the type that users may pass, where that is wider."""
    return field(default=default, metadata={"check": check, "help": help, "accepts": accepts})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The checked options of an engine. A new field becomes a keyword of `LLM` and an option of the commands."""

    quant: str | None = _option(
        None,
        _check_quant,
        "Quantise the weights to q8_0, q6_k, q5_k, q4_k, q4_0 or w8a8. By default, they keep their precision.",
    )
    kv_cache: str = _option(
        "auto",
        _check_kv_cache,
        "The KV cache's type: auto (16-bit), f16, bf16, f32, fp8, int8, int4 or mixed (int4, recent tokens 16-bit).",
    )
    speculate: "Speculation | None" = _option(  # noqa: RUF009
        "auto",
        _check_speculate,
        "The method of speculative decoding: auto, ngram, mtp or hybrid. It changes no output. None, or none in a "
        "command, switches it off.",
        accepts="str | Speculation | None",
    )
    threads: int | None = _option(
        None,
        _check_threads,
        "CPU threads of each rank. By default, the physical cores that this process may use, divided among the ranks.",
    )
    device: str = _option("auto", _check_device, "Where to compute: cpu, cuda or cuda:N. auto is the CPU.")
    max_context: int | None = _option(
        None,
        _integer(1, optional=True),
        "The most tokens in a sequence, prompt and output together. By default, the model's limit.",
    )
    cache_tokens: int | None = _option(
        None,
        _check_cache_tokens,
        "The KV cache's capacity. By default, what half of the free memory holds. On the CPU, only the part in use is "
        "resident.",
    )
    step_tokens: int = _option(
        512, _integer(1, _MAX_COUNT), "The token budget of one step. Longer prompts take a chunked prefill."
    )
    max_sequences: int = _option(64, _integer(1, _MAX_COUNT), "The most sequences in one step. Others wait their turn.")
    prefix_cache: bool = _option(
        True, _check_flag, "Reuse the KV cache of earlier prompts that began alike. It changes no output."
    )
    cache_dir: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, _check_path, "Also keep the prefix cache in this folder, where it outlasts memory and a restart."
    )
    cache_dir_bytes: int = _option(16 << 30, _integer(1, 1 << 60), "The most that cache_dir holds.")
    lora: Mapping[str, str | os.PathLike[str]] | None = _option(
        None, _check_lora, "LoRA adapters in PEFT's format, by the names that requests choose them by."
    )
    chat_template: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, _check_path, "A Jinja file to use in the place of the model's chat template."
    )
    vision: bool = _option(True, _check_flag, "Load the model's vision tower, if it has one, so that it takes images.")
    mmproj: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, _check_path, "The file with a GGUF model's vision tower. By default, the one beside the model."
    )
    max_image_pixels: int | None = _option(
        None,
        _integer(1, optional=True),
        "Shrink images to at most so many pixels, which saves time and tokens. By default, as the model says.",
    )
    allowed_media_domains: list[str] | None = _option(  # noqa: RUF009
        None, _check_hosts, "Hosts from which images may be fetched by URL. By default, none."
    )
    revision: str | None = _option(
        None, _check_text, "A branch, tag or commit on the Hugging Face Hub. By default, main."
    )
    trust_remote_code: bool = _option(
        False, _check_flag, "Let a checkpoint of an unknown architecture run the Python code that comes with it."
    )
    tensor_parallel: int = _option(
        1,
        _integer(1, _MAX_COUNT),
        "Shard each layer over so many processes, called ranks. The engine starts them, unless torchrun has.",
    )
    expert_parallel: int = _option(
        1,
        _integer(1, _MAX_COUNT),
        "Spread whole experts over so many ranks, which are those of tensor or data parallelism.",
    )
    data_parallel: int = _option(
        1,
        _integer(1, _MAX_COUNT),
        "Run so many ranks, each with a batch and a cache of its own, and route requests to them.",
    )
    prefill_ranks: int = _option(
        0, _integer(0, _MAX_COUNT), "So many of the data-parallel ranks only compute long prompts, for the others."
    )
    redundant_experts: int = _option(
        0, _integer(0, _MAX_COUNT), "Further slots in each layer, for replicas of the busiest experts."
    )
    rebalance_tokens: int | None = _option(
        65536,
        _integer(1, optional=True),
        "After so many tokens, experts move if that evens out the ranks' load. None, or 0 in a command, is never.",
    )

    def __post_init__(self) -> None:
        from ..decoding import Speculation

        given: Any = self.speculate
        if isinstance(given, str):
            object.__setattr__(self, "speculate", Speculation(cast(Any, given)))
        for option in fields(self):
            option.metadata["check"](option.name, getattr(self, option.name))
        object.__setattr__(self, "lora", dict(self.lora) if self.lora else None)
        if self.cache_dir is None and self.cache_dir_bytes != EngineConfig.cache_dir_bytes:
            raise ValueError("cache_dir_bytes needs cache_dir")
        if self.cache_dir is not None and (not self.prefix_cache or self.is_divided):
            raise ValueError("cache_dir needs prefix_cache, and several ranks only as data_parallel")
        if not self.vision and (self.mmproj or self.max_image_pixels or self.allowed_media_domains):
            raise ValueError("mmproj, max_image_pixels and allowed_media_domains need vision")
        if self.threads is not None and self.device.startswith("cuda"):
            raise ValueError("threads is for the CPU, so it does not combine with a GPU")
        if self.data_parallel > 1 and (self.tensor_parallel > 1 or self.expert_parallel not in (1, self.data_parallel)):
            raise ValueError(
                "data_parallel does not combine with tensor_parallel, and expert_parallel must be 1 or equal to it"
            )
        if self.prefill_ranks and (
            self.prefill_ranks >= self.data_parallel or self.expert_parallel > 1 or not self.prefix_cache
        ):
            raise ValueError(
                "prefill_ranks must be less than data_parallel; it needs prefix_cache, and no expert_parallel"
            )
        if {self.tensor_parallel, self.expert_parallel} - {1, self.ranks}:
            raise ValueError(
                "tensor_parallel and expert_parallel divide the same ranks, so if both are above 1 they must be equal"
            )
        rebalancing_is_set = self.rebalance_tokens not in (None, EngineConfig.rebalance_tokens)
        if self.expert_parallel == 1 and (self.redundant_experts or rebalancing_is_set):
            raise ValueError("redundant_experts and rebalance_tokens need expert_parallel")

    @property
    def ranks(self) -> int:
        """The number of processes that share the model (the world size)."""
        return int(max(self.tensor_parallel, self.expert_parallel, self.data_parallel))

    @property
    def is_divided(self) -> bool:
        """Whether several ranks compute one batch."""
        return self.ranks > 1 and self.data_parallel == 1

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Builds the config from what a user passes, which may hold a `torch.device`."""
        for name in keywords:
            if name not in OPTIONS:
                close = difflib.get_close_matches(name, OPTIONS, n=1)
                advice = f"did you mean {close[0]!r}?" if close else f"the engine's options are {', '.join(OPTIONS)}"
                raise TypeError(f"unexpected keyword argument {name!r}; {advice}")
        values = dict(keywords)
        if "device" in values:
            values["device"] = str(values["device"])
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        """Returns the options as JSON values: paths become strings, and NumPy's integers become Python's."""
        text = json.dumps(asdict(self), default=lambda x: os.fspath(x) if isinstance(x, os.PathLike) else int(x))
        return dict(json.loads(text))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Rebuilds the config that `to_json` described."""
        from ..decoding import Speculation

        nested: dict[str, Any] = {"speculate": values["speculate"] and Speculation(**values["speculate"])}
        return cls(**values | nested)


class EngineOption(NamedTuple):
    """One field of `EngineConfig`, as an interface presents it."""

    annotation: Any
    default: Any
    help: str


OPTIONS = {
    option.name: EngineOption(
        annotation=option.metadata["accepts"] or option.type, default=option.default, help=option.metadata["help"]
    )
    for option in fields(EngineConfig)
}


def takes_engine_options(function: _Function) -> _Function:
    """Spells out a function's `**options` in its signature and its docstring, for `help` and `inspect`."""
    signature = inspect.signature(function)
    parameters = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    lines = [inspect.getdoc(function) or ""]
    for name, option in OPTIONS.items():
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.annotation
            )
        )
        lines.append(textwrap.fill(f"{name}: {option.help}", width=112, subsequent_indent="    "))
    function.__dict__["__signature__"] = signature.replace(parameters=parameters)
    function.__doc__ = "\n".join(lines)
    return function
