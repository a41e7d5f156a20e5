"""Sort each token's K ids, so that repeats are adjacent and a slice's ids are contiguous.

An id and its position among the K are packed into one int64 key, so a token's keys are distinct.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div, next_power_of_two
from flce.operands import Array
from flce.runtime.launch import Launch, TokenRange

NO_KEY = tl.constexpr(2**63 - 1)  # the key of an ignored id, which sorts after every class
_PAIRS = tl.constexpr(512)  # compared at once


@triton.jit
def id_and_position(keys: tl.tensor) -> tl.tuple:
    return (keys >> 32).to(tl.int32), keys.to(tl.int32)


@triton.jit
def ids_below(
    keys: tl.tensor,  # (tokens, 1): where each token's keys start
    present: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    PROBES: tl.constexpr,
) -> tl.tensor:
    """Return how many ids of each token are less than `bound`, by a PROBES-ary search."""
    found, step = tl.zeros(present.shape, tl.int32), tl.maximum(count, 2)
    while step > 1:
        step = tl.cdiv(step, PROBES)
        probes = found[:, None] + (1 + tl.arange(0, PROBES))[None, :] * step - 1
        ids = id_and_position(tl.load(keys + probes, present[:, None] & (probes < count), NO_KEY))[
            0
        ]
        found += tl.sum((ids < bound).to(tl.int32), 1) * step
    return found


@triton.jit(do_not_specialize=["ignore_index", "token_count", "count", "levels", "block_tokens"])
def _sort_targets(
    ids: tl.tensor,
    out: tl.tensor,
    ignore_index: tl.tensor,
    token_count: tl.tensor,
    count: tl.tensor,
    levels: tl.tensor,
    block_tokens: tl.tensor,
) -> None:
    """A bitonic sort in global memory. Unlike `tl.sort`, it compiles once for every K.

    Every exchange puts the smaller key first, so the positions past K need no padding.
    """
    first_token = tl.program_id(0).to(tl.int64) * block_tokens
    block_tokens = tl.maximum(tl.minimum(token_count - first_token, block_tokens), 0).to(tl.int32)
    ids, out = ids + first_token * count, out + first_token * count
    for start in range(0, block_tokens * count, _PAIRS):
        at = start + tl.arange(0, _PAIRS)
        inside = at < block_tokens * count
        loaded = tl.load(ids + at, mask=inside, other=0)
        tl.store(
            out + at, tl.where(loaded == ignore_index, NO_KEY, loaded << 32 | at % count), inside
        )

    last = (1 << levels) - 1
    for level in range(levels):
        for step in range(level + 1):
            distance = 1 << (level - step)
            flipped = tl.where(step == 0, 2 * distance - 1, distance)  # a merge starts mirrored
            tl.debug_barrier()
            for start in range(0, block_tokens << (levels - 1), _PAIRS):
                pairs = start + tl.arange(0, _PAIRS)
                padded = 2 * pairs - (pairs & (distance - 1))
                tokens, low, high = padded >> levels, padded & last, (padded ^ flipped) & last
                keys, inside = out + tokens * count, (tokens < block_tokens) & (high < count)
                left, right = tl.load(keys + low, inside, 0), tl.load(keys + high, inside, 0)
                tl.store(keys + low, right, mask=right < left)
                tl.store(keys + high, left, mask=right < left)


def sort_targets(ids: Array, tokens: TokenRange, ignore_index: int, out: Array) -> Launch:
    """Both arrays are (N, K), dense and int64."""
    count = ids.shape[1]
    padded = next_power_of_two(count)
    block_tokens = ceil_div(2 * _PAIRS.value, padded)
    return Launch(
        _sort_targets, (ceil_div(tokens.most, block_tokens),),
        ids, out, ignore_index, tokens.stop, count, padded.bit_length() - 1, block_tokens,
        num_warps=8,
    )  # fmt: skip
