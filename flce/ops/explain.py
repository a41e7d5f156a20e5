"""The plan of a call, without the call."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from flce.ops import (
    cross_entropy,
    jsd,
    linear_logprobs,
    linear_objective,
    linear_topk,
    regions,
    vocab_parallel,
    vocab_parallel_jsd,
)
from flce.ops.autograd import Call, wanted_gradients
from flce.ops.linear_cross_entropy import check, linear_cross_entropy
from flce.plan.explanation import Plan, explain_call, explain_objective
from flce.problem import Layout, Problem
from flce.runtime.shards import group_of

_WHOLE_HEADS: dict[Any, Callable[..., Call]] = {
    linear_cross_entropy: check,
    linear_logprobs.linear_logprobs: linear_logprobs.check,
    linear_objective.linear_objective: linear_objective.check,
}
_CHECKS: dict[Any, Callable[..., Call]] = {
    **_WHOLE_HEADS,
    **{
        getattr(vocab_parallel, f"vocab_parallel_{function.__name__}"): vocab_parallel.planning(
            check
        )
        for function, check in _WHOLE_HEADS.items()
    },
    cross_entropy.cross_entropy: cross_entropy.check,
    jsd.jsd: jsd.check_jsd,
    jsd.linear_jsd: jsd.check_linear_jsd,
    vocab_parallel_jsd.vocab_parallel_linear_jsd: vocab_parallel_jsd.check_alone,
    linear_topk.linear_topk: linear_topk.check,
}


def explain(
    input: Tensor,
    linear_weight: Tensor | None = None,
    target: Tensor | int | None = None,
    *more: Any,
    of: Callable[..., Any] = linear_cross_entropy,
    **options: Any,
) -> Plan:
    """Return the plan that `of(input, linear_weight, target, *more, **options)` would run.

    It checks the arguments as the call would, runs no kernel, and allocates nothing. Grad mode,
    autocast and each tensor's `requires_grad` count as they stand.

    Args:
        of: Any of flce's losses, `linear_logprobs` or `linear_topk`. The other arguments are that
            function's, in its order. A `vocab_parallel_` one needs `shard_sizes` or a DTensor.

    Returns:
        A `Plan`. Print it to see the backend, the reason, the GEMMs and the memory.
    """
    if of not in _CHECKS:
        names = ", ".join(f"flce.{function.__name__}" for function in _CHECKS)
        raise ValueError(f"of must be one of {names}, got {of!r}")
    given = [input, linear_weight, target, *more]
    if linear_weight is None:  # cross_entropy's target, given by its name
        del given[1]
    while len(given) > 1 and given[-1] is None:
        given.pop()
    arguments = inspect.signature(of).bind(*given, **options)
    arguments.apply_defaults()
    operands, checked, divisor = _CHECKS[of](**arguments.arguments)
    problem = Problem.of(operands, wanted_gradients(operands), checked)
    if checked.sequence_parallel:  # the gathered input
        for name in ("input", "teacher_input"):
            if (rows := getattr(operands, name)) is not None:
                problem = problem.with_operands(Layout.dense(name, rows.dtype, rows.shape[-1]))
    if divisor is not None:
        problem = problem.with_operands(Layout.dense("divisor", checked.loss_dtype))
    if "objective" in arguments.arguments:
        plan = explain_objective(linear_objective.with_rows(problem, operands.input))
    else:
        plan = explain_call(problem)
    if divisor is not None:  # two launches make it a tensor
        plan = dataclasses.replace(plan, launches=plan.launches + 2)
    if checked.sequence_parallel and problem.wanted[0]:
        plan = _with_own_slice(plan)
    elif checked.shards and problem.wanted[0]:
        shares = regions.count_shares(input, group_of(checked), options.get("whole_gradient"))
        plan = _with_shares(plan, shares)
    return plan


def _with_shares(plan: Plan, shares: int) -> Plan:
    part = "the whole of dX" if shares == 1 else f"1/{shares} of dX, to be summed above the call"
    reason = f"{plan.reason[:-1]}; each rank gets {part}."
    return dataclasses.replace(plan, reason=reason, launches=plan.launches + (shares > 1))


def _with_own_slice(plan: Plan) -> Plan:
    when = "chunk by chunk" if any(x.sending_phase for x in plan.passes) else "once it is whole"
    reason = f"{plan.reason[:-1]}; dX is reduce-scattered {when}."
    return dataclasses.replace(plan, reason=reason, launches=plan.launches + 1)
