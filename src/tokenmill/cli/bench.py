"""`bench`."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from .options import (
    DEFAULT_MODEL,
    Device,
    DraftModel,
    DraftTokens,
    Json,
    Model,
    Quant,
    Speculate,
    Threads,
    speculation_of,
)

app = Typer(no_args_is_help=True, help="Measure speed.", rich_markup_mode=None)


def _machine(report: dict[str, Any]) -> str:
    threads = "" if report["threads"] is None else f", {report['threads']} threads"
    return f"{report['processor']} ({report['instruction_set']}{threads})"


def _print_table(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {_machine(report)}")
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


def _print_speculation(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {_machine(report)}. Medians of {report['rounds']} rounds.\n")
    row = "{:9}{:>7}{:>15}{:>17}{:>8}{:>13}{:>13}".format
    print(
        row("workload", "tokens", "plain tokens/s", f"{report['method']} tokens/s", "ratio", "accepted", "same answer")
    )
    for result in report["results"]:
        speeds = (f"{result[key]:.1f}" for key in ("plain_tokens_per_second", "tokens_per_second"))
        guesses = "{accepted_tokens:.0f} of {drafted_tokens:.0f}".format(**result)
        same = "yes" if result["same_answer"] else "NO"
        print(row(result["workload"], result["tokens"], *speeds, f"{result['ratio']:.2f}x", guesses, same))


@app.command("model")
def model_command(
    model: Model = DEFAULT_MODEL,
    quant: Quant = None,
    threads: Threads = None,
    device: Device = "auto",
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
    speculate: Speculate = None,
    draft_model: DraftModel = None,
    draft_tokens: DraftTokens = None,
    as_json: Json = False,
) -> None:
    """Time a model on four workloads, beside transformers and llama.cpp.

    With --speculate or --draft-model, time three real answers with guesses and without.
    """
    from ..bench import model as whole_model
    from ..bench import speculation

    if settings := speculation_of(speculate, draft_model, draft_tokens):
        if workload or transformers or llama_cpp or perplexity:
            raise ValueError("speculation is timed on its own tasks, so it takes no workload, peer or perplexity")
        report, show = speculation.measure(model, quant, threads, device, settings, rounds), _print_speculation
    else:
        peers = transformers, llama_cpp
        report = whole_model.measure(model, quant, threads, device, workload or [], rounds, *peers, perplexity)
        show = _print_table
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)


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
    device: Device = "auto",
    rounds: Annotated[int, Option(min=1, help="Timings of each form on each shape.")] = 5,
    compiled: Annotated[bool, Option("--compile", help="Also time torch.compile; it needs a C++ compiler.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Time the operators, beside this machine's limits and the best plain PyTorch form."""
    import torch

    from ..bench.machine import describe_limits
    from ..bench.operators.measure import mean_ratio, measure
    from ..engine.options import check_device
    from ..engine.placement import find_device

    if as_csv and as_json:
        raise ValueError("choose --csv or --json, not both")
    where = find_device(check_device(device, threads))
    rows, done = measure(name, getattr(torch, dtype), rounds, compiled, where), []
    limits = describe_limits(where, threads)
    if as_json:
        done = list(rows)
        print(json.dumps(limits | {"dtype": dtype, "results": done, "mean_eager_ratio": mean_ratio(done)}, indent=2))
    elif as_csv:
        done = list(rows)
        csv.writer(sys.stdout, lineterminator="\n").writerows([done[0], *(row.values() for row in done)])
    else:
        print(_machine(limits))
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


@app.command("embedding")
def embedding_command(
    keys: Annotated[int, Option(min=1, help="In the table.")] = 1_000_000,
    dim: Annotated[int, Option(min=1, help="Values in a row.")] = 64,
    batch: Annotated[int, Option(min=1, help="Keys in a lookup.")] = 65536,
    zipf: Annotated[float, Option(min=0, help="The exponent of the keys' popularity. 0 is uniform.")] = 1.0,
    threads: Annotated[int | None, Option(min=1, help="By default, the usable physical cores.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timings of each table.")] = 9,
    peers: Annotated[bool, Option(help="Compare with nn.Embedding, and with FBGEMM if it is installed.")] = True,
    as_json: Json = False,
) -> None:
    """Time a hash embedding's lookup, backward pass and Adam step."""
    from ..bench.embedding import measure

    report = measure(keys, dim, batch, zipf, threads, rounds, peers)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print(f"{_machine(report)}. Medians of {rounds} rounds.")
    print(f"{keys} keys of {dim} values; batches of {batch}, with about {report['distinct_keys']} different keys.")
    print(f"Filling took {1e9 / report['insertions_per_second']:.0f} ns a key.")
    if ratio := report["peak_memory_ratio"]:
        print(f"Its memory peaked at {ratio:.2f}x that of the rows and their optimiser state.")
    print(f"\n{'table':28}{'ms a step':>10}{'tokenmill is':>14}")
    for result in report["results"]:
        print("{table:28}{milliseconds:10.2f}{tokenmill_ratio:13.2f}x".format(**result))


def _print_serving(report: dict[str, Any]) -> None:
    cached = "" if report["mean_cached_tokens"] is None else f" ({report['mean_cached_tokens']:.0f} cached)"
    print("{model} at {url}: {requests} requests, {clients} at a time, in {seconds:.1f} s".format(**report))
    print(f"Mean tokens: {report['mean_prompt_tokens']:.0f} in{cached}, {report['mean_output_tokens']:.0f} out")
    print("{output_tokens_per_second:.1f} output tokens/s, {requests_per_second:.2f} requests/s\n".format(**report))
    print(f"{'ms':20}{'median':>10}{'p99':>10}")
    for label, key in (("to the first token", "seconds_to_first_token"), ("per later token", "seconds_per_token")):
        if spread := report[key]:
            print(f"{label:20}{spread['median'] * 1e3:10.1f}{spread['p99'] * 1e3:10.1f}")


@app.command("serve")
def serve_command(
    url: Annotated[str, Option(help="The API's base. With no path, /v1 is meant.")] = "http://127.0.0.1:8000/v1",
    model: Annotated[str | None, Option(help="By default, the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(help="Sent as a bearer token.")] = None,
    clients: Annotated[int, Option(min=1, max=1024, help="Requests in progress at once.")] = 16,
    requests: Annotated[int | None, Option(min=1, help="In all. By default, four for each client.")] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Random words in a prompt, of about a token each.")] = 128,
    shared_prefix: Annotated[int, Option(min=0, help="How many of them are the same in every prompt.")] = 0,
    max_tokens: Annotated[int, Option(min=1, help="Tokens to generate for each request.")] = 128,
    ignore_eos: Annotated[bool, Option(help="Send ignore_eos, an extension that keeps outputs at full length.")] = True,
    as_json: Json = False,
) -> None:
    """Time streamed completions from any OpenAI-compatible server."""
    from ..bench.serve import Load, measure

    load = Load(clients, requests or 4 * clients, prompt_tokens, shared_prefix, max_tokens, ignore_eos)
    report = measure(url, model, api_key, load)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_serving(report)
