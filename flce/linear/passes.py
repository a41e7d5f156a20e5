"""Forward or backward of the cross-entropy of a head: plan it, and hand it to an engine."""

import functools

from torch import Tensor

from flce.linear import shards
from flce.linear.engines import unfused
from flce.memory import Memory, carry_out
from flce.operands import Operands, Results, Wanted
from flce.options import Options
from flce.plan.linear import plan_linear
from flce.plan.passes import Pass
from flce.plan.spec import Spec
from flce.rowwise.labels import check_labels_on_cpu


def run(operands: Operands, wanted: Wanted, options: Options) -> Results:
    target, weight = operands.target, operands.linear_weight
    if operands.grad_output is None and target is not None and weight is not None:
        check_labels_on_cpu(target, options.vocab or len(weight), options.ignore_index)
        if options.shards:
            shards.check_same_batch(target, options)
    (step,) = plan_linear(Spec.of(operands, wanted, options))
    results = carry_out(step, operands, _run_pass)
    if step.later is None:
        return results
    return results._replace(kept=functools.partial(_from_kept, step.later, results.kept))


def _from_kept(step: Pass, kept: Tensor, grad_output: Tensor) -> Results:
    """Make the head's gradients. It uses `kept` up."""
    return carry_out(step, Operands(kept, grad_output=grad_output), _run_pass, kept=kept)


def _run_pass(step: Pass, memory: Memory) -> None:
    if step.route == "fused":
        from flce.linear.engines import fused_program  # it imports Triton

        fused_program.program(step).run(memory)
    else:
        unfused.run(step, memory)
    if step.options.shards and "grad_input" in step.outputs:
        shards.add_up(memory["grad_input"], step.options)
