"""The launches of a whole pass on the fused or cublas route, listed once for its plan."""

import functools
from collections.abc import Iterator

from torch import Tensor

from flce._compat import Ready
from flce.integers import ceil_div, round_up
from flce.kernels.gemm.chunk import TokenOrder, order_tokens
from flce.kernels.gemm.picks import lead_targets
from flce.kernels.gemm.sort_picks import sort_picks
from flce.kernels.launch import Call, Expansion, Launch, Relaunch, Step, Steps, launches_of
from flce.kernels.program import Program
from flce.kernels.rows.scale import scaling_after
from flce.kernels.rows.totals import smoothing_weights, total_tokens
from flce.linear import float16, schedules, shards
from flce.linear.counting import BOUND, Bound
from flce.linear.engines.fp8 import Fp8Chunks, Fp8ObjectiveChunks
from flce.linear.engines.redo import Redo
from flce.linear.engines.tiled import Chunks, Weights
from flce.linear.engines.tiled_scores import ObjectiveChunks, picking
from flce.operands import Criterion, Mean, Picks, Totals
from flce.plan.call import plan_call
from flce.plan.chunks import MOST_NARROW_CHUNKS
from flce.plan.linear import MANY_TOKENS, plan_linear
from flce.plan.objective import plan_objective
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.stages import Stage, cut
from flce.plan.tiles import TILE_ROWS

# A program takes some kilobytes for each launch, so few long ones are kept.
_MOST_LAUNCHES_OF_A_SHORT_ONE, _CACHED_LONG_ONES = 64, 16
_Evened = tuple[int, int]  # so many of a stage's first chunks take only so many tokens


def program(step: Pass, bound: Bound | None = None) -> Program:
    evened = None
    if bound is not None and step.compacts:
        evened = tuple(_evened(step, placed.stage, bound) for placed in step.stages)
    return (_short if step.launches <= _MOST_LAUNCHES_OF_A_SHORT_ONE else _long)(step, evened)


def _evened(step: Pass, stage: Stage, bound: Bound) -> _Evened:
    """A last chunk of a few counted tokens would still read W twice, and rewrite dW."""
    chunks, options = ceil_div(bound.most, stage.tokens), step.options
    if chunks < 2 or options.objective or options.chunk_size:
        return 0, stage.tokens
    return chunks, min(stage.tokens, round_up(ceil_div(bound.most, chunks), TILE_ROWS))


def _new_program(step: Pass, evened: tuple[_Evened, ...] | None) -> Program:
    return Program(_steps(step, evened), functools.partial(_for_any_n, step))


_short = functools.lru_cache(maxsize=CACHED_PLANS)(_new_program)
_long = functools.lru_cache(maxsize=_CACHED_LONG_ONES)(_new_program)


def _steps(step: Pass, evened: tuple[_Evened, ...] | None = None) -> Steps:
    buffers, options = step.buffers, step.options
    steps: Steps = [] if step.schedule == "weights" else list(_begin(step))
    for at, placed in enumerate(step.stages):
        if placed.stage.kind == "weights":
            schedules.run_weights(Weights(step, placed, steps))
        else:
            asks = options.objective and placed.stage.kind == "softmax"
            engine = ObjectiveChunks if asks else Chunks
            if placed.stage.in_fp8:
                engine = Fp8ObjectiveChunks if asks else Fp8Chunks
            places, (count, size) = range(step.tokens), evened[at] if evened else (0, 1)
            chunks = [
                *cut(places[: count * size], size),
                *cut(places[count * size :], placed.stage.tokens),
            ]
            schedules.run_chunks(engine(step, placed, steps), chunks)
            if "redo counted_tokens" in placed.buffers:
                schedules.run_chunks(Redo(step, placed, steps), chunks)
    if step.schedule == "loss":
        steps += picking(step, range(step.tokens))
    if "token_loss" in buffers and (totals := Totals.of(buffers, options)).is_wanted:
        steps.append(total_tokens(totals, Criterion.of(buffers, options), step.tokens))
    for launch in launches_of(steps) if step.route == "cublas" else ():
        launch.stop_overlapping()  # only Hopper and later GPUs can
    return steps


def _begin(step: Pass) -> Iterator[Step]:
    buffers, options = step.buffers, step.options
    criterion, own_bias = Criterion.of(buffers, options), buffers.get("linear_bias")
    if criterion.smoothing_weight is not None:
        bias = buffers.get("whole_bias", own_bias)
        if bias is not own_bias:
            yield Call(shards.join_classes, (own_bias, bias, options))
        yield smoothing_weights(bias, criterion)
    order = TokenOrder(buffers["order"], buffers["counted_tokens"])
    mean = Mean.of(buffers, options) if "scale" in buffers else None
    vocab = options.vocab or len(buffers["linear_weight"])
    if (picks := Picks.of(buffers)) is not None:
        yield lead_targets(picks, criterion, vocab)
        if "sorted_picks" in buffers:
            yield sort_picks(picks.ids, options.ignore_index, buffers["sorted_picks"])
    temperatures, is_mean = buffers.get("temperatures"), options.reduction == "mean"
    launch = order_tokens(criterion, temperatures, order, range(step.tokens), vocab, mean, is_mean)
    yield Expansion(_holding_to, (BOUND,), launch) if options.counting == "promised" else launch
    if step.may_redo:
        yield Call(Tensor.zero_, (buffers["excess_error"],))
    if "unit" in buffers:
        yield Call(float16.lift, float16.lift_arguments(buffers, options))


def _holding_to(ordering: Relaunch, bound: Bound) -> Iterator[Ready]:
    yield ordering((1, 1, 1), bound.most)


def _for_any_n(step: Pass) -> Iterator[Launch]:
    """Yield what backward will launch, and what the schedules of other N would."""
    passes, options = [step] if step.later is None else [step, step.later], step.options
    if step.schedule != "weights" and not options.has_budget:
        hidden = step.layouts["linear_weight"].shape[1]
        counts = [hidden // 2 + 1, hidden, 4 * hidden + 8192, MANY_TOKENS]
        if options.chunk_size:
            counts = [options.chunk_size * chunks for chunks in (2, MOST_NARROW_CHUNKS + 1)]
        for spec in map(step.spec.with_tokens, [1, 2, *counts]):
            if options.objective:
                passes += filter(None, [plan_objective(spec).step])
            elif step.schedule == "sweep":
                passes += plan_linear(spec)
            else:
                passes += plan_call(plan_linear, spec).passes
    for each in passes:
        yield from launches_of(_steps(each))
        yield from scaling_after(each)
