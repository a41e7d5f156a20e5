"""The plan of a whole call, forward and backward: what `flce.explain` shows."""

import dataclasses
from collections.abc import Callable

import torch

from flce.operands import GRADIENTS
from flce.options import Options
from flce.plan import footprint
from flce.plan.budget import MIB, backward_spec
from flce.plan.linear import sweeps_in_forward
from flce.plan.passes import Pass
from flce.plan.results import gradient_shapes
from flce.plan.routes import Route
from flce.plan.spec import Spec

Planner = Callable[[Spec], tuple[Pass]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call runs. Its figures are those of forward and one backward, if it needs any."""

    route: Route
    reason: str  # why this route and this schedule
    products: float  # matrix products of the head's size, with nothing ignored
    scratch_bytes: int  # the peak, less the gradients and results that the call returns
    peak_bytes: int  # above the inputs
    launches: int
    passes: tuple[Pass, ...] = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        rows = {
            "route": self.route,
            "reason": self.reason,
            "products": f"{self.products:g}",
            "scratch": f"{self.scratch_bytes / MIB:.1f} MiB",
            "peak": f"{self.peak_bytes / MIB:.1f} MiB",
            "launches": self.launches,
        }
        return "\n".join(f"{name:9} {value}" for name, value in rows.items())


def plan_call(planner: Planner, spec: Spec) -> Plan:
    (forward,) = planner(spec)
    gradients = gradient_shapes(forward.layouts, spec.wanted)
    is_stored = forward.later is not None or any(name in forward.outputs for name in GRADIENTS)
    backward = forward.later
    if gradients and not is_stored:
        (backward,) = planner(backward_spec(spec))
    passes = (forward,) if backward is None else (forward, backward)

    peak, returned = footprint.peak_bytes(passes), footprint.result_bytes(forward)
    if "grad_input" in passes[-1].outputs or "linear_weight" in forward.layouts:
        returned += footprint.bytes_of(gradients)  # or it overwrites the logits
    launches = sum(step.launches for step in passes)
    if gradients:
        launches += _launches_around_backward(forward, is_stored)
    products = round(sum(step.products for step in passes), 3)
    reason = f"{forward.reason}; {_why_this_schedule(forward, backward)}"
    reason += _of_precision(forward) + _of_ignored(forward)
    reason = (
        f"{reason[0].upper()}{reason[1:]}." if not reason.startswith("backend") else f"{reason}."
    )
    return Plan(forward.route, reason, float(products), peak - returned, peak, launches, passes)


def _launches_around_backward(forward: Pass, is_stored: bool) -> int:
    """Count what the autograd Functions of `ops` launch themselves."""
    options = forward.options
    if options.objective:
        return 1  # the scaling; what surrounds the objective counts as its own
    # The scores keep a copy of the entropy, and negate their grad_output.
    launches = 1 + options.entropy if isinstance(options, Options) and options.scores else 0
    if "picks" in forward.layouts:  # a copy of them too, and mask and sum their gradient
        launches += 4 + (forward.layouts["picks"].dtype != torch.int64)
    if not is_stored:
        return launches + (options.reduction == "mean")
    scales = any(name in forward.outputs for name in GRADIENTS)
    if options.reduction != "none":
        return launches + scales
    # By rows: compare the labels, fill a zero, mask grad_output with it, and multiply dX.
    widened = forward.layouts["target"].dtype != torch.int64
    return launches + 3 + scales + widened + (options.compute_dtype == torch.float16)


def _why_this_schedule(forward: Pass, backward: Pass | None) -> str:
    options = forward.options
    if forward.schedule == "nothing":
        return "there are no tokens"
    if forward.schedule == "kept":
        return "forward keeps the softmax, from which backward makes the head's gradient"
    if forward.schedule == "stored":
        if isinstance(options, Options) and sweeps_in_forward(forward):
            return "so much smoothing must be subtracted before rounding, so forward sweeps again"
        if options.objective:
            waits = ", and waits once to learn whether they are right" * forward.waits_to_redo
            return f"forward runs the objective and makes the gradients, {_how(forward)}{waits}"
        return f"forward makes the gradients with the loss, {_how(forward)}"
    if backward is None:
        return f"no gradient is needed, so forward makes only the loss, {_how(forward)}"
    if "linear_weight" not in forward.layouts:
        return "backward reads the rows again"
    cause = "float16 needs the loss scale"
    if options.reduction == "none":
        cause = "each token's grad_output is unknown in forward"
    elif isinstance(options, Options) and options.recompute:
        cause = "recompute=True"
    return f"{cause}, so backward makes the logits again, {_how(backward)}"


def _of_precision(step: Pass) -> str:
    if step.in_fp8:
        return "; the gradient products run in FP8, and again in bfloat16 if they miss its bound"
    if step.asks_for_fp8 and step.options.has_picks:
        return "; the gradient products stay in bfloat16, since FP8 is too coarse for K targets"
    if step.asks_for_fp8 and step.tokens:
        return "; the gradient products stay in bfloat16, since FP8 would not pay at this size"
    return ""


def _of_ignored(step: Pass) -> str:
    if "linear_weight" not in step.layouts or not {"target", "picks"} & set(step.layouts):
        return ""
    counting = step.options.counting
    if step.route == "fused":
        return "; it reads the count on the device, so nothing waits" if counting == "read" else ""
    if counting == "read":
        return "; it waits once for the count, and multiplies only the counted tokens"
    if counting:
        return "; it multiplies at most max_counted tokens"
    return '; it multiplies ignored tokens too, so max_counted="count" pays if a tenth or more are'


def _how(step: Pass) -> str:
    how = f"in {step.chunks} chunk{'s' * (step.chunks > 1)} of {step.block.tokens} tokens"
    if not step.stages:
        return how
    first, *others = (placed.stage for placed in step.stages)
    if first.is_sliced and not first.keeps:
        how += f" by {first.width} classes"
    if first.keeps:
        how += ", with the softmax kept in dW's own memory"
    if again := sum(len(stage.classes) for stage in others if stage.kind == "sweep"):
        how += f"; to save memory, {again} classes follow in passes of their own"
    return how
