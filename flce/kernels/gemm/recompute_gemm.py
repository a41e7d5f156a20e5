"""Recompute a slice of the logits, and turn it into the logit gradient in the GEMM's epilogue.

Each row's softmax statistics are already known, so a slice does not depend on the others.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import GEMM, RECOMPUTE_GROUP_M
from flce.kernels.elementwise import INFINITY, tempered, transform_logits, without_underflow
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.tiles import (
    BLOCK_M,
    BLOCK_N,
    logit_tile,
    stacked_strips,
    store_in_strips,
    tile_at,
)
from flce.kernels.interpreter import await_predecessor, split_bfloat16, split_float16
from flce.kernels.rows.token_terms import gradient_factors, logit_gradient
from flce.operands import Array, Criterion, Transform
from flce.runtime.launch import PDL, Launch, TmaDescriptor, token_stride

FACTORS_A_ROW = 6  # see `gradient_factors`
_FACTORS = tl.constexpr(FACTORS_A_ROW)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "grad_output_stride"])
def _row_factors(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    softmax: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    out: tl.tensor,
    rounding: "tl.tensor | None",
    rounding_stride: tl.tensor,
    rounding_tiles: tl.tensor,
    live: "tl.tensor | None",
) -> None:
    await_predecessor()
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    labels = tl.load(criterion.target + tokens, mask=counted, other=0)
    grad_output += tokens * grad_output_stride
    factors = gradient_factors(
        softmax, grad_output, tokens, labels, counted, counted, vocab, criterion, transform
    )
    out += rows * _FACTORS
    # A padding row gets an infinite shift, or else a large bias would overflow its exponentials.
    tl.store(out, tl.where(counted, factors[0], INFINITY))
    for at in tl.static_range(1, _FACTORS):
        tl.store(out + at, factors[at])
    if rounding is not None:
        for tile in range(rounding_tiles):
            tl.store(rounding + tile * rounding_stride + rows, 0.0)
    if live is not None:
        tl.store(live + rows, counted.to(tl.float32))


def row_factors(
    chunk: Chunk,
    softmax: Array,
    grad_output: Array,
    vocab: int,
    transform: Transform,
    criterion: Criterion,
    out: Array,  # (rows, FACTORS_A_ROW)
    rounding: Array | None,  # is set to 0
    live: Array | None,  # (rows,): gets 1 for a counted row, and 0 otherwise
) -> Launch:
    """Compute, once for a chunk, the per-row factors that every tile of `recompute_gemm` needs."""
    return Launch(
        _row_factors, (ceil_div(chunk.size, GEMM.block_m),),
        *chunk, softmax, grad_output, token_stride(grad_output), vocab, transform, criterion, out,
        rounding, len(out), 0 if rounding is None else len(rounding), live, **PDL,
    )  # fmt: skip


@triton.jit
def load_factors(factors: tl.tensor, rows: tl.tensor) -> tl.tuple:
    at = factors + rows * _FACTORS
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
        tl.load(at + 5),
    )  # fmt: skip


@triton.jit
def tile_gradient(
    raw_logits: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    labels: tl.tensor,  # this and `factors` point to the chunk's first row
    factors: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
) -> tl.tensor:
    logits = transform_logits(raw_logits, classes, classes < vocab, transform)
    logits = tempered(logits, transform, rows, True)
    per_row = load_factors(factors, rows)
    return logit_gradient(
        logits, rows, True, classes, tl.load(labels + rows), per_row, criterion, transform, vocab
    )


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "width"])
def _recompute_gemm(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    pitch: tl.tensor,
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
    GROUP_M: tl.constexpr,
) -> None:
    await_predecessor()
    row_tiles, class_tiles = (
        tl.cdiv(live_rows(order, start, size), BLOCK_M),
        tl.cdiv(width, BLOCK_N),
    )
    programs = tl.num_programs(0)
    epilogue_tile = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), row_tiles * class_tiles, programs, flatten=True):
        i, j = tile_at(tile, row_tiles, class_tiles, GROUP_M)
        logits = logit_tile(inputs, weight, i * BLOCK_M, first_class + j * BLOCK_N, hidden)

        epilogue_tile += programs
        i, j = tile_at(epilogue_tile, row_tiles, class_tiles, GROUP_M)
        rows = i * BLOCK_M + tl.arange(0, BLOCK_M)
        classes = first_class + j * BLOCK_N + tl.arange(0, BLOCK_N)
        gradient = tile_gradient(
            logits, rows, classes, labels, factors, vocab, transform, criterion
        )
        if rounding is None:
            store_in_strips(out, j * pitch + i * BLOCK_M, 0, gradient)
        else:
            if RAGGED:
                gradient = tl.where((classes < first_class + width)[None, :], gradient, 0.0)
            if out.dtype == tl.float16:
                stored, residuals = split_float16(gradient)
                residuals = without_underflow(residuals)
            else:
                stored, residuals = split_bfloat16(gradient)
            store_in_strips(out, j * pitch + i * BLOCK_M, 0, stored)
            residual = tl.sum(residuals, 1)
            # One program owns each sum in a launch, so the atomic add is deterministic.
            tl.atomic_add(rounding + j * rounding_stride + rows, residual, sem="relaxed")


def recompute_gemm(
    chunk: Chunk,
    gathered: ChunkRows,
    weight: Array,
    classes: range,
    transform: Transform,
    criterion: Criterion,
    factors: Array,
    out: Array,  # laid out like E
    rounding: Array | None,  # (class tiles of a slice, rows): accumulates the residuals of `out`
    sms: int,
) -> Launch:
    vocab, hidden = weight.shape
    return Launch(
        _recompute_gemm, (sms,),
        *chunk, TmaDescriptor(gathered.inputs, GEMM.block_m, GEMM.block_k),
        TmaDescriptor(weight, GEMM.block_n, GEMM.block_k),
        *stacked_strips(out),
        gathered.labels, factors, rounding, len(factors), classes.start, len(classes), vocab,
        hidden, gathered.transform(transform), criterion, RAGGED=vocab % GEMM.block_n != 0,
        GROUP_M=RECOMPUTE_GROUP_M, num_warps=GEMM.num_warps, num_stages=GEMM.num_stages, **PDL,
    )  # fmt: skip
