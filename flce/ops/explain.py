"""The plan of a call, without the call."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from flce.linear.shards import group_of
from flce.ops import cross_entropy, jsd, linear_logprobs, linear_objective, regions, vocab_parallel
from flce.ops.autograd import Call, wanted_gradients
from flce.ops.linear_cross_entropy import check, linear_cross_entropy
from flce.plan.call import Plan, plan_call
from flce.plan.divergence import plan_divergence
from flce.plan.linear import plan_linear
from flce.plan.objective import plan_objective_call
from flce.plan.rowwise import plan_cross_entropy
from flce.plan.spec import Layout, Spec

_Explainer = tuple[Callable[..., Call], Callable[[Spec], Plan]]
_LINEAR, _ROWS, _DIVERGENCE = (
    functools.partial(plan_call, planner)
    for planner in (plan_linear, plan_cross_entropy, plan_divergence)
)
_WHOLE_HEADS: dict[Any, _Explainer] = {
    linear_cross_entropy: (check, _LINEAR),
    linear_logprobs.linear_logprobs: (linear_logprobs.check, _LINEAR),
    linear_objective.linear_objective: (linear_objective.check, plan_objective_call),
}
_FUNCTIONS: dict[Any, _Explainer] = {
    **_WHOLE_HEADS,
    **{
        getattr(vocab_parallel, f"vocab_parallel_{function.__name__}"): (
            vocab_parallel.planning(check_whole),
            planner,
        )
        for function, (check_whole, planner) in _WHOLE_HEADS.items()
    },
    cross_entropy.cross_entropy: (cross_entropy.check, _ROWS),
    jsd.jsd: (jsd.check_jsd, _DIVERGENCE),
    jsd.linear_jsd: (jsd.check_linear_jsd, _DIVERGENCE),
}


def explain(
    input: Tensor,
    linear_weight: Tensor | None = None,
    target: Tensor | None = None,
    *more: Any,
    of: Callable[..., Any] = linear_cross_entropy,
    **options: Any,
) -> Plan:
    """Return the plan that `of(input, linear_weight, target, *more, **options)` would run.

    It checks the arguments as the call would, runs no kernel, and allocates nothing. Grad mode,
    autocast and each tensor's `requires_grad` count as they stand.
    """
    if of not in _FUNCTIONS:
        names = ", ".join(f"flce.{function.__name__}" for function in _FUNCTIONS)
        raise ValueError(f"of must be one of {names}, got {of!r}")
    given = [input, linear_weight, target, *more]
    if linear_weight is None:  # cross_entropy's target, given by its name
        del given[1]
    while len(given) > 1 and given[-1] is None:
        given.pop()
    arguments = inspect.signature(of).bind(*given, **options)
    arguments.apply_defaults()
    check_arguments, planner = _FUNCTIONS[of]
    operands, checked, divisor = check_arguments(**arguments.arguments)
    spec = Spec.of(operands, wanted_gradients(operands), checked)
    if divisor is None:
        plan = planner(spec)
    else:
        plan = planner(spec.with_layouts(divisor=Layout.dense(checked.loss_dtype)))
        plan = dataclasses.replace(plan, launches=plan.launches + 2)  # which make it a tensor
    if checked.shards and spec.wanted[0]:
        shares = regions.count_shares(input, group_of(checked), options.get("whole_gradient"))
        plan = _with_shares(plan, shares)
    return plan


def _with_shares(plan: Plan, shares: int) -> Plan:
    part = "the whole of dX" if shares == 1 else f"1/{shares} of dX, to be summed above the call"
    reason = f"{plan.reason[:-1]}; each rank gets {part}."
    return dataclasses.replace(plan, reason=reason, launches=plan.launches + (shares > 1))
