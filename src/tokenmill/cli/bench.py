"""`bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from .options import DEFAULT_MODEL, Json, Model, Quant, Threads

app = Typer(no_args_is_help=True, help="Measure speed.", rich_markup_mode=None)


def _print_table(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {report['processor']} ({report['instruction_set']}, {report['threads']} threads)")
    print(f"Memory reads at {report['read_bytes_per_second'] / 1e9:.1f} GB/s. Medians of {report['rounds']} rounds.\n")
    row = "{:9}{:24}{:>10}{:>14}{:>10}{:>11}".format
    print(row("workload", "engine", "tokens/s", "tokenmill is", "MB/token", "bandwidth"))
    for result in report["results"]:
        ratio = "" if result["engine"] == "tokenmill" else f"{result['tokenmill_ratio']:.2f}x"
        read = result["bytes_per_token"]
        traffic = (f"{read / 1e6:.0f}", f"{result['bandwidth_share']:.0%}") if read else ("", "")
        engine = f"{result['engine']} {result['precision']}"
        print(row(result["workload"], engine, f"{result['tokens_per_second']:.1f}", ratio, *traffic).rstrip())
    for engine, perplexity in report.get("perplexity", {}).items():
        print(f"Perplexity of {engine}: {perplexity:.4f}")


@app.command("model")
def model_command(
    model: Model = DEFAULT_MODEL,
    quant: Quant = None,
    threads: Threads = None,
    workload: Annotated[
        list[str] | None, Option(help="prefill, decode, batch or deep. May be repeated; by default, all.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Runs of each engine on each workload.")] = 3,
    transformers: Annotated[
        bool | None, Option(help="Compare with transformers; by default, if it is installed.")
    ] = None,
    llama_cpp: Annotated[
        Path | None, Option(help="A folder with llama.cpp in build/bin, and MODEL-Q8_0.gguf and its like.")
    ] = None,
    perplexity: Annotated[bool, Option("--perplexity", help="Also measure each engine's perplexity.")] = False,
    as_json: Json = False,
) -> None:
    """Time a model on four workloads, beside transformers and llama.cpp."""
    from ..bench.model import measure

    report = measure(model, quant, threads, workload or [], rounds, transformers, llama_cpp, perplexity)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_table(report)
