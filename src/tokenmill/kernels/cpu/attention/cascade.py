"""Finds the decoding sequences that begin with the same pages, and so can attend to those together (cascade attention).

The page table alone shows the sharing, so a recorded step stays valid as sequences come and go. The result is a table
with an entry for each sequence. The first sequence of a *cascade* leads it, and the others are linked behind it.
"""

from ..rows import row_at
from ..simd import I64, Ptr, divide, inline, local, routine
from .problem import KV_BLOCK, AttentionArgs
from .queries import decode_blocks, keys_of, row_count

SHARED_BLOCKS = 0  # of a leader; 0 for a sequence that is alone, and `FOLLOWS` for any other
NEXT_MEMBER = 1  # 0 after the last
ENTRY = 2
FOLLOWS = -1

_LOOKAHEAD = 32  # sequences among which a leader seeks its followers, so that the search is linear in the batch


@routine
def _whole_blocks(a: AttentionArgs, sequence: int) -> int:
    """Returns how many blocks, from the very first, every row of a decoding sequence sees in full."""
    rows = row_count(a, sequence)
    if a.kv_starts is not None or rows == 0 or rows > a.max_decode_rows or keys_of(a, sequence, rows - 1)[0] > 0:
        return 0
    return max(keys_of(a, sequence, 0)[1], 0) // KV_BLOCK


@inline
def _common_blocks(a: AttentionArgs, leader: int, blocks: int, other: int) -> int:
    """Returns how many of the leader's first `blocks` are whole blocks of another sequence, in the same pages."""
    ours = row_at(a.page_table, leader)
    theirs = row_at(a.page_table, other)
    if ours[0] != theirs[0]:
        return 0
    keys = min(blocks, _whole_blocks(a, other)) * KV_BLOCK
    page = 0
    while page * a.k.page_size < keys and ours[page] == theirs[page]:
        page += 1
    return divide(min(page * a.k.page_size, keys), KV_BLOCK)[0]  # type: ignore[no-any-return]


@routine
def find_cascades(a: AttentionArgs, cascades: Ptr, total_blocks: int) -> None:
    """Fills `cascades` [sequences, ENTRY], given the blocks that all decoding sequences and KV heads read.

    One thread runs a cascade's KV head, so a cascade holds at most a chunk of rows and half of a thread's fair share.
    """
    for i in range(a.sequences * ENTRY):
        cascades[i] = 0
    common = local(I64, _LOOKAHEAD)
    for leader in range(a.sequences - 1):
        blocks = _whole_blocks(a, leader)
        if blocks == 0 or cascades[leader * ENTRY + SHARED_BLOCKS] == FOLLOWS:
            continue
        candidates = min(_LOOKAHEAD, a.sequences - leader - 1)
        longest = 0
        for i in range(candidates):
            taken = cascades[(leader + 1 + i) * ENTRY + SHARED_BLOCKS] == FOLLOWS
            common[i] = 0 if taken else _common_blocks(a, leader, blocks, leader + 1 + i)
            longest = max(longest, common[i])
        rows = row_count(a, leader)
        load = decode_blocks(a, leader)[1]
        last = leader
        for i in range(candidates if longest else 0):
            other = leader + 1 + i
            if 4 * common[i] < 3 * longest:
                continue  # it would shorten the prefix of all the others
            rows += row_count(a, other)
            load += decode_blocks(a, other)[1]
            if rows > a.chunk_rows or 2 * a.threads * load > total_blocks:
                break
            blocks = min(blocks, common[i])
            cascades[leader * ENTRY + SHARED_BLOCKS] = blocks
            cascades[other * ENTRY + SHARED_BLOCKS] = FOLLOWS
            cascades[last * ENTRY + NEXT_MEMBER] = other
            last = other
