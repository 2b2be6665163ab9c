"""One head of one token, between float32 and the way a cache stores it."""

from .paging import Pages, Scales, row_in, scales_in
from .quantize import TINY, magnitude_bits
from .rows import WIDTH
from .simd import (
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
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
    primitive,
    round_to_int,
    store,
    store_part,
    where,
)


@inline
def _load_spaced(at: Ptr, stride: int, like: Vec, count: int) -> Vec:
    """`load_part` of elements that lie `stride` apart, as wide as `like`."""
    if stride == 1:
        return load_part(at, like.lanes, count)
    gathered = local(at.dtype, like.lanes)
    for lane in range(min(like.lanes, count)):
        copy(gathered + lane, at + lane * stride, 1)
    return load_part(gathered, like.lanes, count)


@inline
def _store_spaced(at: Ptr, stride: int, x: Vec, count: int) -> None:
    if stride == 1:
        store_part(at, x, count)
    else:
        narrowed = local(at.dtype, x.lanes)
        store(narrowed, x)
        for lane in range(min(x.lanes, count)):
            copy(at + lane * stride, narrowed + lane, 1)


@inline
def _scales_at(scales: Scales, at: Ptr, channel: int, size: int) -> Vec:
    """Of a vector of channels."""
    if scales.spread == "head":
        return load(at, 1)
    if scales.spread == "vectors":
        return load(at + channel // scales.group_size * scales.group_stride, 1)
    if scales.spread == "channel":
        return load_part(at + channel, WIDTH, size - channel)
    gathered = local(F32, WIDTH)
    for lane in range(WIDTH):
        gathered[lane] = at[min(channel + lane, size - 1) // scales.group_size * scales.group_stride]
    return load(gathered, WIDTH)


@primitive
def _split_nibbles(pairs: Vec) -> Vec:
    wide = cast(bitcast(pairs, U8), U16)
    return cast(bitcast((wide << 4 & 0x00F0) | (wide << 8 & 0xF000), I8), I32) >> 4


@primitive
def _join_nibbles(codes: Vec) -> Vec:
    pairs = bitcast(cast(codes, I8), I16)
    return cast((pairs & 0x0F) | (pairs >> 4 & 0xF0), I8)


@inline
def decode(to: Ptr, vector_stride: int, cache: Pages, page: int, head: int, row: int, count: int) -> None:
    """Writes `count` channels as vectors that start `vector_stride` apart. Those past the head's size are zeros."""
    at, stride, size, whole = row_in(cache, page, head, row), cache.channel_stride, cache.size, full(0, F32, WIDTH)
    for i in range(0, count, WIDTH):
        if cache.nibbles == -1:
            pairs = _load_spaced(at + (i >> 1) * stride, stride, full(0, F32, WIDTH // 2), (size - i) >> 1)
            values = cast(_split_nibbles(pairs), F32)
        elif cache.nibbles == -2:
            pairs = _load_spaced(at + i * stride, stride, whole, size - i)
            values = cast(cast(pairs, I32) << (28 - 4 * (row & 1)) >> 28, F32)
        else:
            values = cast(_load_spaced(at + i * stride, stride, whole, size - i), F32)
        if cache.scales is not None and i < size:
            values *= _scales_at(cache.scales, scales_in(cache.scales, page, head, row), i, size)
        store_part(to, values, count - i)
        to += vector_stride


@inline
def _scale_groups(values: Ptr, size: int, scales: Scales, at: Ptr) -> None:
    """Sets each group's scale, and divides its values by it."""
    for start in range(0, size, scales.group_size):
        stop, peaks = start + scales.group_size, full(0, I32, WIDTH)
        for i in range(start, stop, WIDTH):
            peaks = maximum(peaks, magnitude_bits(load_part(values + i, WIDTH, stop - i)))
        peak = bitcast(max_lanes(peaks), F32)
        inverse = where(peak > TINY, scales.largest_code / peak, 0.0)
        for i in range(start, stop, WIDTH):
            store_part(values + i, load_part(values + i, WIDTH, stop - i) * inverse, stop - i)
        store(at, peak / scales.largest_code)
        at += scales.group_stride


@primitive
def _four_bits(x: Vec) -> Vec:
    return round_to_int(minimum(maximum(x, -8.0), 7.0)) & 15


@inline
def encode(cache: Pages, page: int, head: int, row: int, values: Ptr) -> None:
    """Spoils `values`, which are float32 and followed by a vector of readable memory."""
    at, stride, size = row_in(cache, page, head, row), cache.channel_stride, cache.size
    if cache.scales is not None and not cache.scales.static:
        _scale_groups(values, size, cache.scales, scales_in(cache.scales, page, head, row))
    for i in range(0, size, WIDTH):
        x = load(values + i, WIDTH)
        if cache.scales is not None and cache.scales.static:
            scales = _scales_at(cache.scales, scales_in(cache.scales, page, head, row), i, size)
            x = where(scales == 0.0, 0.0, x / scales)
        if cache.nibbles == -1:
            _store_spaced(at + (i >> 1) * stride, stride, _join_nibbles(_four_bits(x)), (size - i) >> 1)
        elif cache.nibbles == -2:
            shift = 4 * (row & 1)
            other = cast(_load_spaced(at + i * stride, stride, x, size - i), I32) & (0xF0 >> shift)
            _store_spaced(at + i * stride, stride, other | (_four_bits(x) << shift), size - i)
        else:
            _store_spaced(at + i * stride, stride, x, size - i)
