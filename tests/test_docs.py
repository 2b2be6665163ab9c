"""Every example in the manual runs, every command in it parses, and every link leads somewhere."""

import json
import re
import runpy
import shlex
import sys

import pytest
import typer

from tokenmill import LLM, SamplingParams
from tokenmill.cli import app

from .docs import PAGES, ROOT, blocks_of, text_of
from .forked import forked_python


def _examples():
    for page in PAGES:
        for number, code in enumerate(blocks_of(page, "python")):
            if "127.0.0.1:8000" not in code:  # that needs a server, which tests/server/test_docs.py gives it
                marks = pytest.mark.exhaustive if "360M" in code else ()
                yield pytest.param(code, id=f"{page}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(_examples()))
def test_the_example_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    done = forked_python("example.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_an_example_that_fails_is_noticed(tmp_path):
    (tmp_path / "example.py").write_text("import sys; print('tokenmill' in sys.modules); raise KeyError(input())")
    done = forked_python("example.py", stdin="why", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "False\n")
    assert "KeyError: 'why'" in done.stderr


def _commands():
    for page in PAGES:
        for block in blocks_of(page, "sh"):
            yield from re.findall(r"(?:^ *|-m )tokenmill ([^>\n]*)", block.replace("\\\n", " "), re.MULTILINE)


@pytest.mark.parametrize("line", list(_commands()), ids=lambda line: line[:40])
def test_the_command_has_these_options(line):
    command, words = typer.main.get_command(app), shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert not command.make_context("tokenmill", words).args  # it raises on what it does not take


def _anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in _anchors(target), f"{file}#{anchor}"


def test_the_random_checkpoint_generates(tmp_path, monkeypatch):
    example = runpy.run_path(str(ROOT / "examples" / "random_llama.py"))
    example["SHAPES"].update(hidden_size=64, intermediate_size=96, num_attention_heads=2, num_key_value_heads=1)
    monkeypatch.setattr(sys, "argv", ["random_llama.py", str(tmp_path), "--layers", "1"])
    example["main"]()
    assert json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"] == 1
    [out] = LLM(tmp_path).generate("Once", SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(out.token_ids) == 3
