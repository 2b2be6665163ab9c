"""docs/server.md, against the server."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ..docs import blocks_of, text_of

pytestmark = pytest.mark.xdist_group("server")

PAGE = text_of("docs/server.md")
URL = "http://127.0.0.1:8000"


def test_the_client_example_streams_an_answer(server, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    [example] = re.findall(r"```python\n(import openai.*?)```", PAGE, re.DOTALL)
    assert URL in example
    exec(example.replace(URL, server.url).replace("max_tokens=64", "max_tokens=64, seed=0"), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("recipe", blocks_of("docs/apis.md", "python"), ids=lambda recipe: recipe.split()[1])
def test_the_recipe_of_each_client_runs(server, capsys, monkeypatch, recipe):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(recipe.replace(URL, server.url), {})
    assert capsys.readouterr().out


def test_every_metric_is_listed(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    ours = {name for name in names if name.startswith("tokenmill_") and not name.endswith("_created")}
    table = PAGE.split("| Gauges |")[1].split("\n\n")[0]
    assert {f"tokenmill_{name}" for name in re.findall(r"`(\w+)", table)} == ours
