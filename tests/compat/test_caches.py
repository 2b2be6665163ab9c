import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo

from .oracles import (
    assert_close,
    assert_codes,
    assert_refused,
    codes,
    dynamic,
    floats,
    ints,
    pack,
    rounded,
    scales,
    unpack,
)

CACHE = 5, 2, 6, 16
SLOTS = [7, -1, 29, 0, 12]
PAGED = [(token, slot // 6, slot % 6) for token, slot in enumerate(SLOTS) if slot >= 0]
PACKED = pytest.mark.parametrize("packed", [True, False])


def keys_and_values(dtype, *lead):
    qkv = codes(*lead, 7, 16) if dtype == torch.int8 else floats(dtype, *lead, 7, 16)
    return qkv[..., 3:5, :], qkv[..., 5:, :]


def linear_case(dtype, packed):
    """(key and value, the arguments from `packed` on, lengths, and each (source, row, position) that is written)."""
    lengths, rows, firsts, sources = [3, 2, 0, 4, 1], [4, -1, 0, 1, 2], [3, 0, 6, 1, -1], [1, 0, 2, 0, 3]
    starts = [0, 3, 5, 5, 9, 10]
    places = [
        (starts[b] + t if packed else (b, sources[b] + t), rows[b], firsts[b] + t)
        for b in range(5)
        for t in range(lengths[b])
        if rows[b] >= 0 and firsts[b] >= 0
    ]
    tail = packed, None if packed else ints(sources), ints(rows), ints(firsts)
    return keys_and_values(dtype, *([10] if packed else [5, 4])), tail, ints(starts if packed else lengths), places


def stored(cache, x, places, convert=lambda token, position: token):
    expected = cache.double().clone()
    for source, row, position in places:
        expected[row, :, position] = convert(x[source].double(), position)
    return expected


@PACKED
def test_reshape_linear_cache(dtype, packed):
    for kind in (dtype, torch.int8):
        sides, tail, lengths, places = linear_case(kind, packed)
        caches = [codes(*CACHE).to(kind) for _ in sides]
        expected = [stored(cache, x, places) for cache, x in zip(caches, sides, strict=True)]
        assert tmo.reshape_linear_cache(*sides, *caches, lengths, 4, *tail) is None
        assert torch.equal(torch.stack(caches).double(), torch.stack(expected))


def test_linear_defaults_keys_alone_and_no_tokens(dtype):
    key, cache = floats(dtype, 2, 3, 2, 16), floats(dtype, *CACHE)
    expected = stored(cache, key, [((0, 0), 0, 0), ((1, 0), 1, 0), ((1, 1), 1, 1)])
    tmo.reshape_linear_cache(key, None, cache, None, ints([1, 2]), 2, False, None, None, None)
    tmo.reshape_linear_cache(key[0, :0], None, cache, None, ints([0]), 0, True, None, None, None)
    assert torch.equal(cache.double(), expected)


@PACKED
@pytest.mark.parametrize(("bits", "groups"), [(8, None), (4, 2)])
def test_quant_to_linear_cache(dtype, packed, bits, groups):
    sides, tail, lengths, places = linear_case(dtype, packed)
    old, old_scales = codes(2, *CACHE, bits=bits), scales(2, *CACHE[:3], groups or 1)
    caches = [pack(old[0], -1), pack(old[1], -2)] if bits == 4 else old.clone()
    new_scales = old_scales.clone()
    tmo.quant_to_linear_cache(*sides, *caches, *(new_scales if groups else new_scales[..., 0]), lengths, 4, *tail, bits)
    for i, x in enumerate(sides):
        values, scale = dynamic(x, bits, groups or 1)
        assert_codes(unpack(caches[i], -1 - i) if bits == 4 else caches[i], stored(old[i], values, places))
        assert_close(new_scales[i], stored(old_scales[i], scale, places), torch.float32)


def test_the_even_channel_takes_the_low_nibble(dtype):
    key, cache = torch.tensor([[[1, -2, 7, 0]]], dtype=dtype), codes(1, 1, 2, 2)
    tmo.quant_to_linear_cache(key, None, cache, None, scales(1, 1, 2), None, ints([0, 1]), 1, True, None, None, None, 4)
    assert cache.view(torch.uint8)[0, 0, 0].tolist() == [0xE1, 0x07]


@PACKED
@pytest.mark.parametrize("mode", [0, 1])
def test_offline_quant_to_linear_cache(dtype, packed, mode):
    sides, tail, lengths, places = linear_case(dtype, packed)
    old, scale = codes(2, *CACHE), scales(2, 2, 6 if mode else 16)
    caches, given = old.clone(), scale.clone()
    tmo.offline_quant_to_linear_cache(*sides, *caches, *given, lengths, 4, mode, *tail)
    for cache, was, x, s in zip(caches, old, sides, scale, strict=True):
        assert_codes(cache, stored(was, x, places, lambda x, p, s=s: rounded(x / (s[:, p, None] if mode else s))))
    assert torch.equal(given, scale)


def test_reshape_paged_cache(dtype):
    sides, old = keys_and_values(dtype, 5), floats(dtype, 2, *CACHE)
    caches = old.clone()
    assert tmo.reshape_paged_cache(*sides, *caches, ints(SLOTS)) is None
    for cache, was, x in zip(caches, old, sides, strict=True):
        assert torch.equal(cache.double(), stored(was, x, PAGED))


def test_quant_to_paged_cache(dtype):
    sides, old, old_scales = keys_and_values(dtype, 5), codes(2, *CACHE), scales(2, *CACHE[:3])
    caches, new_scales = old.clone(), old_scales.clone()
    tmo.quant_to_paged_cache(*sides, *caches, *new_scales, ints(SLOTS))
    for i, (values, scale) in enumerate(map(dynamic, sides)):
        assert_codes(caches[i], stored(old[i], values, PAGED))
        assert_close(new_scales[i], stored(old_scales[i], scale[..., 0], PAGED), torch.float32)


def test_offline_quant_to_paged_cache(dtype):
    sides, old, scale = keys_and_values(dtype, 5), codes(2, *CACHE), scales(2, 2, 16)
    caches = old.clone()
    tmo.offline_quant_to_paged_cache(*sides, *scale, ints(SLOTS), *caches)
    for i, x in enumerate(sides):
        assert_codes(caches[i], stored(old[i], rounded(x.double() / scale[i]), PAGED))


def coded(mode, bits):
    """Caches, scales, and the values [2, *CACHE] that they stand for."""
    values, scale = codes(2, *CACHE, bits=bits), scales(2, *(CACHE[:3] if mode else (2, 16)))
    caches = [pack(values[0], -1), pack(values[1], -2)] if bits == 4 else values
    return caches, scale, values.double() * (scale[..., None] if mode else scale[:, None, :, None])


@pytest.mark.parametrize(("mode", "bits"), [(0, 8), (1, 8), (1, 4)])
def test_dequant_from_linear_cache(dtype, mode, bits):
    (caches, scale, values), out = coded(mode, bits), floats(dtype, 2, 12, 2, 16)
    expected = out.double().clone()
    expected[:, 1:4], expected[:, 9:11] = values[:, 4, :, 3:].transpose(1, 2), values[:, 0, :, :2].transpose(1, 2)
    where = ints([1, 4, -1, 6, 7, 9]), ints([4, -1, 1, 1, 2, 0]), ints([3, 0, 0, -1, 5, 0])
    assert tmo.dequant_from_linear_cache(*out, *caches, *scale, ints([3, 2, 1, 1, 2, 2]), 3, *where, mode, bits) is None
    assert_close(out, expected, dtype)
    expected[0, :1], expected[0, 1:4] = values[0, 0, :, :1].transpose(0, 1), values[0, 1, :, :3].transpose(0, 1)
    keys_alone = out[0], None, caches[0], None, scale[0], None
    tmo.dequant_from_linear_cache(*keys_alone, ints([1, 3]), 3, None, None, None, mode, bits)
    assert_close(out, expected, dtype)


@pytest.mark.parametrize("mode", [0, 1])
def test_dequant_from_paged_cache(dtype, mode):
    (caches, scale, values), out = coded(mode, 8), floats(dtype, 2, 12, 2, 16)
    tables, expected = [[3, 1], [-1, -1], [4, -1]], out.double().clone()
    for b, first, length in ((0, 3, 8), (2, 0, 2)):
        for t in range(length):
            expected[:, first + t] = values[:, tables[b][t // 6], :, t % 6]
    tmo.dequant_from_paged_cache(*out, *caches, *scale, ints([8, 3, 2]), 8, ints([3, -1, 0]), ints(tables), mode)
    assert_close(out, expected, dtype)


def test_copy_blocks():
    old, mapping = codes(4, *CACHE), {0: [2, 4], 3: [1]}
    caches, expected = old.clone(), old[:, [0, 3, 0, 3, 0]]
    keys, values = tmo.copy_blocks_out_of_place(list(caches[:2]), list(caches[2:]), mapping)
    assert torch.equal(torch.stack(keys + values), expected)
    tmo.copy_blocks(list(caches), [], {})
    assert torch.equal(caches, old)
    assert tmo.copy_blocks(list(caches[:2]), list(caches[2:]), mapping) is None
    assert torch.equal(caches, expected)


def test_swap_blocks():
    dst, src = codes(3, 2, 6, 16), codes(*CACHE)
    expected = torch.stack([src[4], dst[1], src[0]])
    assert tmo.swap_blocks(dst, src, {4: 0, 0: 2}) is dst
    assert torch.equal(dst, expected)


def test_bad_writes():
    key, value = keys_and_values(torch.float16, 2, 4)
    call = {"key": key, "value": value, "key_cache": codes(*CACHE), "value_cache": codes(*CACHE), "packed": False}
    call |= {f"{side}_cache_quant_scale": scales(*CACHE[:3]) for side in ("key", "value")}
    call |= dict.fromkeys(["context_seq_offset", "cache_bs_id", "cache_seqlen_offset"])
    call |= {"context_lengths": ints([2, 4]), "max_context_len": 4}
    for name, bad in [
        ("max_context_len", 3),
        ("context_lengths", ints([2, -1])),
        ("cache_seqlen_offset", ints([0, 3])),
        ("cache_seqlen_offset", ints([0, 2**31 - 1])),
        ("context_seq_offset", ints([0, 1])),
        ("cache_bs_id", ints([0, 5])),
        ("value_cache_quant_scale", scales(2, 16)),
        ("value_cache_quant_scale", scales(*CACHE[:3], 3)),
        ("value", None),
        ("quant_bit", 2),
    ]:
        assert_refused(tmo.quant_to_linear_cache, call, name, **{name: bad})
    paged = {"k": key[0], "v": value[0], "k_cache": codes(*CACHE).half(), "v_cache": codes(*CACHE).half()}
    assert_refused(tmo.reshape_paged_cache, paged, "slot_mapping", slot_mapping=ints([0, 1, 2, 30]))
    assert_refused(tmo.reshape_paged_cache, paged, "v_cache", slot_mapping=ints([0, 1, 2, 3]), v_cache=None)


def test_bad_reads_and_copies():
    call = {
        "context_lengths": ints([7]),
        "max_context_len": 20,
        "context_seq_offset": None,
        "block_tables": ints([[0, 1]]),
    }
    for side in ("key", "value"):
        call |= {side: floats(torch.float16, 13, 2, 16), f"{side}_cache": codes(*CACHE)}
        call[f"{side}_cache_quant_scale"] = scales(2, 16)
    for name, bad in [
        ("block_tables", ints([[0, -1]])),
        ("context_lengths", ints([13])),
        ("context_seq_offset", ints([7])),
        ("value", floats(torch.float16, 13, 2, 8)),
        ("value_cache_quant_scale", scales(*CACHE[:3])),
        ("quant_bit", 4),
    ]:
        assert_refused(tmo.dequant_from_paged_cache, call, name, **{name: bad})
    copy = {"k_caches": [codes(*CACHE)], "v_caches": [], "block_mapping": {0: [1]}}
    for mapping in ({0: [5]}, {0: [1], 1: [2]}, {0: [1], 2: [1]}, {0: 1}, {0: [1.5]}):
        assert_refused(tmo.copy_blocks, copy, "block_mapping", block_mapping=mapping)
    assert_refused(tmo.copy_blocks, copy, "k_caches", k_caches=[])
    assert_refused(tmo.copy_blocks, copy, "v_caches", v_caches=copy["k_caches"] * 2)
    assert_refused(tmo.swap_blocks, {"dst": codes(2, 3), "src": codes(2, 4), "block_mapping": {0: 1}}, "dst")
