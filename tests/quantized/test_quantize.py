"""`tokenmill quantize`."""

import json
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from tokenmill import LLM, SamplingParams, cli, ops
from tokenmill.bench.model import reference_text
from tokenmill.checkpoints import Checkpoint, Tokenizer
from tokenmill.quantize import Recipe, output, quantize

from ..engine.families import FAMILIES, write_family
from ..engine.test_cli import python, run
from ..engine.tiny import SMOL, edit_json, edit_tensors, scores
from ..forked import forked_python
from ..tiers import mostly_exhaustive
from .checks import IDS, load
from .makers import gptq, save, write_as

HELD_OUT, TEXT = reference_text()[1000:1200], reference_text()[20_000:]
DOWN = "model.layers.1.mlp.down_proj.weight"


def calibrated(quant, experts=None, tokens=1024):
    return Recipe(quant, experts, TEXT, tokens)


@pytest.fixture
def uncompiled():
    """The operators' references, where the kernels are not what is tested."""
    with ops.use_reference():
        yield


@pytest.fixture
def source(dense, tmp_path):
    return save(dense, tmp_path / "source", load_file(dense / "model.safetensors"))


def assert_reports_what_the_engine_gives(folder, outcome):
    """The references round a fused gate otherwise than a separate one, which can tip an input to the next code."""
    loss = -scores(LLM(folder), Tokenizer(folder).encode(HELD_OUT)).double().mean()
    assert loss.exp() == pytest.approx(outcome.quality.perplexity, rel=1e-3)


@pytest.mark.parametrize("quant", ["q8_0", "q4_0", "w8a8"])
def test_plain_rounding_stores_what_quant_makes_while_loading(dense, tmp_path, uncompiled, quant):
    quantize(dense, tmp_path, Recipe(quant), HELD_OUT)
    (stored, loader), (made, _) = load(tmp_path), load(dense, quant)
    assert not loader.tensors.unread()
    for pick in (lambda m: m.head, lambda m: m.blocks[0].mixer.qkv, lambda m: m.blocks[1].mlp.down):
        assert pick(stored).weight.format == pick(made).weight.format
        assert torch.equal(pick(stored).weight.dequantize(), pick(made).weight.dequantize())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", mostly_exhaustive(FAMILIES, "gemma3_text", "deepseek_v3", "qwen3_next"))
def test_every_family(tmp_path, uncompiled, family):
    """The report comes from blocks that ran alone. The engine matches it only if all is stored and fused right."""
    source = write_family(tmp_path / "source", family)
    outcome = quantize(source, tmp_path / "out", calibrated("w8a8", tokens=128), HELD_OUT)
    assert_reports_what_the_engine_gives(tmp_path / "out", outcome)
    plain = quantize(source, tmp_path / "plain", Recipe("w8a8"), HELD_OUT)
    assert outcome.quality.divergence < 2 * plain.quality.divergence < 0.2  # so little text can gain nothing
    assert outcome.bytes < 0.35 * outcome.original_bytes


@pytest.mark.parametrize("kind", ["w4a8", "w4afp8"])
def test_four_bit_experts_are_rotated_and_gain_from_calibration(mixture, tmp_path, uncompiled, kind):
    plain = quantize(mixture, tmp_path / "plain", Recipe(None, kind), HELD_OUT)
    outcome = quantize(mixture, tmp_path / "out", calibrated(None, kind), HELD_OUT)
    assert outcome.quality.divergence < 0.6 * plain.quality.divergence < 2e-4
    assert_reports_what_the_engine_gives(tmp_path / "out", outcome)
    block = load(tmp_path / "out")[0].blocks[1]
    assert (block.mlp.experts.up.transform.rotation, block.mlp.experts.down.transform.rotation) == (0, 128)
    assert block.mlp.experts.down.weight.nbytes == 5 * 96 * (128 // 2 + 4)
    assert block.mixer.out.weight.format.bits == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["w4a8", "w4afp8", "w8a8"])
def test_calibrated_experts_on_the_kernels(mixture, tmp_path, kind):
    outcome = quantize(mixture, tmp_path, calibrated("w8a8", kind), HELD_OUT)
    assert outcome.quality.divergence < 1e-3
    llm = LLM(tmp_path)
    [out] = llm.generate([IDS], SamplingParams(max_tokens=8, seed=0, ignore_eos=True, logprobs=True))
    assert scores(llm, IDS + out.token_ids)[-8:].tolist() == out.logprobs
    assert_reports_what_the_engine_gives(tmp_path, outcome)


def test_experts_that_the_text_never_reaches_are_still_rounded_well(mixture, tmp_path, uncompiled):
    quantize(mixture, tmp_path, calibrated("w8a8", "q4_0", tokens=1), HELD_OUT)
    stored = Checkpoint(tmp_path).tensors()
    for name, values in load_file(mixture / "model.safetensors").items():
        assert (stored.read(name, values.shape) - values).norm() <= 0.1 * values.norm()


