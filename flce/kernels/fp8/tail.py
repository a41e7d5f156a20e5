"""The tail of E in FP8, written over E itself, once for each product.

Tensor cores read FP8 only along the sum. So each square of E, 128 tokens by 128 classes, becomes
two in its own bytes: on the left as it is, in e4m3, for dX; on the right transposed, in e5m2, whose
range also holds the rare classes, for dW.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import FP8_DEPTH
from flce.kernels.elementwise import load_wide
from flce.kernels.fp8.formats import E4M3_LARGEST, E5M2_LARGEST, TINY, as_byte, to_fp8
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.tiles import BLOCK_N, stacked, tile_pitch
from flce.kernels.interpreter import await_predecessor, fast_reciprocal, widen
from flce.operands import Array
from flce.runtime.launch import PDL, Launch, TmaDescriptor

SIDE = tl.constexpr(FP8_DEPTH)
_SCANNED_ROWS = tl.constexpr(1024)
# The root mean square of a product's relative error: of e4m3 by e4m3, and of e5m2 by e4m3.
_INPUT_ERROR, _WEIGHT_ERROR = tl.constexpr(0.037), tl.constexpr(0.059)


class ClassTail(NamedTuple):
    """With the transposed copy, the tail of the logit gradient is `unit` times that copy."""

    unit: Array  # a scalar
    sums: Array  # (classes rounded up,): over the tokens, before rounding, in that unit


def in_bytes(exps: Array, dtype: torch.dtype, rows: int) -> TmaDescriptor:
    """Describe the FP8 squares. `square_at` says where each lies."""
    tall = stacked(exps, rows, FP8_DEPTH)[0].matrix
    return TmaDescriptor(
        tall.recast(dtype, (len(tall), tall.shape[1] * tall.itemsize)), rows, FP8_DEPTH
    )


@triton.jit
def square_at(strip: tl.tensor, token: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """Return the row and the byte of the left square of a strip of classes."""
    return strip // 2 * pitch + token, strip % 2 * 2 * SIDE


@triton.jit
def _largest_term(limit: tl.tensor, row_scale: tl.tensor, live: tl.tensor) -> tl.tensor:
    largest = tl.full((_SCANNED_ROWS,), TINY, tl.float32)
    for first in range(0, live, _SCANNED_ROWS):
        rows = first + tl.arange(0, _SCANNED_ROWS)
        own = load_wide(limit + rows, rows < live) * load_wide(row_scale + rows, rows < live)
        largest = tl.maximum(largest, tl.abs(own))
    return tl.max(largest, 0)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "first_term"])
def _narrow_tail(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    exps: tl.tensor,
    pitch: tl.tensor,
    by_token: "tl.tensor | None",  # E's memory as e4m3
    by_class: "tl.tensor | None",  # and as words
    limit: tl.tensor,
    row_scale: tl.tensor,
    tail: ClassTail,  # None when `by_class` is
    excess_error: tl.tensor,
    first_term: tl.tensor,
) -> None:
    await_predecessor()
    live, strip = live_rows(order, start, size), tl.program_id(0)
    fourths, columns = tl.arange(0, SIDE // 4), tl.arange(0, SIDE)
    sums = tl.zeros((SIDE // 4, SIDE), tl.float32)
    squares = tl.zeros_like(sums)
    if by_class is not None:
        unit = _largest_term(limit, row_scale, live) / E5M2_LARGEST
        tl.store(tail.unit, unit, mask=strip == 0)
        lift = 1.0 / unit
    for token in range(0, live, SIDE):
        row, byte = square_at(strip, token, pitch)
        square = tl.cast(row, tl.int64) * 2 + byte // BLOCK_N  # so many half rows come before it
        parts = ()  # type: tuple[tl.tensor, ...]
        words = tl.zeros((SIDE // 4, SIDE), tl.int32)
        for place in tl.static_range(4):
            at = (4 * fourths + place)[:, None] * BLOCK_N + columns[None, :]
            parts += (tl.load(exps + square * SIDE + at),)
        tl.debug_barrier()  # other threads overwrite what these have read
        for place in tl.static_range(4):
            rows, terms = 4 * fourths[:, None] + place, widen(parts[place])
            scale = tl.load(row_scale + token + rows)
            squares += (terms * scale) * (terms * scale)
            if by_token is not None:
                lifted = terms * (E4M3_LARGEST * fast_reciprocal(tl.load(limit + token + rows)))
                at = rows * (2 * BLOCK_N) + columns[None, :]
                tl.store(by_token + square * (2 * SIDE) + at, to_fp8(lifted, tl.float8e4nv))
            if by_class is not None:
                terms *= scale * lift
                sums += terms
                words |= as_byte(terms, tl.float8e5, place)
        if by_class is not None:
            at = columns[None, :] * (BLOCK_N // 2) + fourths[:, None]
            tl.store(by_class + square * (SIDE // 2) + SIDE // 4 + at, words)
    if by_class is not None:
        tl.store(tail.sums + strip * SIDE + columns, tl.sum(sums, 0))
    error = _INPUT_ERROR if by_class is None else _WEIGHT_ERROR
    squared_error = tl.sum(tl.sum(squares, 1), 0) * error * error
    tl.atomic_add(excess_error + first_term + strip, squared_error, sem="relaxed")


def narrow_tail(
    chunk: Chunk,
    exps: Array,
    classes: int,
    limit: Array,
    row_scale: Array,  # zero past the counted rows
    by_token: bool,
    tail: ClassTail | None,  # None makes no transposed copy
    excess_error: Array,  # see `Exchange`; its last terms gain the strips' errors
) -> Launch:
    strips = ceil_div(classes, FP8_DEPTH)
    return Launch(
        _narrow_tail, (strips,),
        *chunk, exps, tile_pitch(exps), exps.recast(torch.float8_e4m3fn, ()) if by_token else None,
        exps.recast(torch.int32, ()) if tail else None, limit, row_scale, tail, excess_error,
        len(excess_error) - strips, num_warps=8, **PDL,
    )  # fmt: skip
