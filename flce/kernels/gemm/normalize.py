"""Turn an E that is stored as `tile_shares` into the logit gradient, in one pass over it."""

import triton
import triton.language as tl

from flce.kernels.config import GEMM
from flce.kernels.elementwise import exp, load_wide, store_narrow, through_softcap, untempered
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.logits_gemm import TileStatistics, share_scale, tile_shift
from flce.kernels.gemm.recompute_gemm import load_factors
from flce.kernels.gemm.tiles import BLOCK_M, BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.kernels.rows.token_terms import smoothing_weights
from flce.operands import Array, Criterion, Transform
from flce.runtime.launch import PDL, Launch

_ROWS, _WARPS = GEMM.block_m if INTERPRETED else 8, 4


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "row_blocks", "width"])
def _normalize_tiles(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    exps: Exps,
    pitch: tl.tensor,
    row_blocks: tl.tensor,
    gathered: ChunkRows,
    factors: tl.tensor,
    statistics: TileStatistics,
    rounding: "tl.tensor | None",
    stride: tl.tensor,
    width: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    live, first_row = live_rows(order, start, size), tl.program_id(0) % row_blocks * ROWS
    if first_row < tl.cdiv(live, BLOCK_M) * BLOCK_M:
        j, columns = tl.program_id(0) // row_blocks, tl.arange(0, BLOCK_N)
        rows, classes = first_row + tl.arange(0, ROWS), j * BLOCK_N + columns
        counted, at = rows < live, j.to(tl.int64) * stride + rows
        elements = exps_at(exps, pitch, j, rows[:, None], columns[None, :])
        shares = load_wide(elements, counted[:, None])
        shift, log_total, p_coeff, _, target_grad, uniform = load_factors(factors, rows)
        target_logit = tl.load(gathered.target_logit + rows)
        exp_sum = load_wide(statistics.exp_sum + at, counted)
        tile_max = tl.where(exp_sum == 0.0, target_logit, load_wide(statistics.peak + at, counted))
        factor = p_coeff * exp(tile_shift(tile_max, target_logit) - shift - log_total)
        scale = share_scale(exp_sum)
        capped = untempered(target_logit, transform, rows, True)
        target_grad = through_softcap(target_grad, capped, transform)
        is_target = classes[None, :] == tl.load(gathered.labels + rows)[:, None]
        gradient = tl.where(is_target, target_grad[:, None], shares * (factor / scale)[:, None])
        if criterion.smoothing is not None:
            weights = tl.where(classes < width, 1.0, 0.0)
            if criterion.smoothing_weight is not None:
                weights = smoothing_weights(classes, criterion, width)
            gradient -= uniform[:, None] * weights[None, :]
        residual = store_narrow(elements, tl.where(counted[:, None], gradient, 0.0), True)
        if rounding is not None:  # it has both roundings, that of the shares too
            if statistics.capped_sum is not None:
                exp_sum = load_wide(statistics.capped_sum + at, counted)
            lost = (exp_sum - tl.sum(shares, 1) / scale) * factor
            tl.store(rounding + at, lost + tl.sum(residual, 1))


def normalize_tiles(
    chunk: Chunk,
    gathered: ChunkRows,
    factors: Array,  # from `row_factors`
    statistics: TileStatistics,
    classes: range,  # starts at class 0
    transform: Transform,
    criterion: Criterion,  # no smoothing with a softcap, since its slope is already in E
    exps: Array,
    rounding: Array | None,  # (class tiles, rows): gets each tile's residual
) -> Launch:
    row_blocks = exps.shape[1] // _ROWS
    return Launch(
        _normalize_tiles, (row_blocks * len(exps),),
        *chunk, Exps.of(exps), tile_pitch(exps), row_blocks, gathered, factors, statistics,
        rounding, statistics.tile_stride, len(classes), gathered.transform(transform), criterion,
        ROWS=_ROWS, num_warps=_WARPS, **PDL,
    )  # fmt: skip
