"""Once a server is ready, no request makes Triton compile."""

import random
from unittest import mock

import pytest
import torch
import triton
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.runtime.interpreter import InterpretedFunction

from tokenmill import LLM, SamplingParams, Speculation

from ..engine.adapters import write_adapter
from ..engine.families import FAMILIES
from ..engine.test_mtp import write_with_head
from ..engine.tiny import random_ids
from ..images.families import FAMILIES as SEEING
from ..images.pictures import asking, noise
from ..tiers import mostly_exhaustive
from .stand_in import on_gpu
from .test_engine import checkpoint

OPTIONS = {"device": "cuda", "max_context": 700, "cache_tokens": 16384, "max_sequences": 40, "step_tokens": 300}
LATENT = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}


def aligned(family):
    """MLA keeps heads before tokens, so its strides are multiples of 16 only if its widths are, as real ones are."""
    return LATENT if "kv_lora_rank" in FAMILIES.get(family, {}) else {}


@pytest.fixture
def variants():
    """What Triton would key each launch's compilation by. No kernel runs, so every drawn token is 0."""
    seen = set()

    def note(kernel, *arguments, grid, warmup, **options):
        declared = [("constexpr" in str(kind)) for kind in kernel.fn.__annotations__.values()]
        keys = [
            argument if is_constant else native_specialize_impl(BaseBackend, argument, False, True, True)
            for argument, is_constant in zip(arguments, declared, strict=False)
        ]
        seen.add((kernel.fn.__name__, repr(keys), repr(options)))

    with (
        on_gpu(torch.device("cpu")),
        mock.patch.object(InterpretedFunction, "run", note),
        mock.patch.object(triton.JITFunction, "run", note),
    ):
        yield seen


def serve_mixed_traffic(llm):
    draw = random.Random(0)
    settings = [{}, {"logprobs": True}, {"prompt_logprobs": True}, {"repetition_penalty": 1.2}, {"logit_bias": {5: 1}}]
    for count in (1, 1, 1, 2, 3, 16, 17, 40):
        lengths = [draw.choice([1, 2, 15, 16, 17, 33, 64, 129, 650 if count < 4 else 5]) for _ in range(count)]
        params = [
            SamplingParams(max_tokens=draw.randint(1, 4), ignore_eos=True, **draw.choice(settings)) for _ in lengths
        ]
        llm.generate([random_ids(length, draw.getrandbits(20)) for length in lengths], params)
    llm.generate([[0] * 9, [0] * 400], SamplingParams(max_tokens=6, ignore_eos=True))  # which n-grams can draft


def assert_ready_is_final(variants, folder, serve=serve_mixed_traffic, **options):
    llm = LLM(folder, **OPTIONS | options)
    llm._loaded.engine.compile_all()
    ready = set(variants)
    serve(llm)
    assert len(ready) > 10
    assert variants - ready == set()


@pytest.mark.parametrize("family", mostly_exhaustive(["llama", *FAMILIES], "llama", "deepseek_v3", "qwen3_next"))
@pytest.mark.parametrize("options", [{}, {"quant": "q8_0", "kv_cache": "mixed"}], ids=["plain", "quantised"])
def test_nothing_compiles_after_the_rehearsal(tmp_path, variants, family, options):
    assert_ready_is_final(variants, checkpoint(tmp_path, family, dtype=torch.bfloat16, **aligned(family)), **options)


def test_nor_with_split_products(tmp_path, variants):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 32, "num_experts": 64, "num_hidden_layers": 1}
    assert_ready_is_final(variants, checkpoint(tmp_path, "qwen3_moe", dtype=torch.bfloat16, **sizes), quant="q4_0")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_nor_with_drafts(tmp_path, variants, family):
    folder = write_with_head(tmp_path, family, trained=False, **aligned(family))
    assert_ready_is_final(variants, folder, speculate=Speculation("hybrid", adaptive=False))


def test_nor_with_adapters(tmp_path, variants):
    folder = checkpoint(tmp_path / "base", "llama")
    write_adapter(folder, tmp_path / "adapter")

    def serve(llm):
        serve_mixed_traffic(llm)
        llm.generate([random_ids(70), random_ids(2)], SamplingParams(max_tokens=2), lora="one")

    assert_ready_is_final(variants, folder, serve, lora={"one": tmp_path / "adapter"})


@pytest.mark.parametrize("family", mostly_exhaustive(list(SEEING), "gemma3", "qwen3_vl"))
def test_nor_with_images(tmp_path, variants, family):
    def serve(llm):
        for sizes in [(32, 32)], [(64, 256)], [(90, 170), (333, 130)], [(224, 224), (28, 28), (500, 500)]:
            llm.chat([asking(noise(*size), "?") for size in sizes], SamplingParams(max_tokens=2))

    assert_ready_is_final(variants, SEEING[family].save(tmp_path), serve, step_tokens=97, max_context=1000)
