"""The command `info`, which describes this machine and the kernels that it runs."""

import json
from importlib.metadata import version
from typing import Annotated, Any

from typer import Option

from .. import __version__
from ..host import available_memory, processor_name, usable_cores
from .options import Json, OptionValues, engine_options, load_model, with_option_groups

_ENGINE_OPTIONS = engine_options()


@with_option_groups(engine=_ENGINE_OPTIONS)
def info(
    *,
    model: Annotated[
        str | None, Option("--model", "-m", help="Also load this model, and list the kernels of its decode step.")
    ] = None,
    engine: OptionValues,
    as_json: Json = False,
) -> None:
    """Show the processor, the instruction set, the threads and the kernels chosen."""
    from ..kernels.cpu.jit.cache import cache_folder
    from ..kernels.cpu.matmul.tiles import byte_tile, float_tile
    from ..runtime import settings
    from ..runtime.binding import binding_for, describe
    from ..runtime.isa import runnable_targets

    for option in _ENGINE_OPTIONS:
        if model is None and engine[option.name] != option.default:
            raise ValueError(f"--{option.name.replace('_', '-')} needs --model")
    target = settings().target
    byte_rows, byte_panels = byte_tile(target)
    float_rows, float_panels = float_tile(target)
    facts: dict[str, Any] = {
        "versions": ", ".join(
            [f"tokenmill {__version__}", *(f"{name} {version(name)}" for name in ("torch", "numba"))]
        ),
        "processor": processor_name(),
        "instruction set": target.name,
        "also runs": [name for name in runnable_targets() if name != target.name],
        "threads": usable_cores(),
        "placement": describe(binding_for(usable_cores())),
        "free memory": f"{available_memory() / 1e9:.1f} GB",
        "quantised product": f"{target.byte_dot} byte dot product, tiles of {byte_rows} x {16 * byte_panels}",
        "float product": f"{32 * target.lanes}-bit vectors, tiles of {float_rows} x {16 * float_panels}",
        "kernel cache": str(cache_folder() or "none"),
    }
    if model is not None:
        loaded = load_model(model, engine)
        facts |= {
            "threads": loaded.threads,
            "placement": describe(binding_for(loaded.threads)),
            "device": str(loaded.device),
            "weights": f"{loaded.weight_bytes / 1e6:.0f} MB",
            "cache per token": f"{loaded.cache_bytes_per_token / 1e3:.1f} kB",
            "context": loaded.context,
            "speculation": loaded.speculation or "none",
            "decode step": [f"{count:3} x {kernel}" for kernel, count in loaded.kernels.items()],
        }
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        for index, line in enumerate(value if isinstance(value, list) else [value]):
            print(f"{'' if index else name:19}{line}")
