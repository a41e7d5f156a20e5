"""Product 1 of the recompute schedule: a slice of the logit gradient, from a known softmax."""

import triton
import triton.language as tl
from torch import Tensor

from flce.integers import ceil_div
from flce.kernels.elementwise import INFINITY, transform_logits
from flce.kernels.fused.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.fused.gather import ChunkRows
from flce.kernels.fused.tiles import (
    COLUMNS,
    ROWS,
    TILE_COLUMNS,
    TILE_DEPTH,
    TILE_ROWS,
    WARPS,
    logit_tile,
    tile_at,
    tiled,
)
from flce.kernels.interpreter import narrow, widen
from flce.kernels.launch import FUSED_MULTIPLY_ADD, processor_count, token_stride
from flce.kernels.token_terms import gradient_factors, logit_gradient
from flce.operands import Criterion, Transform

FACTORS_A_ROW = 6
_FACTORS = tl.constexpr(FACTORS_A_ROW)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "upstream_stride"])
def _row_factors(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    softmax: tl.tensor,
    upstream: tl.tensor,
    upstream_stride: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    out: tl.tensor,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    labels = tl.load(criterion.target + tokens, mask=counted, other=0)
    upstream += tokens * upstream_stride
    factors = gradient_factors(
        softmax, upstream, tokens, labels, counted, counted, vocab, criterion, transform
    )
    out += rows * _FACTORS
    tl.store(out, tl.where(counted, factors[0], INFINITY))  # or a large bias overflows a spare row
    for at in tl.static_range(1, _FACTORS):
        tl.store(out + at, factors[at])


def row_factors(
    chunk: Chunk,
    softmax: Tensor,
    upstream: Tensor,
    vocab: int,
    transform: Transform,
    criterion: Criterion,
    out: Tensor,  # (rows, FACTORS_A_ROW)
) -> None:
    """Work out once for a chunk what every tile of `gradient_product` needs of its rows."""
    _row_factors[(ceil_div(chunk.size, TILE_ROWS),)](
        *chunk, softmax, upstream, token_stride(upstream), vocab, transform, criterion, out,
        **FUSED_MULTIPLY_ADD,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "width"])
def _gradient_product(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    labels: tl.tensor,
    factors: tl.tensor,
    rounding: "tl.tensor | None",
    rounding_stride: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    hidden: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    RAGGED: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row_tiles, class_tiles = tl.cdiv(live_rows(order, start, size), ROWS), tl.cdiv(width, COLUMNS)
    programs = tl.num_programs(0)
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), row_tiles * class_tiles, programs, flatten=True):
        i, j = tile_at(tile, row_tiles, class_tiles, GROUP)
        logits = logit_tile(inputs, weight, i * ROWS, first_class + j * COLUMNS, hidden)

        finished += programs
        i, j = tile_at(finished, row_tiles, class_tiles, GROUP)
        rows = i * ROWS + tl.arange(0, ROWS)
        classes = first_class + j * COLUMNS + tl.arange(0, COLUMNS)
        at = factors + rows * _FACTORS
        logits = transform_logits(logits, classes, classes < vocab, transform)
        of_rows = (
            tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
            tl.load(at + 5),
        )  # fmt: skip
        gradient = logit_gradient(
            logits, classes, tl.load(labels + rows), of_rows, criterion, transform, vocab
        )
        if rounding is not None:
            if RAGGED:
                gradient = tl.where((classes < first_class + width)[None, :], gradient, 0.0)
            whole = tl.sum(gradient, 1)
        stored = narrow(gradient, out.dtype)
        out.store([i * ROWS, j * COLUMNS], stored)
        if rounding is not None:
            lost = whole - tl.sum(widen(stored), 1)
            # One program owns each sum in a launch, so its order is fixed.
            tl.atomic_add(rounding + j * rounding_stride + rows, lost, sem="relaxed")


def gradient_product(
    chunk: Chunk,
    gathered: ChunkRows,
    factors: Tensor,
    weight: Tensor,
    first_class: int,
    transform: Transform,
    criterion: Criterion,
    out: Tensor,  # (rows, classes of the slice)
    rounding: Tensor | None,  # (class tiles of a slice, rows): gains what rounding takes from `out`
) -> None:
    vocab, hidden = weight.shape
    _gradient_product[(processor_count(weight.device),)](
        *chunk, tiled(gathered.inputs, TILE_ROWS, TILE_DEPTH),
        tiled(weight, TILE_COLUMNS, TILE_DEPTH), tiled(out, TILE_ROWS, TILE_COLUMNS),
        gathered.labels, factors, rounding, len(out), first_class, out.shape[1], vocab, hidden,
        transform, criterion, RAGGED=vocab % TILE_COLUMNS != 0, GROUP=16,
        num_warps=WARPS, num_stages=3, **FUSED_MULTIPLY_ADD,
    )  # fmt: skip
