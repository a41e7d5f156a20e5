"""The peak memory of passes, from what they have laid out."""

import math
from collections.abc import Sequence

from flce.operands import GRADIENTS
from flce.plan.passes import Pass
from flce.plan.results import Shapes, gradient_shapes

_RESULTS = ("loss", "lse", "entropy", "argmax", "z_loss", "counted")


def bytes_of(shapes: Shapes) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())


def peak_bytes(passes: Sequence[Pass], held: int = 0) -> int:
    """Return the peak of passes that run in turn, and of scaling what they have stored."""
    peak = 0
    for step in passes:
        held += bytes_of(step.outputs)
        peak = max(peak, held + working_bytes(step))
        for name, dtype in step.rounded.items():
            shape, summed_in = step.outputs[name]
            peak = max(peak, held + math.prod(shape) * dtype.itemsize + step.temporary_bytes)
            held -= math.prod(shape) * (summed_in.itemsize - dtype.itemsize)
    if "unit" in (first := passes[0]).outputs:  # then they cannot be scaled where they lie
        final = gradient_shapes(first.layouts, first.spec.wanted)
        narrowed = {name: x for name, x in final.items() if x[1] != first.options.loss_dtype}
        peak = max(peak, held + bytes_of(narrowed) + first.temporary_bytes)
    return peak


def working_bytes(step: Pass) -> int:
    of_stages = (bytes_of(x.allocated) + x.temporary_bytes for x in step.stages)
    own = step.workspace_bytes + bytes_of(step.separate) + step.temporary_bytes
    return own + max(of_stages, default=0)


def result_bytes(step: Pass) -> int:
    return bytes_of({name: step.outputs[name] for name in _RESULTS if name in step.outputs})


def scratch_bytes(step: Pass, before_stages: bool = False) -> int:
    """Return the scratch of a head's pass, and of its backward if it keeps E for one.

    `before_stages` is what the buffers of its stages will come on top of.
    """
    passes, saved = [step] if step.later is None else [step, step.later], 0
    if "grad_output" in step.layouts:  # the softmax and the scale of forward
        saved = (
            3 * step.tokens * ("softmax" in step.layouts) + 1
        ) * step.options.loss_dtype.itemsize
    if before_stages:
        peak = saved + bytes_of(step.outputs) + working_bytes(step)
    else:
        peak = peak_bytes(passes, saved)
    gradients = gradient_shapes(step.layouts, step.spec.wanted)
    if step.options.shards:  # all ranks must agree, and their gradients differ
        made = {name for each in passes for name in GRADIENTS if name in each.outputs}
        gradients = {name: gradients[name] for name in made}
    return peak - result_bytes(step) - bytes_of(gradients)
