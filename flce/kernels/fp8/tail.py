"""Quantize the tail of E to FP8 in place, with one copy for dgrad and one for wgrad.

FP8 tensor cores need K-major operands. So each 16-bit square of 128 tokens by 128 classes becomes
two FP8 squares in the same bytes. The left one, for dgrad, is e4m3. The right one, for wgrad, is
transposed and e5m2, whose range also covers the rare classes.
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
# The RMS relative error of one multiplication: e4m3 by e4m3 in dgrad, e5m2 by e4m3 in wgrad.
_INPUT_ERROR, _WEIGHT_ERROR = tl.constexpr(0.037), tl.constexpr(0.059)


class ClassTail(NamedTuple):
    """What wgrad needs beside the transposed copy. The gradient's tail is `unit` times it."""

    unit: Array  # a scalar
    sums: Array  # (classes rounded up,): the tail summed over tokens before rounding, over `unit`


def in_bytes(exps: Array, dtype: torch.dtype, rows: int) -> TmaDescriptor:
    """Describe the FP8 squares. `square_at` says where each lies."""
    tall = stacked(exps, rows, FP8_DEPTH)[0].matrix
    return TmaDescriptor(
        tall.recast(dtype, (len(tall), tall.shape[1] * tall.itemsize)), rows, FP8_DEPTH
    )


@triton.jit
def square_at(strip: tl.tensor, token: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """Return the row and the byte column of the left square, for a strip of SIDE classes."""
    return strip // 2 * pitch + token, strip % 2 * 2 * SIDE


@triton.jit
def _largest_term(limit: tl.tensor, row_scale: tl.tensor, live: tl.tensor) -> tl.tensor:
    largest = tl.full((_SCANNED_ROWS,), TINY, tl.float32)
    for first in range(0, live, _SCANNED_ROWS):
        rows = first + tl.arange(0, _SCANNED_ROWS)
        bound = load_wide(limit + rows, rows < live) * load_wide(row_scale + rows, rows < live)
        largest = tl.maximum(largest, tl.abs(bound))
    return tl.max(largest, 0)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "first_term"])
def _narrow_tail(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    exps: tl.tensor,
    pitch: tl.tensor,
    by_token: "tl.tensor | None",  # E's memory viewed as e4m3
    by_class: "tl.tensor | None",  # the same memory viewed as int32
    limit: tl.tensor,
    row_scale: tl.tensor,
    tail: ClassTail,  # None when `by_class` is None
    excess_error: tl.tensor,
    first_term: tl.tensor,
) -> None:
    await_predecessor()
    live, strip = live_rows(order, start, size), tl.program_id(0)
    quads, columns = tl.arange(0, SIDE // 4), tl.arange(0, SIDE)
    sums = tl.zeros((SIDE // 4, SIDE), tl.float32)
    squares = tl.zeros_like(sums)
    if by_class is not None:
        unit = _largest_term(limit, row_scale, live) / E5M2_LARGEST
        tl.store(tail.unit, unit, mask=strip == 0)
        inverse_unit = 1.0 / unit
    for token in range(0, live, SIDE):
        row, byte = square_at(strip, token, pitch)
        square = tl.cast(row, tl.int64) * 2 + byte // BLOCK_N  # its offset in half rows of E
        parts = ()  # type: tuple[tl.tensor, ...]
        words = tl.zeros((SIDE // 4, SIDE), tl.int32)
        for quad_row in tl.static_range(4):
            at = (4 * quads + quad_row)[:, None] * BLOCK_N + columns[None, :]
            parts += (tl.load(exps + square * SIDE + at),)
        tl.debug_barrier()  # other threads overwrite the values just read
        for quad_row in tl.static_range(4):
            rows, terms = 4 * quads[:, None] + quad_row, widen(parts[quad_row])
            scale = tl.load(row_scale + token + rows)
            squares += (terms * scale) * (terms * scale)
            if by_token is not None:
                scaled = terms * (E4M3_LARGEST * fast_reciprocal(tl.load(limit + token + rows)))
                at = rows * (2 * BLOCK_N) + columns[None, :]
                tl.store(by_token + square * (2 * SIDE) + at, to_fp8(scaled, tl.float8e4nv))
            if by_class is not None:
                terms *= scale * inverse_unit
                sums += terms
                words |= as_byte(terms, tl.float8e5, quad_row)
        if by_class is not None:
            at = columns[None, :] * (BLOCK_N // 2) + quads[:, None]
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
    excess_error: Array,  # see `Exchange`; each strip's error is added to one of its last terms
) -> Launch:
    strips = ceil_div(classes, FP8_DEPTH)
    return Launch(
        _narrow_tail, (strips,),
        *chunk, exps, tile_pitch(exps), exps.recast(torch.float8_e4m3fn, ()) if by_token else None,
        exps.recast(torch.int32, ()) if tail else None, limit, row_scale, tail, excess_error,
        len(excess_error) - strips, num_warps=8, **PDL,
    )  # fmt: skip
