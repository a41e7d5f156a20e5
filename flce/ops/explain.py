"""The plan of a call, without the call."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from flce.ops import cross_entropy, jsd, linear_logprobs, vocab_parallel
from flce.ops.autograd import Call, wanted_gradients
from flce.ops.linear_cross_entropy import check, linear_cross_entropy
from flce.plan.call import Plan, Planner, plan_call
from flce.plan.divergence import plan_divergence
from flce.plan.linear import plan_linear
from flce.plan.rowwise import plan_cross_entropy
from flce.plan.spec import Layout, Spec

_FUNCTIONS: dict[Any, tuple[Callable[..., Call], Planner]] = {
    linear_cross_entropy: (check, plan_linear),
    linear_logprobs.linear_logprobs: (linear_logprobs.check, plan_linear),
    vocab_parallel.vocab_parallel_linear_cross_entropy: (
        vocab_parallel.planning(check),
        plan_linear,
    ),
    vocab_parallel.vocab_parallel_linear_logprobs: (
        vocab_parallel.planning(linear_logprobs.check),
        plan_linear,
    ),
    cross_entropy.cross_entropy: (cross_entropy.check, plan_cross_entropy),
    jsd.jsd: (jsd.check_jsd, plan_divergence),
    jsd.linear_jsd: (jsd.check_linear_jsd, plan_divergence),
}


def explain(
    input: Tensor,
    linear_weight: Tensor | None = None,
    target: Tensor | None = None,
    *more: Tensor | None,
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
        return plan_call(planner, spec)
    plan = plan_call(planner, spec.with_layouts(divisor=Layout.dense(checked.loss_dtype)))
    return dataclasses.replace(plan, launches=plan.launches + 2)  # which make it a tensor
