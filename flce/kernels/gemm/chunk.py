"""Order the tokens so that the counted ones come first, and describe a chunk of that order.

The count stays on the device, so the GEMMs skip ignored tokens without a host synchronization.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.elementwise import INFINITY
from flce.kernels.rows.token_terms import check_labels
from flce.kernels.rows.totals import write_scale
from flce.operands import Array, Criterion, Mean
from flce.runtime.launch import TOKENS, WITH_ASSERTS, Dynamic, Launch, TokenRange

_BLOCK = 4096


class TokenOrder(NamedTuple):
    tokens: Array  # (N,) int64: the counted tokens in their order, then the ignored ones
    counts: Array  # two int32 that stay on the device: how many tokens count, and N


class Chunk(NamedTuple):
    """`size` entries of the order. Row r of a chunk's buffers is token order.tokens[start + r]."""

    order: TokenOrder
    start: int
    size: int


# Kernels take a chunk as three arguments, since Triton specializes on values inside a tuple.
CHUNK_BOUNDS = ["start", "size"]


@triton.jit
def live_rows(order: TokenOrder, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return how many rows of a chunk hold counted tokens."""
    return tl.minimum(tl.maximum(tl.load(order.counts) - start, 0), size)


@triton.jit
def present_rows(order: TokenOrder, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return how many rows of a chunk hold tokens. A plan's last chunk may reach past N."""
    return tl.minimum(tl.load(order.counts + 1) - start, size)


@triton.jit(do_not_specialize=["most_counted", "first_token", "stop"])
def _order_tokens(
    most_counted: tl.tensor,
    criterion: Criterion,
    temperatures: "tl.tensor | None",
    order: TokenOrder,
    first_token: tl.tensor,
    stop: tl.tensor,
    vocab: "tl.tensor | None",
    mean: Mean,  # None unless SCALED
    SCALED: tl.constexpr,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    total, token_count = 0, stop - first_token
    for start in range(0, token_count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tokens, present = first_token + offsets, offsets < token_count
        counted = present.to(tl.int32)
        if criterion.target is not None:
            labels = tl.load(criterion.target + tokens, mask=present, other=criterion.ignore_index)
            if vocab is None:
                counted = (labels != criterion.ignore_index).to(tl.int32)
            else:
                counted = check_labels(labels, criterion, vocab).to(tl.int32)
        if temperatures is not None:
            temperature = tl.load(temperatures + tokens, mask=counted == 1, other=1.0)
            is_valid = (temperature > 0.0) & (temperature < INFINITY)
            tl.device_assert(is_valid, "flce: a temperature is not positive and finite")
        counted_before = total + tl.cumsum(counted, 0) - counted
        from_the_end = token_count - 1 - (offsets - counted_before)
        positions = tl.where(counted == 1, counted_before, from_the_end)
        tl.store(order.tokens + positions, tokens, mask=present)
        total += tl.sum(counted, 0)
    tl.device_assert(total <= most_counted, "flce: more tokens count than max_counted allows")
    tl.store(order.counts, total)
    tl.store(order.counts + 1, token_count)
    if SCALED:
        write_scale(mean, token_count, vocab, MEAN)


def order_tokens(
    criterion: Criterion,
    temperatures: Array | None,  # only validated
    order: TokenOrder,
    tokens: TokenRange,
    vocab: int | None,  # None if the labels only say which tokens to ignore
    mean: Mean | None = None,
    is_mean: bool = False,
    most_counted: Dynamic = TOKENS,  # the kernel asserts that no more tokens count
) -> Launch:
    """Fill `order`. Also write the mean's scale, which saves a small call one launch."""
    return Launch(
        _order_tokens, (1,), most_counted, criterion, temperatures, order, tokens.start,
        tokens.stop, vocab, mean, SCALED=mean is not None, MEAN=mean is not None and is_mean,
        BLOCK=_BLOCK, num_warps=16, **WITH_ASSERTS,
    )  # fmt: skip
