"""The engine's options are declared once, and `LLM`, the commands and the manual follow that declaration."""

import ast
import dataclasses
import inspect
import pydoc
import re

import pytest
import torch
import typer.main

from tokenmill import LLM, SamplingParams, Speculation, cli
from tokenmill.cli.options import SAMPLING_OPTIONS, engine_config
from tokenmill.engine import setup
from tokenmill.engine.config import OPTIONS, EngineConfig

from ..docs import ROOT


def test_the_manual_lists_every_option_with_its_default():
    page = (ROOT / "docs/usage.md").read_text("utf-8")
    table = page.partition("| Option | Default | Meaning |\n|---|---|---|\n")[2].partition("\n\n")[0]
    documented = {}
    for row in table.splitlines():
        names, defaults = row.split("|")[1:3]
        names = re.findall(r"`(\w+)`", names)
        for name, default in zip(names, defaults.split(",", len(names) - 1), strict=True):
            try:
                documented[name] = ast.literal_eval(default.strip(" `"))
            except (SyntaxError, ValueError):
                documented[name] = None  # a default in words is one that the engine works out
    assert documented == {name: option.default for name, option in OPTIONS.items()} | {"progress": None}


def test_the_signature_and_help_of_llm_show_every_option():
    parameters = inspect.signature(LLM).parameters
    assert list(parameters) == ["model", "progress", *OPTIONS]
    assert parameters["step_tokens"].default == 512
    assert parameters["step_tokens"].annotation is int
    text = pydoc.render_doc(LLM)
    assert all(f"{name}: {option.help[:40]}" in text for name, option in OPTIONS.items())


@pytest.mark.parametrize(("keyword", "advice"), [("max_contxt", "mean 'max_context'"), ("zzz", "are quant, kv_cache")])
def test_a_misspelt_keyword_is_refused_before_the_model_is_sought(keyword, advice):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'.*{advice}"):
        LLM("./no/such/folder", **{keyword: 1})


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_is_checked(name):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        EngineConfig.from_keywords({name: 1.5})


def test_a_config_survives_json():
    config = EngineConfig.from_keywords({"speculate": "ngram", "device": torch.device("cpu"), "expert_parallel": 2})
    assert (config.speculate, config.device, config.ranks) == (Speculation("ngram"), "cpu", 2)
    assert EngineConfig.from_json(config.to_json()) == config


@pytest.mark.parametrize("command", [["generate", "hi", "--no-stdin"], ["chat"], ["serve", "--port", "0"], ["info"]])
def test_a_command_hands_its_options_to_the_engine(command, monkeypatch):
    def start(model, config, progress, sharing=None):
        raise LookupError(model, config)

    monkeypatch.setattr(setup, "start", start)
    root = typer.main.get_command(cli.app)
    assert OPTIONS.keys() <= {parameter.name for parameter in root.commands[command[0]].params}
    given = "--model m --step-tokens 7 --no-prefix-cache --trust-remote-code --rebalance-tokens 0 --draft-model d"
    with pytest.raises(LookupError) as raised:
        root.main([*command, *given.split()], standalone_mode=False)
    expected = EngineConfig(
        step_tokens=7,
        prefix_cache=False,
        trust_remote_code=True,
        rebalance_tokens=None,
        speculate=Speculation("model", model="d"),
    )
    assert raised.value.args == ("m", expected)


def test_speculation_is_auto_unless_it_is_switched_off():
    def given(**values):
        return engine_config({"speculate": None, "draft_model": None, "draft_tokens": None} | values).speculate

    assert EngineConfig().speculate == given() == Speculation("auto")
    assert given(draft_tokens=5) == Speculation("auto", max_tokens=5)
    off = EngineConfig.from_keywords({"speculate": None})
    assert EngineConfig.from_json(off.to_json()).speculate is given(speculate="none") is None
    with pytest.raises(ValueError, match="do not combine with --speculate none"):
        given(speculate="none", draft_tokens=5)


def test_the_commands_sample_as_python_does_by_default():
    defaults = {option.name: option.default for option in SAMPLING_OPTIONS}
    assert dataclasses.asdict(SamplingParams(**defaults)) == dataclasses.asdict(SamplingParams())
