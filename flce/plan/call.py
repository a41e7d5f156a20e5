"""The plan of a whole call, forward and backward: what `flce.explain` shows."""

import dataclasses
import math
from collections.abc import Callable

import torch

from flce.operands import GRADIENTS
from flce.options import Options
from flce.plan.passes import Pass
from flce.plan.results import Shapes, result_shapes
from flce.plan.routes import Route
from flce.plan.spec import Layout, Spec

Planner = Callable[[Spec], tuple[Pass, ...]]
_RETURNED = ("loss", "lse", "entropy", "argmax", "z_loss", "counted")
_MIB = 2**20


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
            "scratch": f"{self.scratch_bytes / _MIB:.1f} MiB",
            "peak": f"{self.peak_bytes / _MIB:.1f} MiB",
            "launches": self.launches,
        }
        return "\n".join(f"{name:9} {value}" for name, value in rows.items())


def plan_call(planner: Planner, spec: Spec) -> Plan:
    forward, options = planner(spec), spec.options
    results = result_shapes(spec.by_name(), spec.wanted, options)
    loss = Layout.dense(options.loss_dtype, *results["loss"][0])
    softmax = (
        Layout.dense(options.loss_dtype, *results["softmax"][0]) if "softmax" in results else None
    )
    of_backward = spec.with_layouts(grad_output=loss, softmax=softmax)
    gradients = result_shapes(of_backward.by_name(), spec.wanted, options)
    stored = {name: results[name] for name in GRADIENTS if name in results}
    backward = planner(of_backward) if gradients and not stored else ()

    peak = held = 0
    for step in (*forward, *backward):
        peak, held = _through(step, peak, held)
    # Stored gradients are scaled where they lie, unless their dtype changes.
    narrowed = {
        name: shape for name, shape in gradients.items() if shape != stored.get(name, shape)
    }
    peak = max(peak, held + _bytes(narrowed))
    returned = _bytes({name: results[name] for name in _RETURNED if name in results})
    if not backward or "grad_input" in backward[0].outputs or "linear_weight" in forward[0].layouts:
        returned += _bytes(gradients)

    passes = (*forward, *backward)
    launches = sum(step.launches for step in passes)
    if gradients:
        launches += _launches_around_backward(forward[0], bool(stored))
    products = float(sum(step.products for step in passes))
    reason = f"{forward[0].reason}; {_why_this_schedule(forward, backward)}"
    reason = (
        f"{reason[0].upper()}{reason[1:]}." if not reason.startswith("backend") else f"{reason}."
    )
    return Plan(forward[0].route, reason, products, peak - returned, peak, launches, passes)


def _bytes(shapes: Shapes) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())


def _through(step: Pass, peak: int, held: int) -> tuple[int, int]:
    held += _bytes(step.outputs)
    peak = max(peak, held + step.workspace_bytes + _bytes(step.separate) + step.temporary_bytes)
    for name, dtype in step.rounded.items():
        shape, summed_in = step.outputs[name]
        peak = max(peak, held + math.prod(shape) * dtype.itemsize)
        held -= math.prod(shape) * (summed_in.itemsize - dtype.itemsize)
    return peak, held


def _launches_around_backward(forward: Pass, is_stored: bool) -> int:
    """Count what the autograd Functions of `ops` launch themselves."""
    options = forward.options
    # The scores keep a copy of the entropy, and negate their grad_output.
    launches = 1 + options.entropy if isinstance(options, Options) and options.scores else 0
    if not is_stored:
        return launches + (options.reduction == "mean")
    if options.reduction != "none":
        return launches + 1
    # dX is scaled by rows: compare the labels, fill a zero, mask grad_output with it, and multiply.
    widened = forward.layouts["target"].dtype != torch.int64
    return launches + 4 + widened + (options.compute_dtype == torch.float16)


def _why_this_schedule(forward: tuple[Pass, ...], backward: tuple[Pass, ...]) -> str:
    step, options = forward[-1], forward[0].options
    if step.schedule == "nothing":
        return "there are no tokens"
    size = f"{step.chunks} chunk{'s' * (step.chunks > 1)} of {step.block.tokens} tokens"
    if step.schedule == "sweep":
        return "so much smoothing must be subtracted before rounding, so forward sweeps again"
    if step.schedule == "stored":
        return f"forward makes the gradients with the loss, in {size}"
    if not backward:
        return f"no gradient is needed, so forward makes only the loss, in {size}"
    if "linear_weight" not in step.layouts:
        return "backward reads the rows again"
    if options.reduction == "none":
        return "each token's grad_output is unknown in forward, so backward makes the logits again"
    cause = "recompute=True" if isinstance(options, Options) else "float16 needs the loss scale"
    return f"{cause}, so backward makes the logits again"
