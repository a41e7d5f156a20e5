"""wgrad in FP8: a GEMM over the tail, then a kernel that adds the large terms class by class.

The GEMM's epilogue adds the term of X's column means.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flce.integers import ceil_div
from flce.kernels.config import FP8_DEPTH, GEMM, STRIP_BYTES
from flce.kernels.elementwise import load_wide, store_narrow
from flce.kernels.fp8.formats import fp8_dot
from flce.kernels.fp8.large_terms import NO_CLASS, SLOTS, LargeTerms
from flce.kernels.fp8.operands import Centring
from flce.kernels.fp8.tail import SIDE, ClassTail, in_bytes, square_at
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.tiles import BLOCK_N, tile_pitch
from flce.kernels.gemm.wgrad import SmoothingTerm
from flce.kernels.interpreter import INTERPRETED, add_block, await_predecessor, dot, narrow
from flce.operands import Array
from flce.runtime.launch import PDL, Call, Launch, Step, TmaDescriptor

_BLOCK_TERMS, _BLOCK_COLUMNS = (64, 256) if INTERPRETED else (32, 128)
_PROGRAMS_AN_SM = 1 if INTERPRETED else 16


@triton.jit
def _write_tile(
    out: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    unit: tl.tensor,
    sums: tl.tensor,  # of each row's tail
    centring: Centring,
    smoothing: SmoothingTerm,
    smoothing_weights: tl.tensor,
    hidden: tl.tensor,
    SMOOTHED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = tile.shape[1]
    if out.block_shape[1] < WIDTH:
        halves = tile.reshape(SIDE, 2, WIDTH // 2).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            _write_tile(
                out, row, column + half * (WIDTH // 2), halves[half], unit, sums, centring,
                smoothing, smoothing_weights, hidden, SMOOTHED, ADD,
            )  # fmt: skip
    else:
        columns = column + tl.arange(0, WIDTH)
        valid = columns < hidden
        tile *= (load_wide(centring.unit + columns, valid) * unit)[None, :]
        tile += sums[:, None] * load_wide(centring.centre + columns, valid)[None, :]
        if SMOOTHED:
            input_sum = load_wide(smoothing.input_sum + columns, valid)
            tile -= smoothing_weights[:, None] * input_sum[None, :]
        if ADD:
            add_block(out, row, column, narrow(tile, out.dtype))
        else:
            out.store([row, column], narrow(tile, out.dtype))


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "classes"])
def _fp8_wgrad(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gradient: tl.tensor_descriptor,
    pitch: tl.tensor,
    tail: ClassTail,
    inputs: tl.tensor_descriptor,
    centring: Centring,
    out: tl.tensor_descriptor,
    smoothing: SmoothingTerm,  # None unless SMOOTHED
    classes: tl.tensor,
    hidden: tl.tensor,
    SMOOTHED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    await_predecessor()
    steps, hidden_tiles = tl.cdiv(live_rows(order, start, size), SIDE), tl.cdiv(hidden, BLOCK_N)
    tiles, programs = tl.cdiv(classes, SIDE) * hidden_tiles, tl.num_programs(0)
    if ADD:
        tiles = tl.where(steps > 0, tiles, 0)
    unit, epilogue_tile = tl.load(tail.unit), tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        row, byte = square_at(tile // hidden_tiles, 0, pitch)
        column = tile % hidden_tiles * BLOCK_N
        acc = tl.zeros((SIDE, BLOCK_N), tl.float32)
        for step in range(steps):
            left = gradient.load([row + step * SIDE, byte + SIDE])
            acc = fp8_dot(left, inputs.load([column, step * SIDE]).T, acc)

        epilogue_tile += programs
        first_class = epilogue_tile // hidden_tiles * SIDE
        rows, weights = first_class + tl.arange(0, SIDE), tl.full((SIDE,), 1.0, tl.float32)
        if SMOOTHED and smoothing.weights is not None:
            weights = load_wide(smoothing.weights + rows, rows < classes)
        _write_tile(
            out, first_class, epilogue_tile % hidden_tiles * BLOCK_N, acc, unit,
            tl.load(tail.sums + rows) * unit, centring, smoothing, weights, hidden, SMOOTHED, ADD,
        )  # fmt: skip


@triton.jit(do_not_specialize=["length"])
def _add_large_weight_terms(
    classes: tl.tensor,  # sorted
    indices: tl.tensor,  # where each was in `LargeTerms` before the sort
    terms: tl.tensor,
    length: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    BLOCK_TERMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """The program whose block has a class's first term adds them all, in a fixed order."""
    await_predecessor()
    offsets, first = tl.arange(0, BLOCK_TERMS), tl.program_id(1) * BLOCK_TERMS
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    valid = columns < hidden
    while tl.load(classes + first, mask=first < length, other=NO_CLASS) != NO_CLASS:
        out_classes = tl.load(classes + first + offsets)
        before = tl.load(classes + first + offsets - 1, mask=first + offsets > 0, other=-1)
        is_first = (out_classes != before) & (out_classes != NO_CLASS)
        last, at = tl.max(tl.where(is_first, out_classes, -1), 0), first
        rows, mask = (
            out + out_classes.to(tl.int64)[:, None] * hidden + columns,
            is_first[:, None] & valid,
        )
        total = load_wide(rows, mask)
        while tl.load(classes + at, mask=at < length, other=NO_CLASS) <= last:
            term_classes, index = tl.load(classes + at + offsets), tl.load(indices + at + offsets)
            factors = load_wide(terms + index, term_classes <= last)
            by_class = tl.where(
                out_classes[:, None] == term_classes[None, :], factors[None, :], 0.0
            )
            source = inputs + (index // SLOTS * hidden)[:, None] + columns
            gathered = tl.load(source, mask=(term_classes <= last)[:, None] & valid, other=0.0)
            total = dot(narrow(by_class, gathered.dtype), gathered, total)
            at += BLOCK_TERMS
        store_narrow(rows, total, mask)
        first += tl.num_programs(1) * BLOCK_TERMS


def _sort(classes: Tensor, ordered: Tensor, indices: Tensor) -> None:
    torch.sort(classes, stable=True, out=(ordered, indices))


def fp8_wgrad(
    chunk: Chunk,
    exps: Array,  # after `narrow_tail`
    tail: ClassTail,
    narrowed: Array,  # the FP8 copy of X
    centring: Centring,
    out: Array,  # (classes, H)
    add: bool,
    smoothing: SmoothingTerm | None,
    sms: int,
) -> Launch:
    return Launch(
        _fp8_wgrad, (sms,),
        *chunk, in_bytes(exps, torch.float8_e5m2, FP8_DEPTH), tile_pitch(exps), tail,
        TmaDescriptor(narrowed, GEMM.block_n, FP8_DEPTH), centring,
        TmaDescriptor(out, FP8_DEPTH, STRIP_BYTES // (FP8_DEPTH * out.itemsize)), smoothing,
        *out.shape, SMOOTHED=smoothing is not None, ADD=add,
        num_warps=GEMM.num_warps, num_stages=GEMM.num_stages, **PDL,
    )  # fmt: skip


def add_large_weight_terms(
    large: LargeTerms,
    ordered: Array,  # scratch: an int32 for each slot
    places: Array,  # scratch: an int64 for each slot
    inputs: Array,  # (rows, H), times each row's scale
    out: Array,  # (classes, H)
    sms: int,
) -> list[Step]:
    length, hidden = len(large.classes) * SLOTS.value, out.shape[1]
    ordered, places, blocks = ordered[:length], places[:length], ceil_div(hidden, _BLOCK_COLUMNS)
    return [
        Call(_sort, (large.classes.recast(torch.int32, (length,)), ordered, places)),
        Launch(
            _add_large_weight_terms, (blocks, ceil_div(_PROGRAMS_AN_SM * sms, blocks)),
            ordered, places, large.terms, length, inputs, out, hidden,
            BLOCK_TERMS=_BLOCK_TERMS, BLOCK_COLUMNS=_BLOCK_COLUMNS, **PDL,
        ),
    ]  # fmt: skip
