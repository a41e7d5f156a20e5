"""The one pass of `linear_jsd`: its losses and, given a grad_output, its gradients."""

from flce.linear.engines import products
from flce.memory import Memory, carry_out, views, without_autocast
from flce.operands import (
    Distillation,
    Gradients,
    Head,
    Mixture,
    Operands,
    Parts,
    Results,
    Transform,
    Wanted,
)
from flce.options import DivergenceOptions
from flce.plan.divergence import plan_divergence
from flce.plan.passes import Pass
from flce.plan.spec import Spec
from flce.rowwise.passes import chunks_of, grad_output_of, scale_step, totals_step
from flce.rowwise.steps import row_steps


def run(operands: Operands, wanted: Wanted, options: DivergenceOptions) -> Results:
    return carry_out(plan_divergence(Spec.of(operands, wanted, options)), operands, _run_pass)


def _run_pass(step: Pass, memory: Memory) -> None:
    parts, steps = views(step, memory), row_steps(step.route)
    list(scale_step(step, parts, steps, step.block.classes))
    with without_autocast(parts["input"]):
        _run_chunks(step, parts)
    list(totals_step(step, parts, steps, None))


def _run_chunks(step: Pass, parts: Parts) -> None:
    options, student, out, loss = (
        step.options,
        Head.of(parts),
        Gradients.of(parts),
        parts["token_loss"],
    )
    teacher = Head(parts["teacher_input"], parts["teacher_weight"], parts.get("teacher_bias"))
    distillation = Distillation(
        Transform.of(student.bias, options.student_logit_scale, options.student_softcap),
        Transform.of(teacher.bias, options.teacher_logit_scale, options.teacher_softcap),
        1 / options.temperature,
        mixture := Mixture.of(parts, options),
    )
    typical_row = products.typical_row(student.weight) if "rounding" in parts else None
    for tokens in chunks_of(step):
        inputs = products.counted_rows(student.input, mixture, tokens, parts["counted_input"])
        teacher_inputs = products.counted_rows(
            teacher.input, mixture, tokens, parts["counted_teacher_input"]
        )
        logits, teacher_logits = (
            parts["logits"][: len(inputs)],
            parts["teacher_logits"][: len(inputs)],
        )
        gradient, rounding = (
            parts[name][: len(inputs)] if name in parts else None
            for name in ("logit_gradient", "rounding")
        )
        products.project(inputs, student.weight, 0, logits)
        products.project(teacher_inputs, teacher.weight, 0, teacher_logits)
        row_steps(step.route).distillation(
            logits, teacher_logits, gradient, tokens.start, distillation, loss,
            grad_output_of(step, parts), rounding,
        )  # fmt: skip
        for rows, side in ((inputs, distillation.student), (teacher_inputs, distillation.teacher)):
            if side.softcap is not None:
                loss[tokens] += products.nan_unless_finite(rows)
        if gradient is not None:
            with products.summing_input_gradient(out, tokens, parts.get("input_sums")) as sums:
                products.add_gradients(
                    gradient,
                    (tokens.start, 0),
                    inputs,
                    student.weight,
                    sums,
                    parts.get("column_sums"),
                )
                if sums.input is not None and rounding is not None and typical_row is not None:
                    sums.input.addr_(rounding, typical_row)