@pytest.mark.parametrize("quant", ["q4_0", "w8a8"])
def test_calibration_halves_the_loss_on_other_text(source, tmp_path, uncompiled, quant):
    def add_outliers(tensors):  # as trained models have them: huge inputs that meet tiny weights
        for layer in ("model.layers.0", "model.layers.1"):
            tensors[f"{layer}.mlp.up_proj.weight"][::50] *= 20
            tensors[f"{layer}.mlp.down_proj.weight"][:, ::50] /= 20

    if quant == "w8a8":
        edit_tensors(source, add_outliers)
    plain = quantize(source, tmp_path / "plain", Recipe(quant), HELD_OUT)
    better = quantize(source, tmp_path / "better", calibrated(quant), HELD_OUT)
    assert better.quality.divergence < plain.quality.divergence / 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("quant", ["q4_0", "w8a8"])
def test_calibration_halves_the_loss_of_a_trained_model_with_the_same_launches(tmp_path, quant):
    unseen = reference_text()[:5000]
    plain = quantize(SMOL, tmp_path / "plain", Recipe(quant), unseen)
    better = quantize(SMOL, tmp_path / "better", calibrated(quant, tokens=4096), unseen)
    assert better.quality.divergence < plain.quality.divergence / 2
    assert LLM(tmp_path / "better")._loaded.kernels.total() == LLM(SMOL, quant=quant)._loaded.kernels.total()


def test_smoothing_is_left_to_the_norm(dense, tmp_path, uncompiled):
    quantize(dense, tmp_path, calibrated("w8a8", tokens=64), HELD_OUT)
    block = load(tmp_path)[0].blocks[0]
    assert block.mixer.input_format.group == block.mlp.input_format.group == "row"
    assert block.mlp.up.fuses_with(block.mlp.gate)


def test_other_tensors_are_carried_over_into_shards(source, tmp_path, uncompiled, monkeypatch):
    extra = {"model.layers.2.eh_proj.weight": torch.randn(8, 16).bfloat16(), "model.mtp_steps": torch.arange(3)}
    extra["vision_tower.larger_than_a_shard"] = torch.randn(301, 200)
    edit_tensors(source, lambda tensors: tensors.update(extra))
    monkeypatch.setattr("tokenmill.checkpoints.safetensors._PIECE_BYTES", 70_000)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    monkeypatch.setattr(output, "SHARD_BYTES", 200_000)
    quantize(source, folder := tmp_path / "out", Recipe("q8_0"), HELD_OUT)
    homes = json.loads((folder / "tokenmill.safetensors.index.json").read_text())["weight_map"]
    assert {file.name for file in folder.glob("*.safetensors")} == set(homes.values())
    assert len(set(homes.values())) > 3
    assert all(torch.equal(load_file(folder / homes[name])[name], tensor) for name, tensor in extra.items())
    assert sorted(load(folder)[1].tensors.unread()) == list(extra)
    assert (folder / "chat_template.jinja").read_text() == "{{ messages }}"
    (folder / homes[f"{DOWN}.scales"]).unlink()
    with pytest.raises(FileNotFoundError, match=homes[f"{DOWN}.scales"]):
        load(folder)


@pytest.mark.parametrize("shard_bytes", [200_000, 2**30])
def test_transformers_refuses_the_folder(source, tmp_path, uncompiled, monkeypatch, shard_bytes):
    monkeypatch.setattr(output, "SHARD_BYTES", shard_bytes)
    edit_json(source / "config.json", transformers_weights="model.safetensors")
    quantize(source, folder := tmp_path / "out", Recipe("q8_0"), HELD_OUT)
    for loader in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
        with pytest.raises(OSError, match=r"no file named model\.safetensors"):
            loader.from_pretrained(folder)
    assert not load(folder)[1].tensors.unread()


