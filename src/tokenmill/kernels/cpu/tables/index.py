"""From keys to entries, by open addressing.

A bucket is 0, or the top half of the key's hash above its entry's number + 1. So a probe reads an entry only when it
has all but found the key. An entry is half a cache line: key, count and step as int64, then row and flags as int32.
"""

from typing import Any, NamedTuple

from ..jit import Kernel
from ..simd import (
    I32,
    I64,
    U64,
    Buffer,
    Ptr,
    cast,
    compare_and_swap,
    inline,
    item,
    prefetch,
    primitive,
    split_mix,
    view,
)

KEY = 0
COUNT = 1
STEP = 2
ENTRY_WORDS = 4
ROW, FLAGS = 6, 7  # counted in int32
USED = 1
CHANGED = 2
EXPORTED = 4
PINNED = 8
NO_ROW = -1
NEEDS_ROW = -2
KEYS_PER_TASK = 1024
AHEAD = 8  # keys between asking for memory and using it
_LOW_HALF = (1 << 32) - 1


@primitive
def _hashed(key: Any, salt: Any) -> Any:
    return item(cast(split_mix(cast(key, U64) ^ cast(salt, U64)), I64))


@inline
def own_keys(task: int, count: int) -> range:
    return range(task * KEYS_PER_TASK, min((task + 1) * KEYS_PER_TASK, count))


def tasks_for(count: int) -> int:
    return -(-count // KEYS_PER_TASK)


class Index(NamedTuple):
    buckets: Buffer
    mask: int  # their number, a power of two, less 1
    salt: int  # random, so that no set of keys collides in every process
    entries: Buffer


class Search(NamedTuple):
    known: Index
    size: int
    keys: Buffer
    found: Buffer  # each key's entry, or -1


@Kernel
def find_entries(a: Search, task: int, scratch: Ptr) -> None:
    """Three passes, so that the misses of each overlap: to the buckets, to the entries, and the search itself."""
    index = a.known
    for first in range(task * KEYS_PER_TASK, min((task + 1) * KEYS_PER_TASK, a.size), 32):
        stop = min(first + 32, a.size)
        for i in range(first, stop):
            a.found[i] = _hashed(a.keys[i], index.salt)
            prefetch(index.buckets + (a.found[i] & index.mask))
        for i in range(first, stop):
            prefetch(index.entries + ((index.buckets[a.found[i] & index.mask] & _LOW_HALF) - 1) * ENTRY_WORDS)
        for i in range(first, stop):
            tag = a.found[i] >> 32
            place = a.found[i] & index.mask
            bucket = index.buckets[place]
            while bucket != 0:
                if bucket >> 32 == tag and index.entries[((bucket & _LOW_HALF) - 1) * ENTRY_WORDS + KEY] == a.keys[i]:
                    break
                place = (place + 1) & index.mask
                bucket = index.buckets[place]
            a.found[i] = (bucket & _LOW_HALF) - 1


class Addition(NamedTuple):
    known: Index
    size: int
    entries: Buffer  # whose keys are not in the index yet


@Kernel
def add_entries(a: Addition, task: int, scratch: Ptr) -> None:
    index = a.known
    for i in own_keys(task, a.size):
        upcoming = index.entries[a.entries[min(i + AHEAD, a.size - 1)] * ENTRY_WORDS + KEY]
        prefetch(index.buckets + (_hashed(upcoming, index.salt) & index.mask))
        code = _hashed(index.entries[a.entries[i] * ENTRY_WORDS + KEY], index.salt)
        place = code & index.mask
        bucket = code >> 32 << 32 | a.entries[i] + 1
        while index.buckets[place] != 0 or compare_and_swap(index.buckets + place, 0, bucket) != 0:
            place = (place + 1) & index.mask


class Visit(NamedTuple):
    entries: Buffer
    size: int
    found: Buffer  # all different, or -1
    step: int
    oldest: int  # an entry whose step is lower has expired
    occurrences: Buffer | None  # given in training, where they are counted
    admission: int
    updating: bool
    rows: Buffer  # receives each key's row, NO_ROW or NEEDS_ROW
    released: Buffer  # in training: the row that an expired key gives up, or NO_ROW


@Kernel
def visit_entries(a: Visit, task: int, scratch: Ptr) -> None:
    """An expired key is as good as gone, whether or not it has been swept away yet."""
    for i in own_keys(task, a.size):
        prefetch(a.entries + a.found[min(i + AHEAD, a.size - 1)] * ENTRY_WORDS)
        a.rows[i] = NO_ROW
        if a.found[i] < 0:
            continue
        entry = a.entries + a.found[i] * ENTRY_WORDS
        halves = view(entry, I32)
        expired = entry[STEP] < a.oldest and halves[FLAGS] & PINNED == 0
        if a.occurrences is not None:
            a.released[i] = NO_ROW
            if expired:
                a.released[i] = halves[ROW]
                halves[ROW] = NO_ROW
                entry[COUNT] = 0
            entry[COUNT] += a.occurrences[i]
            entry[STEP] = a.step
            a.rows[i] = NEEDS_ROW if halves[ROW] < 0 and entry[COUNT] >= a.admission else halves[ROW]
        elif not expired:
            a.rows[i] = halves[ROW]
            if a.updating:
                entry[STEP] = a.step
                halves[FLAGS] |= CHANGED


class Batch(NamedTuple):
    size: int
    keys: Buffer
    mask: int  # for a table of int32 in the scratch memory, with at least twice as many places as keys
    salt: int
    unique: Buffer  # in order of first appearance
    inverse: Buffer  # each key's place among those
    starts: Buffer  # [size + 2]: where each one's occurrences start in `order`. The last is how many there are
    order: Buffer  # positions of the keys, in order of `inverse`


@Kernel
def deduplicate(a: Batch, task: int, scratch: Ptr) -> None:
    seen = view(scratch, I32)
    found = 0
    for place in range(a.mask + 1):
        seen[place] = -1
    for i in range(a.size):
        key = a.keys[i]
        place = _hashed(key, a.salt) & a.mask
        while seen[place] >= 0 and a.unique[seen[place]] != key:
            place = (place + 1) & a.mask
        if seen[place] < 0:
            seen[place] = found
            a.unique[found] = key
            a.starts[found + 1] = 0
            found += 1
        a.inverse[i] = seen[place]
        a.starts[seen[place] + 1] += 1
    total = 0
    for j in range(1, found + 1):  # each becomes the start of the run before it, and grows to that run's end below
        size = a.starts[j]
        a.starts[j] = total
        total += size
    for i in range(a.size):
        a.order[a.starts[a.inverse[i] + 1]] = i
        a.starts[a.inverse[i] + 1] += 1
    a.starts[0] = 0
    a.starts[a.size + 1] = found
