"""The buffers, the launches and the time of a stage on the portable routes, or of a divergence."""

import torch

from flce.integers import ceil_div, round_up
from flce.plan.chunks import Block
from flce.plan.costs import BYTES_A_SECOND, FLOPS, Costs
from flce.plan.matmul import ALIGNED_CLASSES, product_classes, widened_bytes
from flce.plan.passes import Pass
from flce.plan.results import Shapes
from flce.plan.rowwise import portable_bytes, step_launches
from flce.plan.stages import Stage
from flce.plan.tiles import SUMMED_ROWS

SAMPLED_ROWS = 15  # of W, for its typical row
_PART_LAUNCHES, _JOIN_LAUNCHES = 20, 60  # about
# Bounds on PyTorch's small temporaries: a few numbers for each row, class or part of a softmax.
_BYTES_A_ROW, _BYTES_A_KERNELS_ROW, _BYTES_A_CLASS, _BYTES_A_PART = 256, 24, 32, 192
_BYTES_A_PICK, _PICK_LAUNCHES = 160, 40


def block_shape(stage: Stage) -> tuple[int, int]:
    return stage.tokens, round_up(stage.width, ALIGNED_CLASSES)


class UnfusedCosts(Costs):
    granule, least_tokens, token_multiple = ALIGNED_CLASSES, 8, 8
    host_seconds = 12e-6

    def __init__(self, step: Pass) -> None:
        super().__init__(step)
        self.device, self.is_portable = step.spec.device, step.route != "cublas"
        self.dtype, self.wide = step.options.compute_dtype, step.options.loss_dtype

    def can_slice(self, with_input: bool) -> bool:
        return super().can_slice(with_input) and not (with_input and self.options.label_smoothing)

    def kept(self, stage: Stage) -> Shapes:
        (tokens, hidden, _), classes = self.sizes, len(stage.trained)
        if stage.kept_at is not None:  # class by class
            return {"kept_exps": ((classes, round_up(tokens, ALIGNED_CLASSES)), self.dtype)}
        return {
            "kept_exps": ((tokens, round_up(classes, ALIGNED_CLASSES)), self.dtype),
            "kept_rows": ((tokens, hidden), self.dtype),
        }

    def buffers(self, stage: Stage) -> Shapes:
        shapes, until_backward = self.weight_sums(stage), stage.kept_at is None
        if not (until_backward and (stage.keeps or stage.kind == "weights")):
            shapes["rows"] = ((stage.tokens, self.sizes.hidden), self.dtype)
        if stage.kind == "weights":
            if stage.width:
                shapes["exps"] = (
                    (stage.width, round_up(stage.tokens, ALIGNED_CLASSES)),
                    self.dtype,
                )
            return shapes
        if stage.with_input:
            shapes["input_sums"] = ((stage.tokens, self.sizes.hidden), self.wide)
        if self.trains_bias and stage.trained and not self.is_portable:
            groups = ceil_div(stage.tokens, SUMMED_ROWS)
            shapes["column_sums"] = ((groups, stage.width), torch.float32)
        return shapes | self.blocks(stage)

    def blocks(self, stage: Stage) -> Shapes:
        """Without "logits" of their own, the logits lie where their gradient will."""
        shapes: Shapes = {}
        if self.wide != self.dtype:
            shapes["logits"] = (block_shape(stage), self.wide)
        is_kept = stage.keeps and stage.kept_at is None
        if (stage.makes_gradients or not shapes) and not is_kept:
            shapes["exps"] = (block_shape(stage), self.dtype)
        return shapes

    def temporary_bytes(self, stage: Stage) -> int:
        rows, hidden = stage.tokens, self.sizes.hidden
        classes = len(stage.trained) if stage.kind == "weights" else stage.width
        joins = stage.kind == "softmax" and stage.is_sliced
        largest, small = 0, rows * (_BYTES_A_ROW if self.is_portable else _BYTES_A_KERNELS_ROW)
        if stage.kind != "weights":
            schedule = "stored" if stage.makes_gradients else "loss"
            schedule = "sweep" if stage.kind == "sweep" else schedule
            largest = portable_bytes(self.step, Block(rows, classes), schedule)
            small += self.is_portable * classes * _BYTES_A_CLASS
        if self.device.widens(self.dtype):
            largest = max(largest, widened_bytes(rows, hidden, classes))
        if self.step.compacts:  # rows on their way from or to their tokens' places
            inputs = [x for name, x in self.step.layouts.items() if name.endswith("input")]
            largest = max(largest, *(rows * x.shape[-1] * x.dtype.itemsize for x in inputs))
        if stage.kind != "weights":
            small += rows * self.step.picks_a_token * _BYTES_A_PICK
        if stage.kind == "weights" and self.trains_bias:
            small += classes * _BYTES_A_CLASS
        if stage.with_input and self.gives_rounding_back:
            small += SAMPLED_ROWS * hidden * 24
        if joins:
            small += rows * ceil_div(len(stage.classes), stage.width) * _BYTES_A_PART
            largest = max(largest, stage.with_input * rows * hidden * 3 * self.wide.itemsize)
        if self.options.shards:
            small += rows * self.options.shards * _BYTES_A_PART + 8 * self.options.vocab
        return largest + small

    @property
    def gives_rounding_back(self) -> bool:
        return self.wide != self.dtype

    def launches(self, stage: Stage) -> int:
        """An estimate: PyTorch's operations launch what they like."""
        if stage.kind == "weights":
            return 4 + len(stage.cuts) + sum(each.moved for each in stage.cuts)
        slices = ceil_div(len(stage.classes), stage.width)
        calls = ceil_div(stage.width, product_classes(stage.width, self.device.widens(self.dtype)))
        steps = 1 + (stage.kind == "softmax" and stage.makes_gradients)
        a_slice = calls * (self.logit_products + stage.with_input) + steps * step_launches(
            self.step
        )
        a_slice += _PICK_LAUNCHES * bool(self.step.picks_a_token)
        a_chunk = 4 + slices * a_slice
        a_trained = calls * self.trains_weight + 2 * self.trains_bias
        a_chunk += ceil_div(len(stage.trained), stage.width) * a_trained
        if stage.kind == "softmax" and stage.is_sliced:
            a_chunk += slices * _PART_LAUNCHES + _JOIN_LAUNCHES
        return self.chunks(stage) * a_chunk

    def gpu_seconds(self, stage: Stage) -> float:
        (tokens, hidden, vocab), itemsize = self.sizes, self.dtype.itemsize
        classes = self.products(stage) * vocab
        computing = 2 * tokens * hidden * classes / FLOPS * (itemsize / 2) ** 3
        # Each chunk reads the head again, and each slice the chunk.
        width = len(stage.trained) / len(stage.cuts) if stage.kind == "weights" else stage.width
        moved = (
            classes * (self.chunks(stage) * hidden + tokens + tokens * hidden / width) * itemsize
        )
        moved += (
            len(stage.trained) * hidden * self.chunks(stage) * self.summed_dtype(stage).itemsize
        )
        if stage.kind != "weights":
            passes = 20 if self.step.route == "torch" else 3
            moved += passes * tokens * len(stage.classes) * self.wide.itemsize
        if stage.kept_at is not None:
            moved += 3 * tokens * len(stage.trained) * itemsize
        return computing + moved / BYTES_A_SECOND + self.launches(stage) * 3e-6


class DistillationCosts(UnfusedCosts):
    """Of `linear_jsd`, which needs both softmaxes of whole rows before any term."""

    logit_products = 2

    def can_slice(self, with_input: bool) -> bool:
        return False

    def blocks(self, stage: Stage) -> Shapes:
        teacher_hidden = self.step.buffers["teacher_weight"].shape[1]
        shapes: Shapes = {
            "teacher_rows": ((stage.tokens, teacher_hidden), self.options.teacher_dtype),
            "logits": (block_shape(stage), self.wide),
            "teacher_logits": (block_shape(stage), self.wide),
        }
        # The kernel for whole rows writes behind what it has read of the teacher's.
        if stage.makes_gradients and (self.is_portable or stage.kind == "sweep"):
            shapes["exps"] = (block_shape(stage), self.dtype)
        if stage.with_input and self.gives_rounding_back:
            shapes["rounding"] = ((stage.tokens,), self.wide)
        return shapes

    def temporary_bytes(self, stage: Stage) -> int:
        own, hidden = super().temporary_bytes(stage), self.step.buffers["teacher_weight"].shape[1]
        widens = self.device.widens(self.options.teacher_dtype)
        return own + widens * widened_bytes(stage.tokens, hidden, stage.width)