def test_every_file_of_the_tokenizer_is_copied(tmp_path):
    names = {"tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "LICENSE"}
    for name in [*names, "README.md"]:
        (tmp_path / name).write_text(name)
    (target := tmp_path / "out").mkdir()
    output.copy_companions(tmp_path, target)
    assert {file.read_text() for file in target.iterdir()} == names


def test_a_tensor_that_the_config_leaves_out_is_refused(source, tmp_path, uncompiled):
    edit_json(source / "config.json", attention_bias=False)
    with pytest.raises(ValueError, match=r"does not use 4 tensors, such as model\.layers\.0\.self_attn\.k_proj\.bias"):
        quantize(source, tmp_path / "out", Recipe("q8_0"), HELD_OUT)


@pytest.mark.filterwarnings("error")
def test_a_head_that_repeats_tied_embeddings_is_stored_once(source, tmp_path, uncompiled):
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    edit_json(source / "config.json", tie_word_embeddings=True)
    quantize(source, tmp_path / "out", Recipe("q4_0"), HELD_OUT)
    model, loader = load(tmp_path / "out")
    assert model.head.weight is model.embedding
    assert "lm_head.weight" not in loader.tensors


def test_a_multimodal_checkpoint_keeps_its_names(source, tmp_path, uncompiled):
    tensors = {f"language_model.{name}": tensor for name, tensor in load_file(source / "model.safetensors").items()}
    nested = save(source, tmp_path / "nested", tensors | {"vision_tower.proj.weight": torch.ones(4, 4)})
    quantize(nested, tmp_path / "out", Recipe("q4_0"), HELD_OUT)
    assert load(tmp_path / "out")[1].tensors.unread() == ["vision_tower.proj.weight"]
    assert f"language_model.{DOWN}.q4_0" in load_file(tmp_path / "out/tokenmill.safetensors")


@pytest.mark.parametrize(
    ("value", "recipe", "message"),
    [
        (torch.nan, Recipe("q8_0"), f"{DOWN} holds NaN"),
        (torch.inf, calibrated("w8a8", tokens=64), f"{DOWN} holds NaN or infinity"),
        (1e9, Recipe("q4_0"), f"{DOWN} holds values too large for q4_0"),
        (0, Recipe("q8_0", "w4a8"), "has no experts"),
        (0, Recipe("q4_0", calibration=" \n"), "calibration text is empty"),
    ],
)
def test_a_failure_leaves_nothing(source, tmp_path, uncompiled, value, recipe, message):
    edit_tensors(source, lambda tensors: tensors[DOWN][3, 3].fill_(value))
    with pytest.raises(ValueError, match=message):
        quantize(source, tmp_path / "out", recipe, HELD_OUT)
    assert list(tmp_path.iterdir()) == [source]


def test_a_full_disk_leaves_nothing(dense, tmp_path, uncompiled, monkeypatch):
    def fail(tensors, file, metadata):
        Path(file).write_bytes(b"half")
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(output, "save_file", fail)
    with pytest.raises(OSError, match="No space left"):
        quantize(dense, tmp_path / "out", Recipe("q8_0"), HELD_OUT)
    assert not list(tmp_path.iterdir())


def test_refusals(dense, tmp_path):
    with pytest.raises(FileExistsError, match="exists already"):
        quantize(dense, dense, Recipe("q8_0"), HELD_OUT)
    with pytest.raises(ValueError, match="is quantised already"):
        quantize(write_as(gptq(), dense, tmp_path)[0], tmp_path / "out", Recipe("q8_0"), HELD_OUT)
    with pytest.raises(ValueError, match="at least two tokens"):
        quantize(dense, tmp_path / "out", Recipe("q8_0"), "")
    for arguments, message in [
        ((None,), "nothing to do"),
        (("w4a8",), "quant must be one of"),
        (("q4_0", None, None, 99), "needs --calibration"),
        (("q4_0", None, TEXT, 0), "calibration_tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            Recipe(*arguments)


def test_the_command(dense, tmp_path):
    (text := tmp_path / "text").write_bytes(TEXT[:300].replace("\n", "\r\n").encode("utf-16"))
    (held_out := tmp_path / "held out").write_text(HELD_OUT)
    options = "--model", dense, "--quant", "w8a8", "--calibration", text, "--evaluation", held_out, "--threads", 1
    done = forked_python("-m", "tokenmill", "quantize", tmp_path / "out", *options, "--json")
    assert done.returncode == 0, done.stderr
    assert "layer 2 of 2" in done.stderr
    assert "more would do better" in done.stderr
    report, tokenizer = json.loads(done.stdout), Tokenizer(dense)
    assert report["calibration_tokens"] == len(tokenizer.encode(TEXT[:300]))
    loss = -scores(LLM(tmp_path / "out"), tokenizer.encode(HELD_OUT)).double().mean()
    assert loss.exp() == pytest.approx(report["quality"]["perplexity"], rel=1e-5)


def test_the_command_names_a_lack_of_memory(monkeypatch):
    def exhausted():
        raise MemoryError

    monkeypatch.setattr(cli, "app", exhausted)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # `main` replaces it
    monkeypatch.delenv("TOKENMILL_TRACEBACK", raising=False)
    with pytest.raises(SystemExit, match="Error: out of memory"):
        cli.main()


@pytest.mark.exhaustive
def test_the_command_reports_in_words_and_refuses_a_binary_file(dense, tmp_path):
    assert "KL divergence" in run("quantize", tmp_path / "out", "--model", dense, "--quant", "q8_0").stdout
    binary = "--calibration", dense / "model.safetensors"
    refused = python("-m", "tokenmill", "quantize", tmp_path / "new", "--quant", "q4_0", *binary)
    assert "model.safetensors is truncated, or neither UTF-8 nor UTF-16" in refused.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(tmp_path, ending):
    command = [sys.executable, "-m", "tokenmill", "quantize", tmp_path / "out", "--model", SMOL, "--quant", "q8_0"]

    def heed():  # a shell's background jobs start with SIGINT ignored
        signal.signal(ending, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        next(line for line in process.stderr if "layer 2 of" in line)
        assert list(tmp_path.iterdir())
        process.send_signal(ending)
        assert process.wait(60) != 0
    assert not list(tmp_path.iterdir())
