"""Models and files that are larger than the memory, and processes whose address space is limited."""

import os
import re
import resource
import sys

import pytest
import torch

from tokenmill import LLM, Speculation, host, ops
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.storage import WeightFile
from tokenmill.engine import placement
from tokenmill.models.footprint import loading_bytes
from tokenmill.quantize import Recipe, quantize

from ..engine.families import write_family
from ..engine.test_cli import python
from ..engine.tiny import edit_json, random_ids, scores
from ..kernels.test_host_limits import GB, machine
from ..quantized.checks import load
from ..quantized.makers import gptq, write_as
from .sparse import add_zeros, enlarge

IDS = random_ids(20)


@pytest.mark.parametrize(
    ("room", "options", "message"),
    [
        (26e9, {}, r'needs 40\.9 GB of memory to load, but 26\.0 GB is available. With quant="q8_0" .* 21\.9 GB'),
        (20e9, {"quant": "q8_0"}, r'needs 21\.9 GB .* but 20\.0 GB is available. With quant="q6_k" .* 17\.0 GB'),
        (15e9, {}, r'With quant="q4_k" .* 12\.8 GB'),
        (12e9, {}, r'With quant="q4_0" .* 11\.8 GB'),
        (8e9, {}, r"No quant fits: even q4_0 needs 11\.8 GB"),
        (26e9, {"tensor_parallel": 2}, r"needs 20\.6 GB of memory on each rank to load, but 13\.0 GB is available"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_any_weight_is_read(folder, monkeypatch, room, options, message):
    monkeypatch.setattr(placement, "attainable_memory", lambda: room)
    monkeypatch.delattr(WeightFile, "read")
    with pytest.raises(MemoryError, match=message):
        LLM(enlarge(folder), **options)


def test_a_draft_model_counts_too(tiny, monkeypatch):
    monkeypatch.setattr(placement, "attainable_memory", lambda: 1.5 * (tiny / "model.safetensors").stat().st_size)
    LLM(tiny)
    with pytest.raises(MemoryError, match="of memory to load"):
        LLM(tiny, speculate=Speculation("model", model=tiny))


@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0", "w8a8", "q4_k", "q5_k", "q6_k", "gptq"])
def test_the_estimate_is_close_to_what_is_loaded(tmp_path, quant):
    sizes = {"hidden_size": 192, "moe_intermediate_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    folder = write_family(tmp_path / "model", "qwen3_moe", dtype=torch.bfloat16, tie_word_embeddings=True, **sizes)
    if quant == "gptq":
        folder, quant = write_as(gptq(), folder, tmp_path)[0], None
    with ops.use_reference():
        model, loader = load(folder, quant)
    held = model.held(Checkpoint(folder).inventory())
    estimate = loading_bytes(held, quant) - max(tensor.nbytes for tensor in held)
    assert estimate == pytest.approx(loader.weight_bytes, rel=0.1)


def test_a_file_that_is_larger_than_the_memory(folder, tiny):
    add_zeros(folder / "model.safetensors", {"vision_tower.weight": [host._physical_memory()]})
    assert torch.equal(scores(LLM(folder), IDS), scores(LLM(tiny), IDS))


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_stacked_experts_are_read_one_at_a_time(tmp_path, monkeypatch, family):
    from transformers import AutoModelForCausalLM

    folder = write_family(tmp_path / "model", family)
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    ranks, read = {}, WeightFile.read

    def spy(file, name, start, shape, *others, **options):
        ranks[name] = max(ranks.get(name, 0), len(shape))
        return read(file, name, start, shape, *others, **options)

    monkeypatch.setattr(WeightFile, "read", spy)
    with ops.use_reference():
        quantize(folder, tmp_path / "out", Recipe("q8_0"), "some text")
    assert {rank for name, rank in ranks.items() if name.endswith("experts.gate_up_proj")} == {2}


def test_a_file_that_changes_while_it_is_loaded(folder):
    file, tensors = folder / "model.safetensors", Checkpoint(folder).tensors()
    head = tensors.read("lm_head.weight", (331, 72))
    expected = head.clone()
    os.utime(file, ns=(0, 0))
    with pytest.raises(ValueError, match="changed while it was being loaded"):
        tensors.read("model.norm.weight", (72,))
    os.truncate(file, 0)
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated: it ends before the tensor model\.norm"):
        tensors.read("model.norm.weight", (72,))
    assert torch.equal(head, expected)


def test_tables_by_position_are_sized_by_the_context_in_use(folder, tiny):
    edit_json(folder / "config.json", max_position_embeddings=2**31 - 1)
    assert torch.equal(scores(LLM(folder, max_context=30), IDS), scores(LLM(tiny), IDS))


_LIMITED = """
import re, resource, sys, tokenmill
from tokenmill import LLM, SamplingParams
used = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (used + 10**9, resource.RLIM_INFINITY))
[out] = LLM(sys.argv[1], threads=16).generate("a", SamplingParams(max_tokens=5, ignore_eos=True))
print(len(out.token_ids))
try:
    LLM(sys.argv[1], threads=1, max_sequences=65536)
except MemoryError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_limited_address_space(folder):
    edit_json(folder / "config.json", max_position_embeddings=131072)
    add_zeros(folder / "model.safetensors", {"vision_tower.weight": [2**31]})
    done = python("-c", _LIMITED, folder)
    assert re.fullmatch(r"5\n.* do not fit in memory .*ulimit -v.*\n", done.stdout), done.stderr


def test_swap_makes_room_for_weights_but_only_up_to_the_real_memory(tmp_path):
    info = machine(tmp_path, "", {}) / "proc/meminfo"
    for swap, gigabytes in ((0, 6), (4, 10), (64, 16)):
        info.write_text(f"MemTotal: {16 << 20} kB\nMemAvailable: {6 << 20} kB\nSwapFree: {swap << 20} kB")
        assert host.attainable_memory(tmp_path) == gigabytes * GB


def test_each_limit_on_the_address_space_counts(tmp_path, monkeypatch):
    limits = {}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY), 0))
    (machine(tmp_path, "", {}) / "proc/self/status").write_text(f"VmSize: {3 << 20} kB\nVmData: {1 << 20} kB")
    assert host.free_address_space(tmp_path) is None
    limits[resource.RLIMIT_AS] = 8 * GB
    assert host.free_address_space(tmp_path) == 5 * GB
    limits[resource.RLIMIT_DATA] = 4 * GB
    assert host.free_address_space(tmp_path) == 3 * GB
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    (tmp_path / "proc/sys/vm/overcommit_memory").write_text("2\n")
    (tmp_path / "proc/meminfo").write_text(f"CommitLimit: {9 << 20} kB\nCommitted_AS: {7 << 20} kB")
    assert host.free_address_space(tmp_path) == 2 * GB
