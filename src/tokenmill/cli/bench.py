"""`bench`."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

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
        Path | None, Option(help="A folder with llama.cpp in build/bin, and (unless --model is one) the GGUF files.")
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


_OPS_ROW = "{:23}{:58}{:>10}{:>10}{:>14}{:>15}{:>8}{:>10}".format


def _ops_line(row: dict[str, Any]) -> str:
    times = (f"{row[key]:.1f}" for key in ("microseconds", "microseconds_with_out"))
    by_memory = row["limit"] == "memory"
    rate = f"{row['gigabytes_per_second']:.1f} GB/s" if by_memory else f"{row['gigaoperations_per_second']:.0f} GOP/s"
    limit = ("", "") if row["tiny"] else (rate, f"{row['share_of_limit']:.0%} {row['limit']}")
    ratios = ("" if row[key] is None else f"{row[key]:.2f}x" for key in ("eager_ratio", "compiled_ratio"))
    return _OPS_ROW(row["name"], row["shape"], *times, *limit, *ratios).rstrip()


@app.command("ops")
def ops_command(
    name: Annotated[str | None, Argument(help="A benchmark's name, or the start of several; by default, all.")] = None,
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], Option(help="Of the floats.")] = "bfloat16",
    threads: Threads = None,
    rounds: Annotated[int, Option(min=1, help="Timings of each form on each shape.")] = 5,
    compiled: Annotated[bool, Option("--compile", help="Also time torch.compile; it needs a C++ compiler.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Time the operators, beside this machine's limits and the best plain PyTorch form."""
    import torch

    from ..bench.machine import describe_limits
    from ..bench.operators.measure import mean_ratio, measure

    if as_csv and as_json:
        raise ValueError("choose --csv or --json, not both")
    rows, done = measure(name, getattr(torch, dtype), rounds, compiled), []
    limits = describe_limits(threads)
    if as_json:
        done = list(rows)
        print(json.dumps(limits | {"dtype": dtype, "results": done, "mean_eager_ratio": mean_ratio(done)}, indent=2))
    elif as_csv:
        done = list(rows)
        csv.writer(sys.stdout, lineterminator="\n").writerows([done[0], *(row.values() for row in done)])
    else:
        print("{processor} ({instruction_set}, {threads} threads)".format(**limits))
        print(
            "A copy moves {copy_gigabytes_per_second:.1f} GB/s, and torch's float32 product does "
            "{float32_gigaoperations_per_second:.0f} GOP/s.".format(**limits),
            f"{dtype}, medians of {rounds}.\n",
        )
        print(
            _OPS_ROW("operator", "shape", "µs", "with out", "rate", "of limit", "eager", "compiled" * compiled).rstrip()
        )
        for row in rows:
            print(_ops_line(row), flush=True)
            done.append(row)
        if mean := mean_ratio(done):
            print(f"\nWithout the plain float products, the geometric mean is {mean:.2f}x eager PyTorch.")
