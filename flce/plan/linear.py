"""Plan the passes of the cross-entropy and the scores of a linear head."""

import functools

import torch

from flce.integers import ceil_div
from flce.operands import GRADIENTS
from flce.plan import chunks, fused
from flce.plan.buffers import Buffer
from flce.plan.passes import CACHED_PLANS, Pass, Schedule
from flce.plan.results import Shapes, result_shapes
from flce.plan.routes import choose_route
from flce.plan.rowwise import plan_criterion, portable_bytes, step_launches
from flce.plan.spec import Spec
from flce.plan.tiles import SUMMED_ROWS

_WIDENED_CLASSES = 4096  # rows of W that a 16-bit product off CUDA holds in float32 at once
_PRODUCT_ALIGNMENT = 64  # classes; cuBLAS is several times slower on an odd size


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_linear(spec: Spec) -> tuple[Pass, ...]:
    """Return the passes of forward, or of backward if there is a grad_output."""
    first = _start(spec)
    shapes = result_shapes(first.layouts, spec.wanted, spec.options)
    gradients = {name: shapes[name] for name in GRADIENTS if name in shapes}
    if not first.tokens:
        return (first.do_nothing(shapes),)
    if "grad_output" in first.layouts:
        first.read_grad_output()
        return (_finish(first, "sweep", gradients),)
    first.make_results(shapes)
    # The fused forward rounds p, then subtracts the smoothing. Too much of it would cancel p.
    if gradients and first.route == "fused" and spec.options.label_smoothing > 0.5:
        second = _start(spec)
        second.buffers["grad_output"] = Buffer("scale", torch.float32, (first.tokens,), (0,))
        return _finish(first, "loss", {}), _finish(second, "sweep", gradients)
    return (_finish(first, "stored" if gradients else "loss", gradients),)


def _start(spec: Spec) -> Pass:
    step, options = Pass(spec), spec.options
    # A shard's place in memory must not send its rank down another route than the others.
    step.read_weight("linear_weight", options.compute_dtype, realign=bool(options.shards))
    step.route, step.reason = choose_route(spec.device, step.buffers["linear_weight"], options)
    step.read_rows("input", options.compute_dtype, realign=step.route == "fused")
    step.read_vector("linear_bias", options.compute_dtype if options.autocast else None)
    plan_criterion(step, options.vocab or len(step.buffers["linear_weight"]))
    return step


def _finish(step: Pass, schedule: Schedule, gradients: Shapes) -> Pass:
    sizes, options, step.schedule = head_sizes(step), step.options, schedule
    if schedule == "sweep":
        step.read_saved("softmax", 3)
        if "score_factors" in step.layouts:
            step.read_saved("score_factors", 2)
        step.block = chunks.sweep_block(sizes, step.route, options)
    else:
        holds_logits = step.route != "fused" or "grad_input" in gradients
        weight_dtype = gradients["grad_weight"][1] if "grad_weight" in gradients else None
        on_cpu = step.spec.device.kind == "cpu"
        step.block = chunks.forward_block(
            sizes, step.route, on_cpu, holds_logits, weight_dtype, options
        )
    # The shards' parts of dX can nearly cancel, so they are rounded only after their sum.
    plan_gradients(step, gradients, options.loss_dtype if options.shards else None)
    if step.route == "fused":
        fused.plan_scratch(step, sizes)
    else:
        _plan_unfused_scratch(step, sizes)
    return step


def head_sizes(step: Pass) -> chunks.Sizes:
    classes, hidden = step.buffers["linear_weight"].shape
    return chunks.Sizes(step.tokens, hidden, classes)


def plan_gradients(step: Pass, gradients: Shapes, input_dtype: torch.dtype | None) -> None:
    for name, (shape, dtype) in gradients.items():
        summed_in = {
            "grad_input": input_dtype,
            "grad_weight": chunks.weight_sum_dtype(dtype, step.chunks, step.options),
            "grad_bias": torch.promote_types(dtype, torch.float32),
        }
        step.output(name, shape, dtype, summed_in[name])
    step.products += 1 + ("grad_input" in gradients) + ("grad_weight" in gradients)


def product_classes(width: int, on_cuda: bool) -> int:
    """Return how many classes of a block one call of PyTorch's matrix product takes."""
    return (width - width % _PRODUCT_ALIGNMENT or width) if on_cuda else _WIDENED_CLASSES


def plan_products(step: Pass, sizes: chunks.Sizes) -> None:
    """Lay out what PyTorch's products need beside the logits, and count them."""
    (rows, classes), dtype = step.block, step.options.compute_dtype
    step.scratch("counted_input", dtype, rows, sizes.hidden)
    if "grad_input" in step.buffers:
        step.scratch("input_sums", step.options.loss_dtype, rows, sizes.hidden)
    if "grad_bias" in step.buffers and step.route == "cublas":
        step.scratch("column_sums", torch.float32, ceil_div(rows, SUMMED_ROWS), classes)
    on_cuda = step.spec.device.kind == "cuda"
    calls = ceil_div(classes, product_classes(classes, on_cuda)) * ceil_div(sizes.classes, classes)
    step.launches += step.chunks * (4 + calls * (step.products + 2 * ("grad_bias" in step.buffers)))
    if not on_cuda and dtype.itemsize == 2:
        widened = min(classes, _WIDENED_CLASSES)
        floats = (rows + widened) * sizes.hidden + rows * widened
        step.temporary_bytes = max(step.temporary_bytes, 4 * floats)


def _plan_unfused_scratch(step: Pass, sizes: chunks.Sizes) -> None:
    options, is_portable = step.options, step.route != "cublas"
    logit_dtype = options.loss_dtype if is_portable else options.compute_dtype
    logits = step.logits("logits", logit_dtype, *step.block)
    if step.schedule != "loss" and logit_dtype != options.compute_dtype:
        step.logits("logit_gradient", options.compute_dtype, *step.block)
    elif step.schedule != "loss":
        step.buffers["logit_gradient"] = logits
    step.temporary_bytes = portable_bytes(step)
    plan_products(step, sizes)
    blocks = step.chunks * ceil_div(sizes.classes, step.block.classes)
    step.launches += blocks * step_launches(step)
