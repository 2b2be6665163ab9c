"""A page that lies wholly before every query's window or chunk may be freed: its table entry can name any page."""

import itertools

import pytest
import torch

from tokenmill import ops

from ..gpu.test_kernels import run_on_gpu

KV_HEADS = 1
HEAD_DIM = 64
POISONED = 0  # the page that freed entries name
BATCH = [(1, 300), (3, 171), (40, 290)]  # (queries, keys): a decode, a decode with drafts, and a chunk of a prompt


def float_cache(shape, dtype, by_channel=False):
    cache = torch.randn(shape).to(dtype)
    cache[POISONED] = torch.nan
    return cache.mT.contiguous().mT if by_channel else cache


def quantized_cache(shape, dtype, nibbles=None):
    stored = [extent // 2 if dim - 4 == nibbles else extent for dim, extent in enumerate(shape)]
    codes = torch.randint(-127, 128, stored).to(dtype)
    if dtype.is_floating_point:
        codes.view(torch.uint8)[POISONED] = 0x7F  # NaN
    scales = torch.rand(*shape[:3], 1) / 70
    scales[POISONED] = torch.nan
    return ops.QuantizedTensor(codes, scales, nibbles=nibbles)


def caches(kind, shape):
    if kind in ("float32", "bfloat16", "float16"):
        return [float_cache(shape, getattr(torch, kind)) for _ in "kv"]
    if kind == "in-place":
        return float_cache(shape, torch.bfloat16, by_channel=True), float_cache(shape, torch.bfloat16)
    if kind == "int4":
        return [quantized_cache(shape, torch.int8, nibbles) for nibbles in (-2, -1)]
    return [quantized_cache(shape, getattr(torch, kind)) for _ in "kv"]


def attend(backend, call):
    if backend == "triton":
        return run_on_gpu(ops.paged_attention, call)
    if backend == "cpu":
        return ops.paged_attention(**call)
    with ops.use_reference():
        return ops.paged_attention(**call)


@pytest.mark.parametrize("backend", ["cpu", "triton", "reference"])
@pytest.mark.parametrize(
    ("kind", "page_size"),
    [
        ("in-place", 16),
        ("int8", 6),
        *(
            pytest.param(kind, page_size, marks=pytest.mark.exhaustive)
            for kind in ("float32", "bfloat16", "float16", "int4", "float8_e4m3fn")
            for page_size in (6, 16)
        ),
    ],
)
def test_freed_pages_change_no_bit(backend, kind, page_size):
    query_counts, kv_lengths = zip(*BATCH, strict=True)
    pages_each = -(-max(kv_lengths) // page_size)
    page_table = 1 + torch.arange(len(BATCH) * pages_each, dtype=torch.int32).view(len(BATCH), -1)
    k_cache, v_cache = caches(kind, (page_table.numel() + 1, KV_HEADS, page_size, HEAD_DIM))
    call = {
        "q": torch.randn(sum(query_counts), 2 * KV_HEADS, HEAD_DIM).to(getattr(k_cache, "dtype", torch.float32)),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "query_starts": torch.tensor([0, *itertools.accumulate(query_counts)], dtype=torch.int32),
        "kv_lengths": torch.tensor(kv_lengths, dtype=torch.int32),
    }
    for window, chunk in [(21, None), (None, 50)]:
        freed = page_table.clone()
        for row, (queries, keys) in zip(freed, BATCH, strict=True):
            position = keys - queries
            first_key = position - window + 1 if window else position // chunk * chunk
            row[: first_key // page_size] = POISONED
        call |= {"window": window, "chunk": chunk}
        expected = attend(backend, call | {"page_table": page_table})
        assert expected.isfinite().all()
        assert torch.equal(attend(backend, call | {"page_table": freed}), expected)
