"""Options that several commands share."""

import inspect
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from .. import LLM, Speculation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, Option(help="A Hugging Face Hub name, a folder, or a GGUF file.")]
Quant = Annotated[str | None, Option(help="q8_0, q4_0 or w8a8. By default, the checkpoint's precision.")]
KVCache = Annotated[str, Option(help="auto (16-bit), f16, bf16, f32, int8, int4 or mixed.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N. auto is the CPU.")]
Threads = Annotated[int | None, Option(help="By default, the physical cores that this process may use.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Let a checkpoint run its own Python code.")]
Speculate = Annotated[str | None, Option(help="Guess tokens ahead, by ngram, mtp or hybrid. It changes no output.")]
DraftModel = Annotated[str | None, Option(help="Guess them with this smaller model.")]
DraftTokens = Annotated[int | None, Option(help="The most guesses for a sequence in one step.")]
TensorParallel = Annotated[int, Option(help="Cut each layer over so many processes.")]
ExpertParallel = Annotated[int, Option(help="Spread whole experts over so many processes.")]
RedundantExperts = Annotated[int, Option(help="Further slots in each layer, for copies of the busiest experts.")]
RebalanceTokens = Annotated[
    int | None, Option(help="Tokens between rebalancings of experts; by default 65536. 0 is never.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def load_model(options: dict[str, Any]) -> "LLM":
    """A command's options are spelt as in Python, so those that `LLM` takes go to it by name."""
    from .. import LLM

    given = {name: options[name] for name in options.keys() & inspect.signature(LLM).parameters}
    given["speculate"] = speculation_of(options["speculate"], options["draft_model"], options["draft_tokens"])
    if (period := given.pop("rebalance_tokens")) is not None:
        given["rebalance_tokens"] = period or None
    return LLM(**given, progress=True)


def only_follows(options: dict[str, Any]) -> bool:
    """Under torchrun, all ranks but the first take no prompt and no port."""
    from ..parallel import is_follower

    return is_follower(max(options["tensor_parallel"], options["expert_parallel"]))


def speculation_of(method: Any, model: str | None, tokens: int | None) -> "Speculation | None":
    from .. import Speculation

    if method is None and model is None:
        if tokens is not None:
            raise ValueError("--draft-tokens needs --speculate or --draft-model")
        return None
    return Speculation(method or "model", model=model, max_tokens=Speculation.max_tokens if tokens is None else tokens)
