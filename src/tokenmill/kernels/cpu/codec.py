"""Converts one head of one token between float32 and the KV cache's format: floats, FP8, int8 or int4."""

from .paging import Pages, Scales, head_dim_of, row_in, scales_in
from .quantize import TINY, magnitude_bits
from .rows import WIDTH
from .simd import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    Const,
    Ptr,
    Vec,
    bitcast,
    cast,
    copy,
    full,
    inline,
    load,
    load_part,
    local,
    max_lanes,
    maximum,
    minimum,
    prefetch,
    primitive,
    round_to_int,
    split_lanes,
    store,
    store_part,
    view,
    where,
)

_MAX_PREFETCH_BYTES = 4096  # of a long row. The processor foresees the rest


@inline
def prefetch_elements(at: Ptr, count: int) -> None:
    for i in range(0, min(count * at.dtype.size, _MAX_PREFETCH_BYTES), CACHE_LINE):
        prefetch(view(at, U8) + i)


@inline
def prefetch_head(cache: Pages, page: int, head: int, row: int) -> None:
    if cache.contiguous:
        prefetch_elements(
            row_in(cache, page, head, row), head_dim_of(cache) >> 1 if cache.nibbles == -1 else head_dim_of(cache)
        )
    if cache.scales is not None and not cache.scales.static:
        prefetch(scales_in(cache.scales, page, head, row))


@inline
def _load_channels(cache: Pages, row: Ptr, first: int, lanes: Const, count: int) -> Vec:
    if cache.contiguous:
        return load_part(row + first, lanes, count)
    gathered = local(row.dtype, lanes)
    for lane in range(min(lanes, count)):
        copy(gathered + lane, row + (first + lane) * cache.channel_stride, 1)
    return load_part(gathered, lanes, count)


@inline
def _store_channels(cache: Pages, row: Ptr, first: int, x: Vec, count: int) -> None:
    if cache.contiguous:
        store_part(row + first, x, count)
        return
    narrowed = local(row.dtype, x.lanes)
    store(narrowed, x)
    for lane in range(min(x.lanes, count)):
        copy(row + (first + lane) * cache.channel_stride, narrowed + lane, 1)


@inline
def _channel_scales(cache: Pages, scales: Scales, at: Ptr, stride: int, channel: int) -> Vec:
    """Returns the scale of each channel of a vector, given a pointer to one for each group."""
    if scales.granularity == "head":
        return load(at, 1)
    if scales.granularity == "vectors":
        return load(at + channel // scales.group_size * stride, 1)
    if scales.granularity == "channel":
        return load_part(at + channel, cache.lanes, head_dim_of(cache) - channel)
    gathered = local(F32, cache.lanes)
    for lane in range(cache.lanes):
        gathered[lane] = at[min(channel + lane, head_dim_of(cache) - 1) // scales.group_size * stride]
    return load(gathered, cache.lanes)


@primitive
def _split_nibbles(pairs: Vec) -> Vec:
    wide = cast(bitcast(pairs, U8), U16)
    return cast(bitcast((wide << 4 & 0x00F0) | (wide << 8 & 0xF000), I8), I32) >> 4


@primitive
def _join_nibbles(codes: Vec) -> Vec:
    pairs = bitcast(cast(codes, I8), I16)
    return cast((pairs & 0x0F) | (pairs >> 4 & 0xF0), I8)


@primitive
def _store_vectors(to: Ptr, vector_stride: int, values: Vec, count: int) -> None:
    for i, part in enumerate(split_lanes(values, WIDTH)):
        store_part(to + i * vector_stride, part, count - i * WIDTH)


@inline
def read_head(to: Ptr, vector_stride: int, cache: Pages, page: int, head: int, row: int, count: int) -> None:
    """Dequantises `count` channels into vectors that start `vector_stride` apart. Those past head_dim are zeros."""
    at = row_in(cache, page, head, row)
    head_dim = head_dim_of(cache)
    for i in range(0, count, cache.lanes):
        if cache.nibbles == -1:
            values = cast(_split_nibbles(_load_channels(cache, at, i >> 1, cache.lanes // 2, (head_dim - i) >> 1)), F32)
        elif cache.nibbles == -2:
            pairs = _load_channels(cache, at, i, cache.lanes, head_dim - i)
            values = cast(cast(pairs, I32) << (28 - 4 * (row & 1)) >> 28, F32)
        else:
            values = cast(_load_channels(cache, at, i, cache.lanes, head_dim - i), F32)
        if cache.scales is not None and i < head_dim:
            values *= _channel_scales(
                cache, cache.scales, scales_in(cache.scales, page, head, row), cache.scales.group_stride, i
            )
        _store_vectors(to, vector_stride, values, count - i)
        to += cache.lanes // WIDTH * vector_stride


@inline
def _find_scales(cache: Pages, scales: Scales, at: Ptr, values: Ptr, inverses: Ptr) -> None:
    """Stores each group's absmax scale at `at`, and its reciprocal in `inverses`."""
    group_size = head_dim_of(cache) if scales.granularity == "head" else scales.group_size
    for start in range(0, head_dim_of(cache), group_size):
        stop = start + group_size
        maxima = full(0, I32, cache.lanes)
        for i in range(start, stop, cache.lanes):
            maxima = maximum(maxima, magnitude_bits(load_part(values + i, cache.lanes, stop - i)))
        amax = bitcast(max_lanes(maxima), F32)
        store(inverses, where(amax > TINY, scales.largest_code / amax, 0.0))
        store(at, amax / scales.largest_code)
        at = at + scales.group_stride
        inverses = inverses + 1


@primitive
def _round_to_int4(x: Vec) -> Vec:
    return round_to_int(minimum(maximum(x, -8.0), 7.0)) & 15


@inline
def write_head(cache: Pages, page: int, head: int, row: int, values: Ptr, inverse_scales: Ptr) -> None:
    """Quantises one head's `values` into the cache. `inverse_scales` is scratch, with a float32 for each channel."""
    at = row_in(cache, page, head, row)
    head_dim = head_dim_of(cache)
    if cache.scales is not None and not cache.scales.static:
        _find_scales(cache, cache.scales, scales_in(cache.scales, page, head, row), values, inverse_scales)
    for i in range(0, head_dim, cache.lanes):
        x = load_part(values + i, cache.lanes, head_dim - i)
        if cache.scales is not None and cache.scales.static:
            divisors = _channel_scales(
                cache, cache.scales, scales_in(cache.scales, page, head, row), cache.scales.group_stride, i
            )
            x = where(divisors == 0.0, 0.0, x / divisors)
        elif cache.scales is not None:
            x *= _channel_scales(cache, cache.scales, inverse_scales, 1, i)
        if cache.nibbles == -1:
            _store_channels(cache, at, i >> 1, _join_nibbles(_round_to_int4(x)), (head_dim - i) >> 1)
        elif cache.nibbles == -2:
            shift = 4 * (row & 1)
            other = cast(_load_channels(cache, at, i, cache.lanes, head_dim - i), I32) & (0xF0 >> shift)
            _store_channels(cache, at, i, other | (_round_to_int4(x) << shift), head_dim - i)
        else:
            _store_channels(cache, at, i, x, head_dim - i)
