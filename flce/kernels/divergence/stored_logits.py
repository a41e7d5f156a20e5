"""Any divergence of a student q from a teacher p, in two passes over their float32 logits.

The GEMMs have already made both softmaxes. The first pass sums each row's terms, and the second
writes its gradient. One program walks along a whole row, so the gradient can replace the logits.
"""

import triton
import triton.language as tl

from flce.kernels.divergence.finish import Sides, load_saved, load_softmaxes
from flce.kernels.divergence.terms import divergence_terms
from flce.kernels.elementwise import INFINITY, exp, load_wide, store_narrow, through_softcap
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.tiles import BLOCK_M, BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.kernels.rows.token_terms import gradient_scale
from flce.operands import Array, Criterion, Distillation
from flce.runtime.launch import PDL, Launch, token_stride

_ROWS = tl.constexpr(64 if INTERPRETED else 1)
_COLUMNS, _WARPS = tl.constexpr(1024 if INTERPRETED else 2048), 8
_SLICE = [*CHUNK_BOUNDS, "pitch", "first_class", "width", "add"]


@triton.jit
def _elements(block: Exps, pitch: tl.tensor, rows: tl.tensor, classes: tl.tensor) -> tl.tensor:
    return exps_at(block, pitch, classes // BLOCK_N, rows[:, None], classes % BLOCK_N)


@triton.jit
def _in_tiles(classes: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A mask by whole tiles keeps the loads vectorized."""
    return classes // BLOCK_N < tl.cdiv(width, BLOCK_N)


@triton.jit(do_not_specialize=_SLICE)
def _sum_terms(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    student: Exps,
    teacher: Exps,
    pitch: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    whole: Sides,
    distillation: Distillation,
    out: tl.tensor,
    stride: tl.tensor,
    add: tl.tensor,
) -> None:
    await_predecessor()
    rows, live = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), live_rows(order, start, size)
    counted = rows < live
    q_max, q_log_total, p_max, p_log_total = load_softmaxes(whole, rows[:, None], counted[:, None])
    zeros = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    term_sums, gradient_sums, rest_sums = zeros, zeros, zeros
    MIXED: tl.constexpr = distillation.cross_entropy_weight is not None
    if MIXED:
        tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
        target = tl.load(distillation.mixture.target + tokens, counted, -1) - first_class
        target = tl.where((target >= 0) & (target < width), target, -1).to(tl.int32)[:, None]
    stop = tl.where(tl.program_id(0) * _ROWS < live, width, 0)
    for first in tl.range(0, stop, _COLUMNS, num_stages=3):
        classes = first + tl.arange(0, _COLUMNS)[None, :]
        mask = counted[:, None] & _in_tiles(classes, width)
        shifted = tl.load(_elements(student, pitch, rows, classes), mask, -INFINITY) - q_max
        log_p = tl.load(_elements(teacher, pitch, rows, classes), mask, -INFINITY) - p_max
        terms, gradient = divergence_terms(
            shifted - q_log_total, log_p - p_log_total, distillation.mixture, True
        )
        term_sums += terms
        gradient_sums += gradient
        if MIXED:
            rest_sums += tl.where(classes != target, exp(shifted * distillation.temperature), 0.0)
    sums: tl.tuple = (term_sums, gradient_sums)
    if MIXED:
        logit = load_wide(_elements(student, pitch, rows, target), target >= 0)
        sums += (rest_sums, tl.where(target >= 0, q_max - logit, 0.0) * distillation.temperature)
    for at in tl.static_range(len(sums)):
        earlier = load_wide(out + at * stride + rows, add != 0)
        tl.debug_barrier()  # every thread reads it before one writes it
        tl.store(out + at * stride + rows, earlier + tl.sum(sums[at], 1))


def sum_terms(
    chunk: Chunk,
    student: Array,  # the logits of some classes, laid out like E
    teacher: Array,  # likewise
    classes: range,  # of the whole vocabulary
    whole: Sides,
    distillation: Distillation,
    out: Array,  # (planes, rows): see `SUMS_OF_A_DIVERGENCE`
    add: bool,
) -> Launch:
    return Launch(
        _sum_terms, (student.shape[1] // _ROWS.value,),
        *chunk, Exps.of(student), Exps.of(teacher), tile_pitch(student), classes.start,
        len(classes), whole, distillation, out, out.stride(0), int(add),
        num_warps=_WARPS, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*_SLICE, "out_pitch", "grad_output_stride"])
def _gradient_of_logits(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    student: Exps,
    teacher: Exps,
    pitch: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    softmaxes: tl.tensor,
    distillation: Distillation,
    criterion: Criterion,
    grad_output: tl.tensor,
    grad_output_stride: tl.tensor,
    out: Exps,
    out_pitch: tl.tensor,
    is_live: "tl.tensor | None",
    rounding: "tl.tensor | None",
    add: tl.tensor,
    ALL_ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows, live = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), live_rows(order, start, size)
    counted = (rows < live)[:, None]
    tokens = tl.load(order.tokens + start + rows[:, None], mask=counted, other=0)
    q_max, q_log_total, p_max, p_log_total, gradient_sum, inverse_total, at_target = load_saved(
        softmaxes, tokens, counted
    )
    grad_output += tokens * grad_output_stride
    scale = gradient_scale(grad_output, tokens, counted, criterion, distillation.student)
    MIXED: tl.constexpr = distillation.cross_entropy_weight is not None
    if MIXED:
        target = (tl.load(criterion.target + tokens, counted, -1) - first_class).to(tl.int32)
        weight: tl.tensor = distillation.cross_entropy_weight
        weight *= distillation.temperature
    residual = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    is_read = ALL_ROWS | (tl.program_id(0) * _ROWS < tl.cdiv(live, BLOCK_M) * BLOCK_M)
    for first in range(0, tl.where(is_read, width, 0), _COLUMNS):
        classes = first + tl.arange(0, _COLUMNS)[None, :]
        inside = _in_tiles(classes, width)
        logits = load_wide(_elements(student, pitch, rows, classes), counted & inside)
        log_p = load_wide(_elements(teacher, pitch, rows, classes), counted & inside) - p_max
        log_q = logits - q_max - q_log_total
        _, gradient = divergence_terms(log_q, log_p - p_log_total, distillation.mixture, True)
        gradient -= exp(log_q) * gradient_sum
        if MIXED:
            own = inverse_total * exp((logits - q_max) * distillation.temperature)
            own = tl.where(classes == target, at_target, own)
            gradient = distillation.divergence_weight * gradient + weight * own
        gradient = through_softcap(gradient * scale, logits, distillation.student)
        gradient = tl.where(counted & (classes < width), gradient, 0.0)
        tl.debug_barrier()  # `out` lies over logits that another warp may have yet to read
        residual += store_narrow(_elements(out, out_pitch, rows, classes), gradient, inside)
    if is_live is not None:
        tl.store(is_live + rows, (rows < live).to(tl.float32))
    if rounding is not None:
        earlier = load_wide(rounding + rows, add != 0)
        tl.debug_barrier()
        tl.store(rounding + rows, earlier + tl.sum(residual, 1))


def gradient_of_logits(
    chunk: Chunk,
    student: Array,
    teacher: Array,
    classes: range,
    softmaxes: Array,  # from `finish_divergence`
    distillation: Distillation,
    criterion: Criterion,
    grad_output: Array,
    out: Array,  # a row's element may lie over the teacher's logit of that or an earlier class
    is_live: Array | None,  # (rows,): gets 1 for a counted row, and 0 otherwise
    rounding: Array | None,  # (1, rows): gets each row's residual, or gains it with `add`
    add: bool,
    all_rows: bool,  # as in `gather_rows`
) -> Launch:
    return Launch(
        _gradient_of_logits, (student.shape[1] // _ROWS.value,),
        *chunk, Exps.of(student), Exps.of(teacher), tile_pitch(student), classes.start,
        len(classes), softmaxes, distillation, criterion, grad_output, token_stride(grad_output),
        Exps.of(out), tile_pitch(out), is_live, rounding, int(add), ALL_ROWS=all_rows,
        num_warps=_WARPS, **PDL,
    )  # fmt: skip
