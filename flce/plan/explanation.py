"""The plan of a whole call, forward and backward: what `flce.explain` shows."""

import dataclasses
from collections.abc import Iterator

import torch

from flce.integers import MIB
from flce.operands import gradient_shapes
from flce.plan.objective import passes_of
from flce.plan.ranges import plan_pass, plan_with_objective
from flce.problem import Problem
from flce.runtime.passes import BackendName, PassPlan, Run, bytes_of, peak_bytes


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call runs. Its figures are those of forward and one backward, if it needs any.

    Attributes:
        route: The backend: `"fused"`, `"cublas"`, `"torch"` or `"compile"`.
        reason: Why the call takes this backend and this schedule.
        products: The number of GEMMs of the head's size, with no token ignored.
        scratch_bytes: The peak, less the returned gradients and results. `max_scratch` limits it.
        peak_bytes: The most memory above the inputs.
        launches: The number of kernel launches, without collectives or an objective's own. A sort
            or a call of cuBLAS counts as one. On the portable backends it is an estimate.
    """

    route: BackendName
    reason: str
    products: float
    scratch_bytes: int
    peak_bytes: int
    launches: int
    passes: tuple[PassPlan, ...] = dataclasses.field(repr=False, compare=False)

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


def explain_objective(problem: Problem) -> Plan:
    inside, why_not = plan_with_objective(problem)
    if inside is not None:
        return _explained(problem, [inside])
    plan = explain_call(problem._replace(row_tokens=1))
    reason = f"{plan.reason[:-1]}; the objective follows linear_logprobs, since {why_not}."
    return dataclasses.replace(plan, reason=reason)


def explain_call(problem: Problem) -> Plan:
    return _explained(problem, passes_of(problem, plan_pass))


def _explained(problem: Problem, passes: list[PassPlan]) -> Plan:
    forward, tokens = passes[0], problem.tokens
    runs = [plan.run_of(tokens, problem.row_tokens) for plan in passes]
    peak, returned = peak_bytes(passes, tokens), forward.returned_bytes(tokens)
    if problem.operands.linear_weight is not None or "grad_input" in passes[-1].memory.outputs:
        returned += bytes_of(gradient_shapes(problem.operands, problem.wanted), tokens)
    launches = sum(map(PassPlan.launches, passes, runs))
    if any(problem.wanted):
        launches += _launches_around_backward(forward)
    reason = "; ".join(_reasons(passes, runs)) + "."
    reason = reason if reason.startswith("backend") else reason[0].upper() + reason[1:]
    gemms = float(round(sum(plan.gemms for plan in passes), 3))
    return Plan(forward.backend.name, reason, gemms, peak - returned, peak, launches, tuple(passes))


def _launches_around_backward(forward: PassPlan) -> int:
    """Count what the autograd Functions of `ops` launch themselves."""
    operands, options = forward.problem.operands, forward.problem.options
    if options.objective:
        return 1  # the scaling; what surrounds the objective counts as its own
    # The scores keep a copy of the entropy, and negate their grad_output.
    launches = 1 + options.entropy if getattr(options, "scores", False) else 0
    if operands.gather_ids is not None:  # a copy of them too, and mask and sum their gradient
        launches += 4 + (operands.gather_ids.dtype != torch.int64)
    launches += 4 * bool(options.top_k)
    if not forward.makes_gradients:  # the mean's scale, and the random offsets of any samples
        return launches + (options.reduction == "mean") + forward.problem.is_sampled
    scales = forward.has_gradient_outputs
    if options.reduction != "none":
        return launches + scales
    # By rows: compare the labels, fill a zero, mask grad_output with it, and multiply dX.
    widened = operands.target.dtype != torch.int64
    return launches + 3 + scales + widened + (options.compute_dtype == torch.float16)


def _reasons(passes: list[PassPlan], runs: list[Run]) -> Iterator[str]:
    forward, options = passes[0], passes[0].problem.options
    yield forward.backend.reason
    if forward.schedule == "empty":
        yield "there are no tokens"
        return
    how = _how(passes[-1], runs[-1])
    if forward.problem.is_sampled:
        yield (
            f"forward draws {options.grad_samples} samples of each token's softmax, "
            f"{_how(forward, runs[0])}, and backward makes the gradients from those"
        )
    elif forward.schedule == "save":
        yield "forward saves the softmax, from which backward makes the head's gradient"
    elif forward.schedule == "precompute" and getattr(forward.backend, "needs_recompute", False):
        yield "so much smoothing is subtracted before rounding, so forward recomputes the logits"
    elif options.objective:
        waits = ", and waits once to learn whether they are right" * forward.waits_to_redo
        yield f"forward runs the objective and makes the gradients, {how}{waits}"
    elif forward.schedule == "precompute":
        yield f"forward makes the gradients with the loss, {how}"
    elif len(passes) == 1:
        yield f"no gradient is needed, so forward makes only the loss, {how}"
    elif forward.problem.operands.linear_weight is None:
        yield "backward reads the rows again"
    else:
        cause = "recompute=True" if options.recompute else "float16 needs the loss scale"
        if options.reduction == "none":
            cause = "each token's grad_output is unknown in forward"
        yield f"{cause}, so backward makes the logits again, {how}"
    yield from forward.backend.remarks()


def _how(plan: PassPlan, run: Run) -> str:
    (first, *others), chunks = (placed.phase for placed in plan.phases), plan.chunks(run)
    tokens = min(run.tokens, run.tokens_a_chunk(first))
    how = f"in {chunks} chunk{'s' * (chunks > 1)} of {tokens} tokens"
    if first.saves_exps:
        how += ", with the softmax saved in dW's own memory"
    elif first.is_sliced and first.kind != "wgrad":
        how += f" by {first.width} classes"
    if again := sum(len(phase.classes) for phase in others if phase.kind == "recompute"):
        how += f"; to save memory, {again} classes follow in passes of their own"
    return how
