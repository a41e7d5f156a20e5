"""Forward or backward of the cross-entropy of a head: plan it, and hand it to an engine."""

import functools
from collections.abc import Callable

from torch import Tensor

from flce.linear import shards
from flce.linear.counting import BOUND, Bound, bound_of, counted_tokens
from flce.linear.engines import unfused
from flce.memory import Memory, carry_out
from flce.operands import GRADIENTS, OBJECTIVE, Exchange, Operands, Results, Wanted
from flce.options import Options
from flce.plan.linear import plan_linear
from flce.plan.passes import Pass
from flce.plan.spec import Spec
from flce.rowwise.labels import check_labels_on_cpu, check_temperatures_on_cpu


def _check_tokens(operands: Operands, options: Options) -> None:
    ids = operands.target if operands.picks is None else operands.picks
    assert ids is not None
    assert operands.linear_weight is not None
    check_labels_on_cpu(ids, options.vocab or len(operands.linear_weight), options.ignore_index)
    if operands.temperatures is not None and ids.is_cpu:
        counted = counted_tokens(operands, options)
        assert counted is not None
        check_temperatures_on_cpu(operands.temperatures, counted)
    if options.shards:
        shards.check_same_batch(ids, options)


def run_objective(
    step: Pass, operands: Operands, options: Options, objective: Callable[[range, Exchange], None]
) -> Results:
    _check_tokens(operands, options)
    bound = bound_of(step, operands, options)
    results = carry_out(step, operands, _run_pass, **{BOUND: bound, OBJECTIVE: objective})
    if step.waits_to_redo:
        assert results.excess_error is not None
        if not _all_ranks(results.excess_error.sum() <= 0, options):  # backward makes them instead
            results = results._replace(**dict.fromkeys(GRADIENTS))
    return bound.noted_in(results, step)


def _all_ranks(holds: Tensor, options: Options) -> bool:
    """A backward that makes dX adds it up over the shards, so they must decide alike."""
    return bool(
        shards.gather(holds[None], shards.group_of(options)).all() if options.shards else holds
    )


def run(operands: Operands, wanted: Wanted, options: Options) -> Results:
    if operands.grad_output is None:
        _check_tokens(operands, options)
    (step,) = plan_linear(Spec.of(operands, wanted, options))
    bound = bound_of(step, operands, options)
    results = bound.noted_in(carry_out(step, operands, _run_pass, **{BOUND: bound}), step)
    if step.later is None:
        return results
    return results._replace(kept=functools.partial(_from_kept, step.later, results.kept, bound))


def _from_kept(step: Pass, kept: Tensor, bound: Bound, grad_output: Tensor) -> Results:
    """Make the head's gradients. It uses `kept` up."""
    operands = Operands(kept, grad_output=grad_output)
    return carry_out(step, operands, _run_pass, **{BOUND: bound, "kept": kept})


def _run_pass(step: Pass, memory: Memory) -> None:
    if step.is_tiled:
        from flce.linear.engines import tiled_program  # it imports Triton

        tiled_program.program(step, memory[BOUND]).run(memory)
    else:
        unfused.run(step, memory)
    if step.options.shards and "grad_input" in step.outputs:
        shards.add_up(memory["grad_input"], step.options)
