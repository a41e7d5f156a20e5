"""Both logits GEMMs of a KL divergence in one kernel, so that its epilogue sees both sides.

By the chain rule, KL(A || B) is the KL of the tiles' shares of the two softmaxes, plus each tile's
own KL times its share of A. A tile's own KL needs nothing from any other tile. So the epilogue sums
it from unrounded logits, and stores two float16 tiles: the gradient of that KL, and the student's
softmax within the tile. `kl_tiles` combines them once the shares are known.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.config import KL_GEMM, kl_group_m
from flce.kernels.divergence.finish import Sides
from flce.kernels.elementwise import LOWEST, exp, through_softcap
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.logits_gemm import (
    FLOAT16_SCALE,
    TileStatistics,
    final_logits,
    tile_argmax,
    tile_moment,
)
from flce.kernels.gemm.tiles import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    stacked_strips,
    store_in_strips,
    tile_at,
)
from flce.kernels.interpreter import INTERPRETED, await_predecessor, dot
from flce.operands import Array, Distillation, Head
from flce.runtime.launch import PDL, Launch, TmaDescriptor

WIDTH = tl.constexpr(KL_GEMM.block_n)
_GROUP = tl.constexpr(KL_GEMM.block_n // 2 if INTERPRETED else 8)  # see `THREAD_GROUP`


class TileTerms(NamedTuple):
    """Both are float16, laid out like E, and lifted by `FLOAT16_SCALE`."""

    shares: Array  # the student's softmax within the tile
    gradient: Array  # over `gradient_bound`


@triton.jit
def gradient_bound(own_kl: tl.tensor, distillation: Distillation) -> tl.tensor:
    """Bound the gradient of a tile's own KL. Forward KL's is a difference of probabilities."""
    if distillation.mixture.teacher_share is None:
        return tl.full(own_kl.shape, 1.0, tl.float32)
    else:
        return 1.0 + own_kl


@triton.jit
def _softmax_terms(logits: tl.tensor, statistics: TileStatistics, at: tl.tensor) -> tl.tuple:
    """Store a side's statistics. Return its max, log(E), E, and a sum of E that is never 0."""
    peak = tl.max(logits, 1)
    shifted = logits - tl.maximum(peak, LOWEST)[:, None]
    terms = exp(shifted)
    total = tl.sum(terms, 1)
    tl.store(statistics.peak + at, peak)
    tl.store(statistics.exp_sum + at, total)
    if statistics.moment is not None:
        tl.store(statistics.moment + at, tile_moment(terms, shifted, _GROUP))
    return peak, shifted, terms, tl.maximum(total, 1.0)


@triton.jit
def _finish_tile(
    student: tl.tensor,
    teacher: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    shares_out: "tl.tensor_descriptor | None",
    gradient_out: "tl.tensor_descriptor | None",
    pitch: tl.tensor,
    statistics: Sides,
    own_kls: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    distillation: Distillation,
    RAGGED: tl.constexpr,
) -> None:
    rows, classes = i * BLOCK_M + tl.arange(0, BLOCK_M), j * WIDTH + tl.arange(0, WIDTH)
    at = tl.cast(j, tl.int64) * stride + rows
    FORWARD: tl.constexpr = distillation.mixture.teacher_share is None
    student = final_logits(student, rows, classes, vocab, distillation.student, RAGGED)
    teacher = final_logits(teacher, rows, classes, vocab, distillation.teacher, RAGGED)
    if statistics.student.argmax is not None:
        argmax = tile_argmax(student, tl.max(student, 1), _GROUP)
        tl.store(statistics.student.argmax + at, j * WIDTH + argmax)
    _, log_p, p, p_total = _softmax_terms(teacher, statistics.teacher, at)
    q_peak, log_q, q, q_total = _softmax_terms(student, statistics.student, at)
    if FORWARD:
        weights, gaps, total, other_total = p, log_p - log_q, p_total, q_total
    else:
        weights, gaps, total, other_total = q, log_q - log_p, q_total, p_total
    if RAGGED or distillation.student.bias is not None or distillation.teacher.bias is not None:
        gaps = tl.where(weights > 0.0, gaps, 0.0)  # a masked class has no term
    mean_gap = tl.sum(weights * gaps, 1) / total
    own_kl = mean_gap + tl.log(tl.div_rn(other_total, total))
    tl.store(own_kls + at, own_kl)
    if shares_out is not None:
        lift = (1.0 / q_total * FLOAT16_SCALE)[:, None]
        if distillation.student.softcap is not None:
            logits = tl.maximum(log_q + q_peak[:, None], -distillation.student.softcap)
            lift = through_softcap(lift, logits, distillation.student)
        if FORWARD:  # the ratio is exactly 1 for equal models
            gradient = (q - tl.div_rn(q_total, p_total)[:, None] * p) * lift
        else:
            inverse_bound = 1.0 / gradient_bound(own_kl, distillation)
            gradient = (q * lift) * ((gaps - mean_gap[:, None]) * inverse_bound[:, None])
        row, column = j * WIDTH // BLOCK_N * pitch + i * BLOCK_M, j * WIDTH % BLOCK_N
        store_in_strips(shares_out, row, column, q * lift)
        store_in_strips(gradient_out, row, column, gradient)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch"])
