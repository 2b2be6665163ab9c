"""Options that several commands share."""

from typing import Annotated

from typer import Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, Option(help="A Hugging Face Hub name, a folder, or a GGUF file.")]
Quant = Annotated[str | None, Option(help="q8_0, q4_0 or w8a8. By default, the checkpoint's precision.")]
KVCache = Annotated[str, Option(help="auto (16-bit), f16, bf16, f32, int8, int4 or mixed.")]
Threads = Annotated[int | None, Option(help="By default, the physical cores that this process may use.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Let a checkpoint run its own Python code.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
