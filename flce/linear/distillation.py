"""The one pass of `linear_jsd`: its losses and, given a grad_output, its gradients."""

from torch import Tensor

from flce.linear import compaction, schedules
from flce.linear.compaction import Compaction
from flce.linear.counting import BOUND, bound_of
from flce.linear.engines import products
from flce.memory import Memory, carry_out, stage_views, views, without_autocast
from flce.operands import Distillation, Head, Operands, Results, Wanted
from flce.options import DivergenceOptions
from flce.plan.divergence import plan_divergence
from flce.plan.passes import Pass
from flce.plan.spec import Spec
from flce.plan.stages import Stage
from flce.rowwise.labels import check_labels_on_cpu
from flce.rowwise.passes import grad_output_of, scale_step, totals_step
from flce.rowwise.steps import row_steps


def run(operands: Operands, wanted: Wanted, options: DivergenceOptions) -> Results:
    if options.cross_entropy_weight and operands.grad_output is None:
        assert operands.target is not None
        assert operands.linear_weight is not None
        check_labels_on_cpu(operands.target, len(operands.linear_weight), options.ignore_index)
    (step,) = plan_divergence(Spec.of(operands, wanted, options))
    bound = bound_of(step, operands, options)
    return bound.noted_in(carry_out(step, operands, _run_pass, **{BOUND: bound}), step)


def _run_pass(step: Pass, memory: Memory) -> None:
    parts, steps = views(step.buffers, memory), row_steps(step.route)
    list(scale_step(step, parts, steps, len(parts["linear_weight"])))
    compaction.begin(step, parts)
    with without_autocast(parts["input"]):
        for placed in step.stages:
            own = stage_views(placed, memory, parts) | {"grad_output": grad_output_of(step, parts)}
            tokens = Compaction(step, placed.stage, own, memory[BOUND])
            schedules.run_chunks(_Distilling(step, placed.stage, tokens), tokens.chunks)
            del own, tokens  # its scratch must be free before the next stage takes its own
    list(totals_step(step, parts, steps, None))


class _Distilling(products.Products):
    def __init__(self, step: Pass, stage: Stage, tokens: Compaction) -> None:
        super().__init__(step, stage, tokens)
        parts, self.sides = self.parts, Distillation.of(self.parts, step.options)
        self.teacher = Head(
            parts["teacher_input"], parts["teacher_weight"], parts.get("teacher_bias")
        )
        self.grad_output = parts["grad_output"]

    def load(self, tokens: range) -> None:
        super().load(tokens)
        self.teacher_rows = products.counted_rows(
            self.step, self.compaction, "teacher_input", self.tokens, self.parts["teacher_rows"]
        )

    def _logits(self, classes: range) -> tuple[Tensor, Tensor]:
        student, teacher = self.block("logits", classes), self.block("teacher_logits", classes)
        products.project(self.rows, self.head.weight, classes, student)
        products.project(self.teacher_rows, self.teacher.weight, classes, teacher)
        if "exps" in self.parts:
            self.exps = self.block("exps", classes)
        elif self.stage.makes_gradients:
            narrow = self.parts["teacher_logits"].view(self.options.compute_dtype)
            self.exps = narrow[: len(student), : len(classes)]
        return student, teacher

    def pass_through(self, classes: range) -> None:
        raise AssertionError("a divergence needs whole rows, so its plans never slice them")

    def finish_softmax(self, classes: range) -> None:
        loss, sides = self.parts["token_loss"], self.sides
        self.rounding = (
            self.parts["rounding"][: len(self.rows)] if "rounding" in self.parts else None
        )
        student, teacher = self._logits(classes)
        self.steps.distillation(
            student, teacher, self.exps, self.tokens.start, sides, loss,
            self.grad_output, self.rounding, self.parts.get("softmaxes"),
        )  # fmt: skip
        for rows, side in ((self.rows, sides.student), (self.teacher_rows, sides.teacher)):
            if side.softcap is not None:
                loss[self.tokens] += products.nan_unless_finite(rows)
        self.compaction.return_results(self.tokens)

    def logit_gradient(self, classes: range) -> None:
        student, teacher = self._logits(classes)
        sides = self.sides._replace(
            student=self.sides.student.of_classes(classes),
            teacher=self.sides.teacher.of_classes(classes),
        )
        self.steps.distillation_gradient(
            student, teacher, self.exps, (self.tokens.start, classes.start), sides,
            self.parts["softmaxes"], self.grad_output,
        )  # fmt: skip
