"""The command line, and what a fresh process imports and holds."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tokenmill import SamplingParams

from ..forked import forked_python
from .tiny import SMOL, edit_json, write_model

ROOT = Path(__file__).parents[2]


def python(*arguments, stdin="", **options):
    if arguments[:2] == ("-m", "tokenmill") and not options:
        return forked_python(*arguments, stdin=stdin)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600, **options)


def run(*arguments, stdin="", **options):
    done = python("-m", "tokenmill", *arguments, stdin=stdin, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(flag):
    done = python("-X", "importtime", "-m", "tokenmill", flag)
    assert "tokenmill" in done.stdout
    assert not re.search(r"\| +(torch|numba|numpy|llvmlite)$", done.stderr, re.MULTILINE)


def test_generate_reports_accepted_draft_tokens(tiny):
    options = "generate", "abc", "--model", tiny, "--temperature", 0, "--max-tokens", 99, "--frequency-penalty", -2
    plain, drafted = run(*options, "--speculate", "none"), run(*options)
    assert drafted.stdout == plain.stdout == run(*options, "--draft-model", tiny, "--draft-tokens", 3).stdout
    assert re.search(r"\d\d of \d+ draft tokens accepted", drafted.stderr)
    assert "draft" not in plain.stderr


def test_bench_of_speculation(folder):
    edit_json(folder / "config.json", max_position_embeddings=2048)
    report = json.loads(run("bench", "model", "--model", folder, "--speculate", "auto", "--rounds", 1, "--json").stdout)
    assert [(row["workload"], row["same_answer"]) for row in report["results"]] == [
        ("copy", True),
        ("edit", True),
        ("prose", True),
        ("batch", True),
    ]


def test_generate_prints_text_to_stdout_and_speed_to_stderr(tiny, llm):
    params, options = (
        SamplingParams(max_tokens=9, seed=5, top_k=20),
        ("--model", tiny, "--max-tokens", 9, "--seed", 5, "--top-k", 20),
    )
    done = run("generate", "hello", *options)
    assert done.stdout == llm.chat([{"role": "user", "content": "hello"}], params)[0].text + "\n"
    assert re.search(r"Loading.*output: 9 tokens at", done.stderr, re.DOTALL)
    assert run("generate", "--raw", *options, stdin="hello").stdout == llm.generate("hello", params)[0].text + "\n"


def test_chat_remembers_until_cleared():
    lines = "My name is Ada.\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nnever read\n"
    done = run("chat", "--model", SMOL, "--quant", "q8_0", "--temperature", 0, "--max-tokens", 12, stdin=lines)
    first, second, third = map(int, re.findall(r"prompt: (\d+)", done.stderr))
    assert second > first + 12 > third


def test_info_lists_the_kernels(tiny):
    facts = json.loads(run("info", "--model", tiny, "--quant", "q4_0", "--threads", 1, "--json").stdout)
    assert facts["threads"] == 1
    assert facts["instruction set"]
    assert any("multiply(format=q4_0" in line for line in facts["decode step"])


@pytest.mark.exhaustive
def test_bench_reports_every_workload_beside_transformers(tmp_path):
    model = write_model(tmp_path, max_position_embeddings=8192)
    report = json.loads(run("bench", "model", "--model", model, "--rounds", 1, "--perplexity", "--json").stdout)
    rows = [(result["workload"], result["engine"]) for result in report["results"]]
    assert rows == [
        (name, engine) for name in ("prefill", "decode", "batch", "deep") for engine in ("tokenmill", "transformers")
    ]
    ours, theirs = report["perplexity"].values()
    assert ours == pytest.approx(theirs, rel=1e-3)
    table = run("bench", "model", "--model", model, "--workload", "decode", "--no-transformers").stdout
    assert re.search(r"decode +tokenmill unquantised +[\d.]+ +\d+ +\d+%", table)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "hi", "--model", "./no/such/folder"], "no folder"),
        (["generate", "hi", "--model", "{model}", "--quant", "q3"], "quant must be"),
        (["generate", "hi", "--model", "{model}", "--top-p", "7"], "top_p must be"),
        (["generate", "word " * 400, "--model", "{model}"], "prompt is too long"),
        (["generate", "--model", "{model}"], "give a prompt"),
        (["generate", "hi", "--max-tokens", "many"], "--max-tokens"),
        (["bench", "model", "--model", "{model}", "--llama-cpp", "{model}"], "llama-bench is missing"),
        (["bench", "model", "--model", "{model}"], "deep does not fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_message_and_no_traceback(tiny, arguments, message):
    done = python("-m", "tokenmill", *(argument.format(model=tiny) for argument in arguments))
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert "Traceback" not in done.stderr
    assert re.fullmatch(f"Error: .*{message}.*", done.stderr.splitlines()[-1])


def test_a_model_that_cannot_be_fetched_gets_one_message():
    done = python(
        "-m", "tokenmill", "generate", "hi", "--model", "nobody/nothing", env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert re.fullmatch(r"Error: nobody/nothing is not a folder, and could not be fetched.*\n", done.stderr)


def test_a_model_without_a_template_continues_the_text(folder, llm):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    expected = llm.generate("hello", SamplingParams(max_tokens=5, seed=5))[0].text
    assert run("generate", "hello", "--model", folder, "--max-tokens", 5, "--seed", 5).stdout == expected + "\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_warm_start_needs_no_compiler_and_holds_the_weights_once():
    script = f"""
import sys
from tokenmill import LLM, SamplingParams
def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
before = resident()
llm = LLM({SMOL!r}, quant="q8_0")
llm.generate("Once", SamplingParams(max_tokens=20))
print(before, resident(), llm._loaded.weight_bytes, *{{"numba", "transformers", "torch._dynamo"}} & set(sys.modules))
"""
    python("-c", script)
    before, after, weights = map(int, python("-c", script).stdout.split())
    assert after < weights + 600e6
    assert after - before < weights + 200e6  # the checkpoint's own 269 MB would not fit here


def test_the_wheel_runs_outside_the_checkout_without_a_compiler(tiny, tmp_path):
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/tokenmill/py.typed").exists()
    bare = {"PATH": "", "PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path)}
    assert python("-c", "import tokenmill; print(tokenmill.__file__)", env=bare, cwd=tmp_path).stdout.startswith(
        str(tmp_path)
    )
    done = run("generate", "hi", "--model", tiny, "--max-tokens", 3, "--ignore-eos", env=bare, cwd=tmp_path)
    assert re.search("Compiling kernels.*output: 3 tokens", done.stderr, re.DOTALL)


def test_a_child_forked_while_its_parent_generates_can_load_a_model(tiny):
    script = f"""
import os, signal, threading, torch
from tokenmill import LLM, SamplingParams
params = SamplingParams(max_tokens=4, temperature=0, regex="[a-z]+", prompt_logprobs=True)
done = threading.Event()

def answer(llm):
    return llm.generate("one" + " " * 900, params)[0].token_ids

def load():
    torch.ones(1 << 20).sum()  # starts torch's pool of threads, as a large model would
    return LLM({str(tiny)!r}, threads=2)

def churn():
    while not done.is_set():
        answer(llm)

torch.set_num_threads(2)
llm = load()
expected = answer(llm)
threading.Thread(target=churn).start()
for _ in range(3):
    if os.fork() == 0:
        signal.alarm(120)
        os._exit(answer(load()) != expected)
    print(os.wait()[1])
done.set()
"""
    done = python("-c", script)
    assert (done.returncode, done.stdout.split()) == (0, ["0"] * 3), done.stderr
