"""What `bench model` and `bench chart` report. Speed is not a test's business."""

import json
import sys
from xml.etree import ElementTree

import pytest

from tokenmill import runtime
from tokenmill.bench.chart import draw
from tokenmill.bench.model import Peers, measure
from tokenmill.bench.workloads import Workload, workload_named
from tokenmill.engine.config import EngineConfig
from tokenmill.formats import PANEL, SPAN
from tokenmill.kernels.cpu.limits import count_byte_products
from tokenmill.kernels.cpu.matmul.tiles import byte_tile

from ..engine.tiny import edit_json, write_model


def test_a_workload_takes_another_length_of_prompt():
    assert workload_named("deep") == Workload("deep", 1, 4096, 32)
    assert workload_named("prefill=8192") == Workload("prefill=8192", 1, 8192, 0)


@pytest.mark.parametrize("name", ["", "long", "prefill=", "prefill=0", "prefill=-1", "prefill=1e3", "deep=1=2"])
def test_an_unknown_workload_is_refused_before_any_model_is_looked_for(name):
    with pytest.raises(ValueError, match="workload must be one of prefill"):
        measure("./no/such/folder", EngineConfig(threads=1), [name], 1, Peers(), False)


def test_decoding_is_timed_from_the_last_first_token():
    assert Workload("batch", 2, 9, 3).speed(0, [10, 11, 12, 12, 13, 13, 14, 14]) == 6 / 3
    assert Workload("prefill", 1, 9, 0).speed(1, [4]) == 9 / 3


def test_only_a_shared_workload_repeats_a_prefix():
    shared = Workload("shared", 3, 9, 4, shared=True)
    prompts = shared.prompts(10**9)
    assert [len({tuple(prompt[:length]) for prompt in prompts}) for length in (8, 9)] == [1, 3]
    assert shared.prompts(10**9)[0][0] != prompts[0][0]
    assert len({prompt[0] for prompt in shared._replace(shared=False).prompts(10**9)}) == 3
    assert (shared.cached_tokens, shared._replace(shared=False).cached_tokens) == (15, 33)


def test_the_yardstick_of_arithmetic_does_every_product_that_it_counts(lowering):
    rows, panels = byte_tile(lowering)
    with runtime.configured(fixed_threads=2):
        assert count_byte_products(5) == 2 * 5 * rows * panels * PANEL * SPAN


@pytest.mark.exhaustive
def test_ctranslate2_runs_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("CT2_USE_MKL", "1")  # its default on a Zen 3 is 2% off the float model's perplexity
    model = write_model(tmp_path, hidden_size=96, num_attention_heads=3, num_key_value_heads=1, initializer_range=0.05)
    edit_json(model / "tokenizer_config.json", eos_token="</s>")  # transformers does not read the older form
    report = measure(
        str(model), EngineConfig(quant="w8a8", threads=1), ["prefill=40", "batch"], 1, Peers(False, True), True
    )
    assert [(row["workload"], row["engine"]) for row in report["results"]] == [
        (name, engine) for name in ("prefill=40", "batch") for engine in ("tokenmill", "CTranslate2")
    ]
    ours, theirs = report["perplexity"].values()
    assert ours == pytest.approx(theirs, rel=0.01)
    assert not report["peak_resident_bytes"]  # it would count the peer's


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("tiny"))
    return measure(str(model), EngineConfig(threads=1), ["prefill=40", "decode"], 1, Peers(transformers=False), False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_of_memory_is_reported_for_each_workload(report):
    assert list(report["peak_resident_bytes"]) == ["prefill=40", "decode"]


def test_the_chart_shows_every_speed_and_ratio(report, tmp_path):
    ours = [row | {"tokens_per_second": speed} for row, speed in zip(report["results"], (1234.4, 5.67), strict=True)]
    peer = ours[0] | {"engine": "peer", "precision": "Q8_0", "tokens_per_second": 2000, "tokenmill_ratio": 0.617}
    file = tmp_path / "report.json"
    file.write_text(json.dumps(report | {"results": [*ours, peer]}), "utf-16")  # as PowerShell redirects
    draw([file], tmp_path / "speed.svg")
    texts = {element.text for element in ElementTree.parse(tmp_path / "speed.svg").iter()}
    assert {"prefill=40", "decode", "tokenmill unquantised", "peer Q8_0", "1234", "5.7", "2000  (0.62x)"} <= texts


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"results": []}', "workload engine"])
def test_a_chart_of_something_else_is_refused_and_replaces_nothing(text, tmp_path):
    (file := tmp_path / "report.json").write_text(text)
    (picture := tmp_path / "speed.svg").write_text("old")
    with pytest.raises(ValueError, match=r"report\.json is not what"):
        draw([file], picture)
    with pytest.raises(ValueError, match="--out must end in"):
        draw([file], tmp_path / "speed.doc")
    assert picture.read_text() == "old"
