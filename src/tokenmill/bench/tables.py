"""Prints the benchmarks' reports as tables of text."""

from typing import Any


def machine_of(report: dict[str, Any]) -> str:
    threads = "" if report["threads"] is None else f", {report['threads']} threads"
    return f"{report['processor']} ({report['instruction_set']}{threads})"


def print_model(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {machine_of(report)}")
    rate = report["int8_operations_per_second"]
    int8 = f", and bytes multiply at {rate / 1e9:.0f} GOP/s" if rate else ""
    print(f"Memory reads at {report['read_bytes_per_second'] / 1e9:.1f} GB/s{int8}.")
    print(f"Medians of {report['rounds']} rounds.\n")
    row = "{:14}{:24}{:>10}{:>22}{:>10}{:>11}{:>7}".format
    print(row("workload", "engine", "tokens/s", "tokenmill is", "MB/token", "bandwidth", "int8"))
    for result in report["results"]:
        ratio = "" if result["engine"] == "tokenmill" else f"{result['tokenmill_ratio']:.2f}x"
        if "best_peer_ratio" in result:
            ratio = f"{result['best_peer_ratio']:.2f}x the best peer"
        read = result["bytes_per_token"]
        traffic = (f"{read / 1e6:.0f}", f"{result['bandwidth_share']:.0%}") if read else ("", "")
        engine = f"{result['engine']} {result['precision']}"
        int8 = f"{result['int8_share']:.0%}" if result["int8_share"] else ""
        print(row(result["workload"], engine, f"{result['tokens_per_second']:.1f}", ratio, *traffic, int8).rstrip())
    for workload, peak in report["peak_resident_bytes"].items():
        print(f"Peak memory of tokenmill in {workload}: {peak / 1e6:.0f} MB")
    for engine, perplexity in report.get("perplexity", {}).items():
        print(f"Perplexity of {engine}: {perplexity:.4f}")


def print_speculation(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {machine_of(report)}. Medians of {report['rounds']} rounds.\n")
    row = "{:9}{:>7}{:>15}{:>17}{:>8}{:>13}{:>13}".format
    print(
        row("workload", "tokens", "plain tokens/s", f"{report['method']} tokens/s", "ratio", "accepted", "same answer")
    )
    for result in report["results"]:
        speeds = (f"{result[key]:.1f}" for key in ("plain_tokens_per_second", "tokens_per_second"))
        accepted = "{accepted_tokens:.0f} of {drafted_tokens:.0f}".format(**result)
        same = "yes" if result["same_answer"] else "NO"
        print(row(result["workload"], result["tokens"], *speeds, f"{result['ratio']:.2f}x", accepted, same))


_OPS_ROW = "{:23}{:58}{:>10}{:>10}{:>14}{:>15}{:>8}{:>10}".format


def ops_line(row: dict[str, Any]) -> str:
    times = (f"{row[key]:.1f}" for key in ("microseconds", "microseconds_with_out"))
    by_memory = row["limit"] == "memory"
    rate = f"{row['gigabytes_per_second']:.1f} GB/s" if by_memory else f"{row['gigaoperations_per_second']:.0f} GOP/s"
    limit = ("", "") if row["tiny"] else (rate, f"{row['share_of_limit']:.0%} {row['limit']}")
    ratios = ("" if row[key] is None else f"{row[key]:.2f}x" for key in ("eager_ratio", "compiled_ratio"))
    return _OPS_ROW(row["name"], row["shape"], *times, *limit, *ratios).rstrip()


def print_ops_heading(limits: dict[str, Any], dtype: str, rounds: int, compiled: bool) -> None:
    print(machine_of(limits))
    print(
        "A copy moves {copy_gigabytes_per_second:.1f} GB/s, and torch's float32 matmul does "
        "{float32_gigaoperations_per_second:.0f} GOP/s.".format(**limits),
        f"{dtype}, medians of {rounds}.\n",
    )
    print(_OPS_ROW("operator", "shape", "µs", "with out", "rate", "of limit", "eager", "compiled" * compiled).rstrip())


def print_embedding(report: dict[str, Any]) -> None:
    print(f"{machine_of(report)}. Medians of {report['rounds']} rounds.")
    print(
        "{keys} keys of {dim} values; batches of {batch}, with about {distinct_keys} different keys.".format(**report)
    )
    print(f"Filling took {1e9 / report['insertions_per_second']:.0f} ns a key.")
    if ratio := report["peak_memory_ratio"]:
        print(f"Its memory peaked at {ratio:.2f}x that of the rows and their optimiser state.")
    print(f"\n{'table':28}{'ms a step':>10}{'tokenmill is':>14}")
    for result in report["results"]:
        print("{table:28}{milliseconds:10.2f}{tokenmill_ratio:13.2f}x".format(**result))


def print_pooling(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {machine_of(report)}. Medians of {report['rounds']} rounds.")
    print("Texts have {mean_tokens:.0f} tokens on average.".format(**report))
    print("tokenmill, {precision}: {texts_per_second:.1f} texts/s".format(**report))
    print("sentence-transformers, float32: {peer_texts_per_second:.1f} texts/s".format(**report))
    print(
        "tokenmill is {tokenmill_ratio:.2f}x, and the least cosine between them is {least_cosine:.5f}.".format(**report)
    )


def print_images(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {machine_of(report)}. Medians of {report['rounds']} rounds.")
    print(f"Time to the first token of a prompt with one picture, of {report['prompt_tokens']} tokens:")
    for name, seconds in report["seconds"].items():
        share = report["share_of_peers_time"].get(name)
        print(f"{name}: {seconds:.2f} s" + (f"; tokenmill takes {share:.2f} of that" if share else ""))


def print_replicas(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {machine_of(report)} for each rank. Medians of {report['rounds']} rounds.")
    lines = (
        "One rank serves {tokens_per_second:.0f} tokens/s, and two serve {two_ranks_ratio:.2f}x that.",
        "99th percentile between tokens: {p99_alone:.3f} s alone, and {p99_beside:.3f} s ({p99_ratio:.2f}x) while a",
        "long prompt is on another rank. The longest gap is {longest:.2f} s.",
        "A long prompt takes {computed_seconds:.2f} s, and {from_disk_seconds:.2f} s from disk ({disk_ratio:.0f}x).",
    )
    print("\n".join(lines).format(**report))


def print_serving(report: dict[str, Any]) -> None:
    cached = "" if report["mean_cached_tokens"] is None else f" ({report['mean_cached_tokens']:.0f} cached)"
    print("{model} at {url}: {requests} requests, {clients} at a time, in {seconds:.1f} s".format(**report))
    print(f"Mean tokens: {report['mean_prompt_tokens']:.0f} in{cached}, {report['mean_output_tokens']:.0f} out")
    print("{output_tokens_per_second:.1f} output tokens/s, {requests_per_second:.2f} requests/s\n".format(**report))
    print(f"{'ms':20}{'median':>10}{'p99':>10}")
    for label, key in (("to the first token", "seconds_to_first_token"), ("per later token", "seconds_per_token")):
        if spread := report[key]:
            print(f"{label:20}{spread['median'] * 1e3:10.1f}{spread['p99'] * 1e3:10.1f}")
