"""The command `quantize`. Its report goes to stdout, and progress to stderr."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..files import read_text
from .options import DEFAULT_MODEL, Json, Model, OptionValues, engine_config, engine_options, with_option_groups


@with_option_groups(engine=engine_options("threads"))
def quantize(
    output: Annotated[Path, Argument(help="A new or empty folder, or a new file whose name ends in .gguf.")],
    *,
    model: Model = DEFAULT_MODEL,
    quant: Annotated[str | None, Option(help="q8_0, q6_k, q5_k, q4_k, q4_0 or w8a8.")] = None,
    experts: Annotated[
        str | None, Option(help="Another format for routed experts: one of those, w4a8 or w4afp8.")
    ] = None,
    calibration: Annotated[
        Path | None,
        Option(help="A file of text like what the model will see. Without it, weights are plainly rounded."),
    ] = None,
    calibration_tokens: Annotated[int | None, Option(help="How much of it to use. By default, 16384.")] = None,
    evaluation: Annotated[
        Path | None, Option(help="A file of text to measure the loss on. By default, Python's language reference.")
    ] = None,
    engine: OptionValues,
    as_json: Json = False,
) -> None:
    """Write a quantised checkpoint or a GGUF file, and report what it loses."""
    import torch

    from .. import quantize as quantizer
    from .. import runtime
    from ..bench.model import reference_text
    from ..host import usable_cores

    threads = engine_config(engine).threads
    samples = read_text(calibration.expanduser()) if calibration else None
    recipe = quantizer.Recipe(quant=quant, experts=experts, calibration=samples, calibration_tokens=calibration_tokens)
    text = read_text(evaluation.expanduser()) if evaluation else reference_text()
    for ending in (signal.SIGTERM, signal.SIGHUP):  # as an exception, which removes the unfinished folder
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    torch.set_num_threads(threads or usable_cores())
    with runtime.configured(fixed_threads=torch.get_num_threads()):
        outcome = quantizer.quantize(model, output, recipe, text, progress=True)

    quality = outcome.quality
    if as_json:
        print(json.dumps(outcome._asdict() | {"quality": quality._asdict()}, indent=2))
        return
    rise = quality.perplexity / quality.original_perplexity - 1
    print(f"Wrote {output}: {outcome.bytes / 1e6:.1f} MB, from {outcome.original_bytes / 1e6:.1f} MB")
    print(f"On {quality.tokens} tokens of {evaluation or 'the Python language reference'}:")
    print(f"  perplexity       {quality.perplexity:.3f}, from {quality.original_perplexity:.3f} ({rise:+.1%})")
    print(f"  KL divergence    {quality.divergence:.4f} nats a token")
    print(f"  same best token  {quality.agreement:.1%}")
