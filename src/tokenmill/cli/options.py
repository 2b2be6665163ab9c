"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from .. import Speculation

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
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def speculation_of(method: Any, model: str | None, tokens: int | None) -> "Speculation | None":
    from .. import Speculation

    if method is None and model is None:
        if tokens is not None:
            raise ValueError("--draft-tokens needs --speculate or --draft-model")
        return None
    return Speculation(method or "model", model=model, max_tokens=Speculation.max_tokens if tokens is None else tokens)
