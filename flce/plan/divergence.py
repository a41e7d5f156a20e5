"""Plan the Jensen-Shannon divergences. Their backward is forward's pass with other grad_output."""

import functools
from collections.abc import Iterator

import torch

from flce.operands import GRADIENTS, SAVED_OF_A_CROSS_ENTROPY, SAVED_OF_A_DIVERGENCE
from flce.plan import chunks
from flce.plan.budget import Choice, HeadPlanner, Timing
from flce.plan.costs import Costs
from flce.plan.linear import allow_for_pytorch, plan_gradients
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.placement import place
from flce.plan.results import Shapes, result_shapes
from flce.plan.routes import choose_row_route
from flce.plan.rowwise import portable_bytes, step_launches
from flce.plan.search import Search, Stages
from flce.plan.spec import Spec
from flce.plan.stages import Stage
from flce.plan.unfused import DistillationCosts


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_divergence(spec: Spec) -> tuple[Pass]:
    step = Pass(spec)
    if "linear_weight" in step.layouts:
        return (_DistillationPlanner(spec).plan(),)
    step.route, step.reason = choose_row_route(spec.device, spec.options)
    shapes = result_shapes(step.layouts, spec.wanted, spec.options)
    if not step.tokens:
        return (step.do_nothing(shapes),)
    _read_rows(step)
    for name, (shape, dtype) in _plan_results(step).items():
        step.output(name, shape, dtype)
    step.block = chunks.row_chunk(step.tokens, step.layouts["input"].shape[-1], step.route)
    step.temporary_bytes = portable_bytes(step, step.block, step.schedule)
    step.launches += step.chunks * step_launches(step)
    return (step,)


def _read_rows(step: Pass) -> None:
    step.read_vector("target", torch.int64)
    for name in ("input", "teacher_input"):
        step.read_rows(name, step.layouts[name].dtype)


def _plan_results(step: Pass) -> Shapes:
    """Lay out the losses, and return the gradients that the pass makes."""
    shapes = result_shapes(step.layouts, step.spec.wanted, step.options)
    gradients = {name: shapes[name] for name in GRADIENTS if name in shapes}
    if "grad_output" in step.layouts:
        step.schedule = "sweep"
        step.read_grad_output()
        step.scratch("token_loss", step.options.loss_dtype, step.tokens)
    else:
        step.schedule = "stored" if gradients else "loss"
        step.make_results(shapes)
        step.launches += "scale" in shapes
    return gradients


class _DistillationPlanner(HeadPlanner):
    def start(self) -> Pass:
        step, options = Pass(self.spec), self.options
        step.route, step.reason = choose_row_route(self.spec.device, options)
        if step.route == "fused":
            step.route, step.reason = "cublas", "a divergence needs both softmaxes before its terms"
        _read_rows(step)
        for side, dtype in [("linear", options.compute_dtype), ("teacher", options.teacher_dtype)]:
            step.read_weight(f"{side}_weight", dtype)
            step.read_vector(f"{side}_bias", dtype if options.autocast else None)
        if "grad_output" not in step.layouts:
            step.read_vector("divisor")
        return step

    def costs(self, step: Pass) -> Costs:
        return DistillationCosts(step)

    def by_rule(self, timing: Timing) -> Iterator[Choice]:
        sizes, wanted = self.costs(self.first).sizes, self.spec.wanted
        block, classes = (
            chunks.distillation_block(sizes, self.first.route, self.options),
            range(sizes.classes),
        )
        stage = Stage("softmax", *block, classes)
        if timing != "loss":
            stage = stage._replace(
                trained=classes if any(wanted[1:]) else range(0), with_input=wanted[0]
            )
        yield Choice(timing, [stage])

    def searched(self, timing: Timing, search: Search) -> Iterator[Stages]:
        return search.loss_only() if timing == "loss" else search.with_softmax(self.spec.wanted[0])

    def build(self, choice: Choice) -> Pass:
        step = self.start()
        plan_gradients(step, _plan_results(step), choice)
        if choice.is_searched and choice.timing != "loss":
            saved = SAVED_OF_A_DIVERGENCE
            saved += SAVED_OF_A_CROSS_ENTROPY if self.options.cross_entropy_weight else 0
            step.scratch("softmaxes", self.options.loss_dtype, step.tokens, saved)
        if step.compacts:
            step.scratch("order", torch.int64, step.tokens)
        allow_for_pytorch(step)
        return place(step, self.costs(step), choice.stages) if choice.stages else step
