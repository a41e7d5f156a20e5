"""Turn a chunk's sums over the classes into each token's results, and save its two softmaxes."""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import exp, load_wide, log1p
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows, present_rows
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.kernels.gemm.tiles import BLOCK_M
from flce.kernels.interpreter import await_predecessor
from flce.operands import SAVED_OF_A_DIVERGENCE, Array, Criterion, Distillation, TokenResults
from flce.runtime.launch import PDL, Launch

SAVED = tl.constexpr(SAVED_OF_A_DIVERGENCE)


class Sides(NamedTuple):
    """The statistics of each tile, or of each whole row."""

    student: TileStatistics
    teacher: TileStatistics


@triton.jit
def load_softmaxes(whole: Sides, rows: tl.tensor, counted: tl.tensor) -> tl.tuple:
    """Return each side's largest logit and log-total."""
    return (
        load_wide(whole.student.shift + rows, counted),
        tl.log(tl.load(whole.student.exp_sum + rows, counted, 1.0)),
        load_wide(whole.teacher.shift + rows, counted),
        tl.log(tl.load(whole.teacher.exp_sum + rows, counted, 1.0)),
    )


@triton.jit
def load_saved(softmaxes: tl.tensor, tokens: tl.tensor, counted: tl.tensor) -> tl.tuple:
    """See `SAVED_OF_A_DIVERGENCE`."""
    at = softmaxes + SAVED * tokens
    return (
        load_wide(at, counted), load_wide(at + 1, counted), load_wide(at + 2, counted),
        load_wide(at + 3, counted), load_wide(at + 4, counted), load_wide(at + 5, counted),
        load_wide(at + 6, counted),
    )  # fmt: skip


@triton.jit(do_not_specialize=CHUNK_BOUNDS)
def _finish_divergence(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    student_poison: tl.tensor,
    teacher_poison: tl.tensor,
    whole: Sides,
    sums: tl.tensor,
    stride: tl.tensor,
    distillation: Distillation,
    criterion: Criterion,
    results: TokenResults,
    softmaxes: tl.tensor,
) -> None:
    await_predecessor()
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    present, counted = rows < present_rows(order, start, size), rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=present, other=0)
    poison = load_wide(student_poison + rows, counted) + load_wide(teacher_poison + rows, counted)
    divergence = tl.where(poison == poison, load_wide(sums + rows, counted), poison)
    saved = load_softmaxes(whole, rows, counted) + (load_wide(sums + stride + rows, counted),)  # noqa: RUF005
    loss = divergence
    if distillation.cross_entropy_weight is not None:
        rest = load_wide(sums + 2 * stride + rows, counted)
        gap = load_wide(sums + 3 * stride + rows, counted)
        total = rest + exp(-gap)
        nll = tl.where(gap < 1.0, log1p(rest * exp(gap)), gap + tl.log(total))
        loss = distillation.divergence_weight * loss + distillation.cross_entropy_weight * nll
        saved += (1.0 / total, -rest / total)
    if criterion.token_weights is not None:
        loss *= load_wide(criterion.token_weights + tokens, counted)
    tl.store(results.loss + tokens, tl.where(counted, loss, 0.0), mask=present)
    for at in tl.static_range(len(saved)):
        tl.store(softmaxes + SAVED * tokens + at, saved[at], mask=counted)
    if results.divergence is not None:
        moment = load_wide(whole.student.moment + rows, counted)
        entropy = saved[1] - moment / tl.load(whole.student.exp_sum + rows, counted, 1.0)
        tl.store(results.divergence + tokens, divergence, mask=present)
        tl.store(results.entropy + tokens, entropy, mask=present)
        argmax = tl.load(whole.student.argmax + rows, counted, -1)
        tl.store(results.argmax + tokens, argmax, mask=present)


def finish_divergence(
    chunk: Chunk,
    target_logits: tuple[Array, Array],  # of both sides: NaN where a row of X is not finite
    whole: Sides,
    sums: Array,  # (planes, rows): see `SUMS_OF_A_DIVERGENCE`
    distillation: Distillation,
    criterion: Criterion,
    results: TokenResults,
    softmaxes: Array,
) -> Launch:
    return Launch(
        _finish_divergence, (ceil_div(chunk.size, BLOCK_M.value),),
        *chunk, *target_logits, whole, sums, sums.stride(0), distillation, criterion, results,
        softmaxes, **PDL,
    )  # fmt: skip
