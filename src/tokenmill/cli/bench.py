"""The commands under `bench`."""

import csv
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from ..bench import tables
from .options import DEFAULT_MODEL, Json, Model, OptionValues, engine_config, engine_options, with_option_groups

app = Typer(no_args_is_help=True, help="Measure speed.", rich_markup_mode=None)


def _show(report: dict[str, Any], as_json: bool, as_table: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        as_table(report)


@app.command("model")
@with_option_groups(engine=engine_options("quant", "kv_cache", "threads", "device", "speculate", "lora"))
def model_command(
    *,
    model: Model = DEFAULT_MODEL,
    engine: OptionValues,
    workload: Annotated[
        list[str] | None,
        Option(
            help="prefill, decode, batch, deep or shared; prefill=8192 sets the prompt. May be repeated. "
            "By default, the first four."
        ),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Runs of each engine on each workload.")] = 3,
    transformers: Annotated[
        bool | None, Option(help="Compare with transformers; by default, if it is installed.")
    ] = None,
    ctranslate2: Annotated[bool, Option("--ctranslate2", help="Compare with CTranslate2's int8.")] = False,
    llama_cpp: Annotated[
        list[Path] | None,
        Option(
            help="A folder with llama.cpp or a fork of it in build/bin. May be repeated. "
            "Unless --model is a GGUF file, the first also holds those."
        ),
    ] = None,
    flash_attention: Annotated[
        bool | None,
        Option(help="That setting of those peers. By default each round tries both, and counts the faster."),
    ] = None,
    repack: Annotated[bool | None, Option(help="Likewise for ik_llama.cpp's run-time repacking.")] = None,
    perplexity: Annotated[bool, Option("--perplexity", help="Also measure each engine's perplexity.")] = False,
    as_json: Json = False,
) -> None:
    """Time a model on four workloads, beside other engines.

    With --speculate or --draft-model, time real answers with speculative decoding and without. Otherwise it is off.
    With --lora, also time the model with each adapter.
    """
    from ..bench import model as whole_model
    from ..bench import speculation
    from ..bench.llama_cpp import Switches

    config = engine_config(engine)
    switches = Switches(flash_attention=flash_attention, repack=repack)
    if config.speculate and any(engine[name] is not None for name in ("speculate", "draft_model", "draft_tokens")):
        if workload or config.lora or transformers or ctranslate2 or llama_cpp or perplexity or switches != Switches():
            raise ValueError(
                "speculation is timed on its own tasks, so it takes no workload, adapter, peer or perplexity"
            )
        _show(speculation.measure(model, config, rounds), as_json, tables.print_speculation)
    else:
        peers = whole_model.Peers(
            transformers=transformers, ctranslate2=ctranslate2, llama_cpp=llama_cpp or (), switches=switches
        )
        report = whole_model.measure(model, config, workload or [], rounds, peers, perplexity)
        _show(report, as_json, tables.print_model)


@app.command("chart")
def chart_command(
    reports: Annotated[list[Path], Argument(help="Files of what `bench model --json` printed.")],
    out: Annotated[Path, Option(help="The picture: an SVG, PNG or PDF file.")],
) -> None:
    """Draw the speeds in some reports. It needs matplotlib."""
    from ..bench.chart import draw

    draw(reports, out)


@app.command("ops")
@with_option_groups(engine=engine_options("threads", "device"))
def ops_command(
    name: Annotated[str | None, Argument(help="A benchmark's name, or the start of several; by default, all.")] = None,
    *,
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], Option(help="Of the floats.")] = "bfloat16",
    engine: OptionValues,
    rounds: Annotated[int, Option(min=1, help="Timings of each form on each shape.")] = 5,
    compiled: Annotated[bool, Option("--compile", help="Also time torch.compile; it needs a C++ compiler.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Time the operators, beside this machine's limits and the best plain PyTorch form."""
    import torch

    from ..bench.machine import describe_roofline
    from ..bench.operators.measure import mean_ratio, measure
    from ..engine.placement import find_device

    if as_csv and as_json:
        raise ValueError("choose --csv or --json, not both")
    config = engine_config(engine)
    device = find_device(config.device)
    failures = []

    def report(failure: str) -> None:
        failures.append(failure)
        print(failure, file=sys.stderr)

    rows = measure(name, getattr(torch, dtype), rounds, compiled, device, report)
    done = []
    roofline = describe_roofline(device, config.threads)
    if as_json:
        done = list(rows)
        print(json.dumps(roofline | {"dtype": dtype, "results": done, "mean_eager_ratio": mean_ratio(done)}, indent=2))
    elif as_csv:
        done = list(rows)
        csv.writer(sys.stdout, lineterminator="\n").writerows([*done[:1], *(row.values() for row in done)])
    else:
        tables.print_ops_heading(roofline, dtype, rounds, compiled)
        for row in rows:
            print(tables.ops_line(row), flush=True)
            done.append(row)
        if mean := mean_ratio(done):
            print(f"\nWithout the plain float matmuls, the geometric mean is {mean:.2f}x eager PyTorch.")
    if failures:
        sys.exit(f"Error: {len(failures)} of {len(failures) + len(done)} rows failed")


@app.command("embedding")
@with_option_groups(engine=engine_options("threads"))
def embedding_command(
    *,
    keys: Annotated[int, Option(min=1, help="In the table.")] = 1_000_000,
    dim: Annotated[int, Option(min=1, help="Values in a row.")] = 64,
    batch: Annotated[int, Option(min=1, help="Keys in a lookup.")] = 65536,
    zipf: Annotated[float, Option(min=0, help="The exponent of the keys' popularity. 0 is uniform.")] = 1.0,
    engine: OptionValues,
    rounds: Annotated[int, Option(min=1, help="Timings of each table.")] = 9,
    peers: Annotated[bool, Option(help="Compare with nn.Embedding, and with FBGEMM if it is installed.")] = True,
    as_json: Json = False,
) -> None:
    """Time a hash embedding's lookup, backward pass and Adam step."""
    from ..bench.embedding import measure

    threads = engine_config(engine).threads
    _show(measure(keys, dim, batch, zipf, threads, rounds, peers), as_json, tables.print_embedding)


@app.command("pooling")
@with_option_groups(engine=engine_options("quant", "threads"))
def pooling_command(
    *,
    model: Model = "sentence-transformers/all-MiniLM-L12-v2",
    engine: OptionValues,
    texts: Annotated[int, Option(min=1, help="In a round.")] = 256,
    rounds: Annotated[int, Option(min=1, help="Runs of each engine.")] = 5,
    as_json: Json = False,
) -> None:
    """Time an embedding model on texts of mixed length, beside sentence-transformers."""
    from ..bench.pooling import measure

    _show(measure(model, engine_config(engine), texts, rounds), as_json, tables.print_pooling)


@app.command("images")
@with_option_groups(engine=engine_options("quant", "threads"))
def images_command(
    *,
    model: Model = "HuggingFaceTB/SmolVLM-256M-Instruct",
    engine: OptionValues,
    llama_cpp: Annotated[
        Path | None, Option(help="A folder with llama.cpp's build, and the model's F16 files.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Runs of each engine.")] = 3,
    as_json: Json = False,
) -> None:
    """Time the first token after a picture, beside transformers and llama.cpp."""
    from ..bench.images import measure

    _show(measure(model, engine_config(engine), llama_cpp, rounds), as_json, tables.print_images)


@app.command("replicas")
@with_option_groups(engine=engine_options("quant", "threads"))
def replicas_command(
    *,
    model: Model = DEFAULT_MODEL,
    engine: OptionValues,
    rounds: Annotated[int, Option(min=1, help="Runs of each workload.")] = 3,
    as_json: Json = False,
) -> None:
    """Time two data-parallel ranks, a rank for prompts, and a prefix from disk. A rank has one thread by default."""
    from ..bench.replicas import measure

    config = engine_config({**engine, "threads": engine["threads"] or 1})
    _show(measure(model, config, rounds), as_json, tables.print_replicas)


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

    load = Load(
        clients=clients,
        requests=requests or 4 * clients,
        prompt_tokens=prompt_tokens,
        shared_prefix=shared_prefix,
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
    )
    _show(measure(url, model, api_key, load), as_json, tables.print_serving)
