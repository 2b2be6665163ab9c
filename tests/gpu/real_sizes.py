"""A call for each kernel and each of its main paths, at the sizes of real models. The tensors hold no memory."""

from functools import partial

import torch

from tokenmill import ops
from tokenmill.cache import PRECISIONS, KVCacheSpec, LatentCacheSpec
from tokenmill.formats import MXFP4, QUANTIZATIONS, PackedExperts, PackedWeight, WeightFormat
from tokenmill.ops._reorder import reorder

META, FP8 = torch.device("meta"), torch.float8_e4m3fn
halves, floats, ints = (
    partial(torch.empty, dtype=t, device=META) for t in (torch.bfloat16, torch.float32, torch.int32)
)
FORMATS = QUANTIZATIONS | {
    "int4": WeightFormat(torch.float16, 4, 128, True),
    "mxfp4": MXFP4,
    "fp8": WeightFormat(torch.float32, 8, 128, floating=True),
    "w4": WeightFormat(torch.float32, 4, "row"),
}


def _pages(kv_cache, state=None):
    precision = PRECISIONS[kv_cache]._replace(dtype=torch.bfloat16)
    return (state or KVCacheSpec(8, 128)).allocate(4096, precision, device=META)[:2]


def _plan(sequences):
    return ints(sequences, 2048), ints(sequences + 1), ints(sequences)


def attention(kv_cache, tokens, sequences):
    ops.paged_attention(halves(tokens, 32, 128), *_pages(kv_cache), *_plan(sequences))


def mla(heads):
    queries = halves(16, heads, 512), halves(16, heads, 64)
    ops.mla_attention(*queries, *_pages("bf16", LatentCacheSpec(512, 64)), *_plan(16), scale=0.1)


def rope_write_kv(kv_cache):
    (q, k, v), norm = halves(16, 48, 128).split([32, 8, 8], 1), ops.Norm(floats(128))
    tables = floats(8192, 128), floats(8192, 128), ints(16)
    ops.rope_write_kv(q, k, v, *tables, *_pages(kv_cache), ints(16), q_norm=norm, k_norm=norm)


def _codes(rows, width, dtype):
    return ops.QuantizedTensor(torch.empty(rows, width, dtype=dtype, device=META), floats(rows, 1))


def linear(format, rows, inputs=None, gated=False, **options):
    weight = halves(4096, 4096) if format is None else PackedWeight.zeros(FORMATS[format], (4096, 4096), META)
    x = halves(rows, 4096) if inputs is None else _codes(rows, 4096, inputs)
    ops.linear(x, weight, gate=weight if gated else None, activation="silu", dtype=torch.bfloat16, **options)


def grouped(format, rows, inputs=None):
    shape = 64, 1024, 2048
    weight = halves(shape) if format is None else PackedExperts.zeros(FORMATS[format], shape, META)
    x = halves(rows, 2048) if inputs is None else _codes(rows, 2048, inputs)
    ops.grouped_linear(x, weight, ints(65), gate=weight, activation="silu")


def moe():
    weights, experts = ops.route(floats(16, 256), 8, scoring="sigmoid", bias=floats(256), groups=8, best_groups=4)
    _, rows, offsets = ops.sort_by_expert(experts, 256)
    ops.combine_experts(floats(128, 7168), weights, rows, offsets=offsets, residual=floats(16, 7168))


def recurrent():
    where = {"starts": ints(17), "slots": ints(16), "fresh": ints(16)}
    inputs, memory = floats(64, 3, 8192), floats(64, 32, 128, 128)
    ops.causal_conv(halves(512, 8192), floats(8192, 4), activation="silu", state=inputs, state_out=inputs, **where)
    tokens = halves(512, 16, 128), halves(512, 16, 128), halves(512, 32, 128), floats(512, 32), floats(512, 32)
    ops.gated_delta_rule(*tokens, l2_norm_eps=1e-6, state=memory, state_out=memory, **where)
    memory, x, b, each = floats(64, 128, 128, 64), halves(512, 128, 64), halves(512, 8, 128), floats(128)
    fused = {"skip": each, "gate": x, "dt_bias": each, "out": floats(512, 128, 64)}
    ops.selective_scan(x, halves(512, 128), each, b, b, state=memory, state_out=memory, **fused, **where)
    ops.rms_norm(floats(512, 4096), floats(4096), mean_square=floats(512, 1), out=halves(512, 4096))


def sampling():
    logits, each = floats(16, 128256), floats(16)
    penalties = ops.Penalties(ints(16, 8192), ints(16), ints(16), each, each, each)
    filters = {"temperature": each, "top_k": ints(16), "top_p": each, "min_p": each}
    ops.token_logprobs(logits, ops.sample(logits, seeds=ints(16), penalties=penalties, **filters))


def drafts():
    ops.propose_ngrams(ints(16, 8), ints(16), ints(16, 4096), ints(16), ints(16, 4096), ints(16))
    tokens, counts, stopped = ops.verify_drafts(ints(16, 8), ints(16), ints(128), stop_ids=ints(2), remaining=ints(16))
    ops.limit_thinking(tokens, counts, ints(16), ints(16), ints(16), 7, stop_ids=ints(2), stopped=stopped)


def rows():
    x = halves(512, 4096)
    ops.rms_norm(x, floats(4096), residual=floats(512, 4096), quantize=32)
    ops.activate(x, "silu", times=halves(512, 4096))
    ops.embedding(ints(512), PackedWeight.zeros(FORMATS["q8_0"], (128256, 4096), META))
    ops.acc(floats(512, 4096), x, (4096,), in_place=True)
    ops.hadamard(x, block=128)
    ops.hadamard(halves(512, 3584))
    reorder(x, ints(4096))
    ops.read_cache(_pages("int4")[0], ints(512))
    ops.merge_attention(floats(16, 32, 128), floats(16, 32), floats(16, 32, 128), floats(16, 32))


CALLS = {
    "prefill": partial(attention, "bf16", 2048, 1),
    "prefill-heads-of-512": lambda: ops.paged_attention(
        halves(2048, 32, 512), *_pages("bf16", KVCacheSpec(4, 512)), *_plan(1)
    ),
    **{f"decode-{kv_cache}": partial(attention, kv_cache, 16, 16) for kv_cache in ("bf16", "int8", "int4")},
    **{f"mla-{heads}": partial(mla, heads) for heads in (16, 128)},
    **{f"rope-{kv_cache}": partial(rope_write_kv, kv_cache) for kv_cache in ("bf16", "int4")},
    "bf16-gated": partial(linear, None, 1, gated=True),
    "q4_0-decode": partial(linear, "q4_0", 1, gated=True),
    "q8_0-prefill": partial(linear, "q8_0", 512),
    "q6_k-decode": partial(linear, "q6_k", 1),
    "w8a8-prefill": partial(linear, "w8a8", 512),
    "weight-only-int4": partial(linear, "int4", 1, weight_only=True),
    "fp8-prefill": partial(linear, "fp8", 512, FP8),
    "experts-bf16": partial(grouped, None, 8192),
    "experts-w8a8": partial(grouped, "w8a8", 128),
    "experts-mxfp4": partial(grouped, "mxfp4", 128),
    "experts-w4a8": partial(grouped, "w4", 8192, torch.int8),
    "experts-w4afp8": partial(grouped, "w4", 8192, FP8),
    **{call.__name__: call for call in (moe, recurrent, sampling, drafts, rows)},
}
