"""The prefix cache on disk."""

import os
import shutil
from dataclasses import replace

import pytest

from tokenmill import LLM, SamplingParams, Speculation
from tokenmill.cache import folder as block_folder

from ..images.families import FAMILIES as SEEING
from ..images.pictures import WIDE, asking, noise
from ..tiers import mostly_exhaustive
from .adapters import write_adapter
from .families import FAMILIES
from .tiny import edit_json, edit_tensors, random_ids

GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=True)
PROMPT = random_ids(200)


def files_in(folder):
    return sorted(folder.glob("prefixes-*/*"), key=lambda file: file.stat().st_mtime_ns)


def after_restart(model, folder, prompt=PROMPT, lora_name=None, **options):
    [out] = LLM(model, cache_dir=folder, **options).generate(prompt, GREEDY, lora=lora_name)
    return out


@pytest.mark.parametrize("family", mostly_exhaustive(FAMILIES, "gemma3_text", "deepseek_v3", "qwen3_next", "mistral"))
def test_a_prefix_survives_a_restart_with_its_bits(checkpoints, family, tmp_path):
    first, second = (after_restart(checkpoints(family), tmp_path, step_tokens=size) for size in (48, 512))
    assert (first.cached_tokens, second.cached_tokens) == (0, 192)
    assert second.logprobs == first.logprobs
    longer = PROMPT + first.token_ids + [5]
    assert (
        after_restart(checkpoints(family), tmp_path, longer).logprobs
        == LLM(checkpoints(family)).generate(longer, GREEDY)[0].logprobs
    )


@pytest.mark.parametrize("kv_cache", ["f32", "bf16", "fp8", "int8", "int4"])
def test_each_precision_has_files_of_its_own(tiny, tmp_path, kv_cache):
    after_restart(tiny, tmp_path)
    first, second = (after_restart(tiny, tmp_path, kv_cache=kv_cache) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 192)
    assert second.logprobs == first.logprobs


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
def test_prefixes_come_back_into_a_small_and_busy_cache(checkpoints, family, tmp_path):
    prompts = [random_ids(60 + 9 * seed, seed) for seed in range(9)]
    expected = [out.logprobs for out in LLM(checkpoints(family)).generate(prompts, GREEDY)]
    llm = LLM(checkpoints(family), cache_dir=tmp_path, cache_tokens=256, max_sequences=2, step_tokens=40)
    for _ in range(2):
        outputs = llm.generate(prompts, GREEDY)
        assert [out.logprobs for out in outputs] == expected
    assert [out.cached_tokens for out in outputs] == [(len(prompt) - 1) // 16 * 16 for prompt in prompts]
    assert llm._loaded.engine.status().pages_used == 0


def test_a_draft_models_pages_come_back_too(tiny, tmp_path):
    """A model that drafts for itself is always right, unless its cache is wrong."""
    after_restart(tiny, tmp_path)
    for cached in (0, 192):
        out = after_restart(tiny, tmp_path, speculate=Speculation("model", model=tiny, adaptive=False))
        assert out.cached_tokens == cached
        assert out.accepted_tokens == out.drafted_tokens > 0


def test_whatever_changes_the_bits_is_a_miss(folder, tmp_path):
    cache = tmp_path / "cache"
    adapters = [write_adapter(folder, tmp_path / name) for name in "ab"]
    after_restart(folder, cache)
    assert after_restart(folder, cache, threads=1, max_context=600).cached_tokens
    assert not after_restart(folder, cache, quant="q8_0").cached_tokens
    for adapter in adapters:
        assert not after_restart(folder, cache, lora_name="one", lora={"one": adapter}).cached_tokens
    edit_json(folder / "config.json", rms_norm_eps=0.01)
    assert not after_restart(folder, cache).cached_tokens
    before = (folder / "model.safetensors").stat()
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"].mul_(2))
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not after_restart(folder, cache).cached_tokens


def flip_a_bit(file, other):
    content = bytearray(file.read_bytes())
    content[99] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda file, other: os.truncate(file, 100),
        lambda file, other: file.write_bytes(file.read_bytes() + b"0"),
        lambda file, other: shutil.copy(other, file),
        lambda file, other: file.unlink(),
    ],
)
def test_a_damaged_file_is_a_miss_and_is_written_again(tiny, tmp_path, damage):
    [first] = LLM(tiny, cache_dir=tmp_path).generate(PROMPT, replace(GREEDY, max_tokens=1))
    damage(*files_in(tmp_path)[5:7])
    second = after_restart(tiny, tmp_path)
    assert second.cached_tokens < 192
    assert second.logprobs[:1] == first.logprobs
    assert after_restart(tiny, tmp_path).cached_tokens == 192


def test_the_folder_is_private_and_bounded_and_keeps_what_is_not_ours(tiny, tmp_path):
    llm = LLM(tiny, cache_dir=tmp_path, cache_dir_bytes=300_000)
    [own] = tmp_path.iterdir()
    (own / "notes").write_text("")
    for seed in range(6):
        llm.generate(random_ids(200, seed), GREEDY)
        assert sum(file.stat().st_size for file in files_in(tmp_path)) <= 300_000
    assert (own / "notes").exists()
    (own / "notes").unlink()
    assert {path.stat().st_mode & 0o077 for path in (own, *files_in(tmp_path))} == {0}
    assert [after_restart(tiny, tmp_path, random_ids(200, seed)).cached_tokens for seed in (5, 0)] == [192, 0]
    own.chmod(0o755)
    with pytest.raises(PermissionError, match="no other may read or write"):
        LLM(tiny, cache_dir=tmp_path)


def test_a_full_disk_costs_one_warning(tiny, llm, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(block_folder.os, "replace", full)
    with pytest.warns(UserWarning, match="No space left") as warned:
        assert after_restart(tiny, tmp_path).logprobs == llm.generate(PROMPT, GREEDY)[0].logprobs
    assert (len(warned), files_in(tmp_path)) == (1, [])


def test_an_image_in_a_prefix_from_disk_skips_the_tower(tmp_path):
    model = SEEING["qwen3_vl"].save(tmp_path / "model")
    llms = [LLM(model, cache_dir=tmp_path) for _ in range(3)]
    pictures = WIDE, WIDE, noise(90, 170, 7)
    first, second, _ = (llm.chat(asking(one, "?" * 40), GREEDY)[0] for llm, one in zip(llms, pictures, strict=True))
    assert second.logprobs == first.logprobs
    assert [llm._loaded.engine.image_encoder.encoded for llm in llms] == [1, 0, 1]


@pytest.mark.parametrize("options", [{"prefix_cache": False}, {"tensor_parallel": 2}])
def test_what_it_does_not_combine_with(tiny, tmp_path, options):
    with pytest.raises(ValueError, match="cache_dir needs"):
        LLM(tiny, cache_dir=tmp_path, **options)
