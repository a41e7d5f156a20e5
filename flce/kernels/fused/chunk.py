"""A chunk of tokens, in the order that puts the counted ones first."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flce.kernels.launch import WITH_ASSERTS
from flce.kernels.token_terms import check_labels
from flce.operands import Criterion

_BLOCK = 4096


class TokenOrder(NamedTuple):
    tokens: Tensor  # (N,) int64: the counted tokens in their order, then the ignored ones
    counted: Tensor  # a scalar that stays on the device


class Chunk(NamedTuple):
    """`size` places of the order, from `start`. Row r of a chunk's buffers is place start + r."""

    order: TokenOrder
    start: int
    size: int


# Kernels take a chunk as three arguments, since Triton compiles for the values inside a tuple.
CHUNK_BOUNDS = ["start", "size"]


@triton.jit
def live_rows(order: TokenOrder, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return how many rows of a chunk hold counted tokens."""
    return tl.minimum(tl.maximum(tl.load(order.counted) - start, 0), size)


@triton.jit(do_not_specialize=["token_count"])
def _order_tokens(
    criterion: Criterion,
    order: TokenOrder,
    token_count: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    total = 0
    for start in range(0, token_count, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        present = tokens < token_count
        labels = tl.load(criterion.target + tokens, mask=present, other=criterion.ignore_index)
        counted = check_labels(labels, criterion, vocab).to(tl.int32)
        counted_before = total + tl.cumsum(counted, 0) - counted
        from_the_end = token_count - 1 - (tokens - counted_before)
        places = tl.where(counted == 1, counted_before, from_the_end)
        tl.store(order.tokens + places, tokens, mask=present)
        total += tl.sum(counted, 0)
    tl.store(order.counted, total)


def order_tokens(criterion: Criterion, vocab: int) -> TokenOrder:
    target = criterion.target
    order = TokenOrder(torch.empty_like(target), target.new_empty((), dtype=torch.int32))
    _order_tokens[(1,)](
        criterion, order, target.shape[0], vocab, BLOCK=_BLOCK, num_warps=16, **WITH_ASSERTS
    )
    return order
