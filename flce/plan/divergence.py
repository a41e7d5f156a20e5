"""Plan the Jensen-Shannon divergences. Their backward is forward's pass with other grad_output."""

import functools

import torch

from flce.operands import GRADIENTS
from flce.plan import chunks
from flce.plan.linear import head_sizes, plan_gradients, plan_products
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.results import Shapes, result_shapes
from flce.plan.routes import choose_row_route
from flce.plan.rowwise import portable_bytes, step_launches
from flce.plan.spec import Spec


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_divergence(spec: Spec) -> tuple[Pass]:
    step, options = Pass(spec), spec.options
    has_heads = "linear_weight" in step.layouts
    step.route, step.reason = choose_row_route(spec.device, options)
    if has_heads and step.route == "fused":
        step.route, step.reason = "cublas", "a divergence needs both softmaxes before its terms"
    shapes = result_shapes(step.layouts, spec.wanted, options)
    if not step.tokens:
        return (step.do_nothing(shapes),)
    gradients = {name: shapes[name] for name in GRADIENTS if name in shapes}
    step.read_vector("target", torch.int64)
    step.read_rows("input", options.compute_dtype)
    step.read_rows("teacher_input", options.teacher_dtype)
    if "grad_output" in step.layouts:
        step.schedule = "sweep"
        step.read_grad_output()
        step.scratch("token_loss", options.loss_dtype, step.tokens)
    else:
        step.schedule = "stored" if gradients else "loss"
        step.make_results(shapes)
        step.launches += "scale" in shapes
    if has_heads:
        _plan_heads(step, gradients)
    else:
        step.block = chunks.row_chunk(step.tokens, step.layouts["input"].shape[-1], step.route)
        for name, (shape, dtype) in gradients.items():
            step.output(name, shape, dtype)
    step.temporary_bytes = max(step.temporary_bytes, portable_bytes(step))
    step.launches += step.chunks * step_launches(step)
    return (step,)


def _plan_heads(step: Pass, gradients: Shapes) -> None:
    options, wide = step.options, step.options.loss_dtype
    sides = [("linear", options.compute_dtype), ("teacher", options.teacher_dtype)]
    for side, dtype in sides:
        step.read_weight(f"{side}_weight", dtype)
        step.read_vector(f"{side}_bias", dtype if options.autocast else None)
    sizes, teacher_hidden = head_sizes(step), step.buffers["teacher_weight"].shape[1]
    step.block = rows, vocab = chunks.distillation_block(sizes, step.route, options)
    step.products = 1
    plan_gradients(step, gradients, None)
    plan_products(step, sizes)
    step.scratch("counted_teacher_input", options.teacher_dtype, rows, teacher_hidden)
    step.logits("logits", wide, rows, vocab)
    teacher, dtype = step.logits("teacher_logits", wide, rows, vocab), options.compute_dtype
    if gradients and step.route == "cublas":  # its kernel writes behind what it has read of these
        stride = teacher.stride(0) * wide.itemsize // dtype.itemsize
        step.buffers["logit_gradient"] = teacher.recast(dtype, (rows, vocab), (stride, 1))
    elif gradients:
        step.logits("logit_gradient", dtype, rows, vocab)
    if "grad_input" in gradients and dtype != wide:
        step.scratch("rounding", wide, rows)
