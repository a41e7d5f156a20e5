"""The launches of a whole pass on the fused or cublas route, listed once for its plan."""

import functools
from collections.abc import Iterator

from flce.kernels.gemm.chunk import TokenOrder, order_tokens
from flce.kernels.gemm.picks import lead_targets
from flce.kernels.launch import Call, Launch, Relaunch, Steps, launches_of
from flce.kernels.program import Program
from flce.kernels.rows.scale import scaling_after
from flce.kernels.rows.totals import smoothing_weights, total_tokens
from flce.linear import float16, schedules, shards
from flce.linear.counting import BOUND, Bound
from flce.linear.engines.tiled import Chunks, Weights
from flce.linear.engines.tiled_scores import ObjectiveChunks, picking
from flce.operands import Criterion, Mean, Picks, Totals
from flce.plan.call import plan_call
from flce.plan.chunks import MOST_NARROW_CHUNKS
from flce.plan.linear import MANY_TOKENS, plan_linear
from flce.plan.objective import plan_objective
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.stages import cut

# A program takes some kilobytes for each launch, so few long ones are kept.
_MOST_LAUNCHES_OF_A_SHORT_ONE, _CACHED_LONG_ONES = 64, 16


def program(step: Pass) -> Program:
    return (_short if step.launches <= _MOST_LAUNCHES_OF_A_SHORT_ONE else _long)(step)


def _new_program(step: Pass) -> Program:
    return Program(_steps(step), functools.partial(_for_any_n, step))


_short = functools.lru_cache(maxsize=CACHED_PLANS)(_new_program)
_long = functools.lru_cache(maxsize=_CACHED_LONG_ONES)(_new_program)


def _steps(step: Pass) -> Steps:
    buffers, options = step.buffers, step.options
    steps: Steps = [] if step.schedule == "weights" else list(_begin(step))
    for placed in step.stages:
        if placed.stage.kind == "weights":
            schedules.run_weights(Weights(step, placed, steps))
        else:
            asks = options.objective and placed.stage.kind == "softmax"
            engine = ObjectiveChunks if asks else Chunks
            chunks = cut(range(step.tokens), placed.stage.tokens)
            schedules.run_chunks(engine(step, placed, steps), chunks)
    if step.schedule == "loss":
        steps += picking(step, range(step.tokens))
    if "token_loss" in buffers and (totals := Totals.of(buffers, options)).is_wanted:
        steps.append(total_tokens(totals, Criterion.of(buffers, options), step.tokens))
    for launch in launches_of(steps) if step.route == "cublas" else ():
        launch.stop_overlapping()  # only Hopper and later GPUs can
    return steps


def _begin(step: Pass) -> Iterator[Launch | Call]:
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
    temperatures, is_mean = buffers.get("temperatures"), options.reduction == "mean"
    launch = order_tokens(criterion, temperatures, order, range(step.tokens), vocab, mean, is_mean)
    yield Call(_holding_to, (BOUND,), launch) if options.counting == "promised" else launch
    if "unit" in buffers:
        yield Call(float16.lift, float16.lift_arguments(buffers, options))


def _holding_to(ordering: Relaunch, bound: Bound) -> None:
    ordering(1, bound.most)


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