def _kl_gemm(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    student_inputs: tl.tensor_descriptor,
    student_weight: tl.tensor_descriptor,
    student_hidden: tl.tensor,
    teacher_inputs: tl.tensor_descriptor,
    teacher_weight: tl.tensor_descriptor,
    teacher_hidden: tl.tensor,
    shares_out: "tl.tensor_descriptor | None",
    gradient_out: "tl.tensor_descriptor | None",
    pitch: tl.tensor,
    statistics: Sides,
    own_kls: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    distillation: Distillation,
    RAGGED: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Triton cannot flatten a loop around two others, so this is one loop over all steps."""
    await_predecessor()
    row_tiles, class_tiles = tl.cdiv(live_rows(order, start, size), BLOCK_M), tl.cdiv(vocab, WIDTH)
    programs, first = tl.num_programs(0), tl.program_id(0)
    teacher_steps = tl.cdiv(teacher_hidden, BLOCK_K)
    steps = teacher_steps + tl.cdiv(student_hidden, BLOCK_K)
    zeros = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    acc, teacher = zeros, zeros
    step, tile, epilogue_tile, i, j = -1, first - programs, first - programs, 0, 0
    for _ in range(tl.cdiv(tl.maximum(row_tiles * class_tiles - first, 0), programs) * steps):
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:
            tile += programs
            i, j = tile_at(tile, row_tiles, class_tiles, GROUP_M)
        if step < teacher_steps:
            inputs, weight = teacher_inputs, teacher_weight
        else:
            inputs, weight = student_inputs, student_weight
        at = tl.where(step < teacher_steps, step, step - teacher_steps) * BLOCK_K
        acc = dot(inputs.load([i * BLOCK_M, at]), weight.load([j * WIDTH, at]).T, acc)
        if (step == teacher_steps - 1) | (step == steps - 1):
            if step == steps - 1:
                epilogue_tile += programs
                row_tile, class_tile = tile_at(epilogue_tile, row_tiles, class_tiles, GROUP_M)
                _finish_tile(
                    acc, teacher, row_tile, class_tile, shares_out, gradient_out, pitch, statistics,
                    own_kls, stride, vocab, distillation, RAGGED,
                )  # fmt: skip
                teacher = zeros
            else:
                teacher = acc + 0.0  # if the accumulator itself lived on, every step would wait
            acc = zeros


def kl_gemm(
    chunk: Chunk,
    student: Head,  # with the chunk's gathered rows
    teacher: Head,
    distillation: Distillation,
    statistics: Sides,  # of tiles that are `WIDTH` wide
    own_kls: Array,  # laid out like those
    out: TileTerms | None,
    sms: int,
) -> Launch:
    def operands(head: Head) -> tuple[TmaDescriptor, TmaDescriptor, int]:
        inputs = TmaDescriptor(head.input, KL_GEMM.block_m, KL_GEMM.block_k)
        weight = TmaDescriptor(head.weight, KL_GEMM.block_n, KL_GEMM.block_k)
        return inputs, weight, head.weight.shape[1]

    shares = gradient = None
    pitch, vocab = 0, len(student.weight)
    if out is not None:
        (shares, pitch), (gradient, _) = map(stacked_strips, out)
    return Launch(
        _kl_gemm, (sms,),
        *chunk, *operands(student), *operands(teacher), shares, gradient, pitch, statistics,
        own_kls, own_kls.stride(0), vocab, distillation, RAGGED=vocab % KL_GEMM.block_n != 0,
        GROUP_M=kl_group_m(student.weight.shape[1] + teacher.weight.shape[1]),
        num_warps=KL_GEMM.num_warps, num_stages=KL_GEMM.num_stages, **PDL,
    )  # fmt: skip
