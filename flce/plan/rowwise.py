"""Plan the cross-entropy of logits in memory, and the row steps that heads share with it."""

import functools

import torch

from flce.options import DivergenceOptions
from flce.plan import chunks
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.results import result_shapes
from flce.plan.routes import choose_row_route
from flce.plan.spec import Spec

_PORTABLE_STEP_LAUNCHES = {"torch": 35, "compile": 4}  # about


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_cross_entropy(spec: Spec) -> tuple[Pass]:
    step, options = Pass(spec), spec.options
    step.route, step.reason = choose_row_route(spec.device, options)
    shapes = result_shapes(step.layouts, spec.wanted, options)
    if not step.tokens:
        return (step.do_nothing(shapes),)
    vocab, rows = step.layouts["input"].shape[-1], step.rows_in_place("input")
    step.block = chunks.row_chunk(step.tokens, vocab, step.route)
    plan_criterion(step, vocab)
    if "grad_output" not in step.layouts:
        step.schedule = "loss"
        step.read_rows("input", options.compute_dtype)
        step.make_results(shapes)
        step.launches += "scale" in shapes
    else:
        step.schedule = "sweep"
        step.read_saved("softmax", 3)
        step.read_grad_output()
        if rows is not None and options.inplace_backward:
            step.buffers["grad_input"] = rows
        else:
            step.output("grad_input", *shapes["grad_input"])
        step.buffers["input"] = step.buffers["grad_input"] if rows is None else rows
        if rows is None:  # the gradient's memory takes the copy
            step.copies.append("input")
            step.launches += 1
    step.temporary_bytes = portable_bytes(step, step.block, step.schedule)
    step.launches += step.chunks * step_launches(step)
    return (step,)


def plan_criterion(step: Pass, vocab: int) -> None:
    options, wide = step.options, step.options.loss_dtype
    step.read_vector("target", torch.int64)
    step.read_vector("class_weight", wide)
    step.read_vector("token_weights", wide)
    if "grad_output" not in step.layouts:
        step.read_vector("divisor")
    if options.label_smoothing and {"class_weight", "linear_bias"} & set(step.layouts):
        step.scratch("smoothing_weight", wide, vocab)
        step.scratch("mean_smoothing_weight", wide)
        step.launches += 1
        if options.shards and "linear_bias" in step.layouts:
            step.scratch("whole_bias", wide, vocab)


def step_launches(step: Pass) -> int:
    """Return the launches of one row step."""
    return _PORTABLE_STEP_LAUNCHES.get(step.route, 1)


def portable_bytes(step: Pass, block: chunks.Block, schedule: str) -> int:
    """Return what a step in plain PyTorch holds beside its block, in wide copies and masks."""
    options, wide = step.options, step.options.loss_dtype.itemsize
    # What the compiler takes is unknown, so a budget allows it as much as the plain step.
    if step.route != "torch" and not (step.route == "compile" and options.has_budget):
        return 0
    is_narrow, logits = options.compute_dtype.itemsize < wide, block.tokens * block.classes
    if isinstance(options, DivergenceOptions):
        is_kl = options.beta in (0, 1)
        if "linear_weight" in step.layouts:
            return logits * (9 * wide if is_kl else 14 * wide + 1)
        return logits * (((4 if is_kl else 10) + 2 * is_narrow) * wide + 1)
    in_statistics = (
        3 * wide if "smoothing_weight" in step.buffers else (1 + options.entropy) * wide + 1
    )
    # A CPU widens the stored gradient, to find what rounding took.
    widens = is_narrow and step.spec.device.kind == "cpu" and "linear_weight" in step.layouts
    copies = 1 + bool(options.softcap) + ("score_factors" in step.layouts)
    in_gradient = copies * wide + (wide if widens else 1)
    by_schedule = {"loss": in_statistics, "sweep": in_gradient}
    return logits * by_schedule.get(schedule, max(in_statistics, in_gradient))
