"""A pass: one walk over the logits, with all its memory laid out."""

import math
from typing import Any, Literal

import torch

from flce.integers import ceil_div, round_up
from flce.operands import GRADIENTS
from flce.plan.buffers import BUFFER_ALIGNMENT, WORKSPACE, Buffer
from flce.plan.chunks import Block
from flce.plan.devices import HOPPER_SMS, Device
from flce.plan.results import Shapes
from flce.plan.routes import Route
from flce.plan.spec import ALIGNMENT, Spec
from flce.plan.stages import Placed

# "loss" makes no gradient, "stored" makes them with the loss, and "sweep" makes them in backward.
# "kept" makes dX with the loss, and keeps E for a "weights" pass in backward.
Schedule = Literal["loss", "stored", "sweep", "kept", "weights", "nothing"]
CACHED_PLANS = 1024  # of each kind


class Pass:
    """The planners fill it in through its methods. Once cached, nothing changes it."""

    route: Route
    reason: str
    schedule: Schedule
    block: Block  # of its first stage

    def __init__(self, spec: Spec) -> None:
        self.spec, self.options, self.layouts = spec, spec.options, spec.by_name()
        self.tokens = math.prod(self.layouts["input"].shape[:-1])
        self.buffers: dict[str, Any] = {}  # each a Buffer; they go where tensors would
        self.copies: list[str] = []  # operands that go into their buffers first
        self.outputs: Shapes = {}  # to allocate
        self.rounded: dict[str, torch.dtype] = {}  # outputs to cast once the workspace is freed
        self.workspace_bytes = 0
        self.separate: Shapes = {}  # scratch that lies outside the workspace
        self.temporary_bytes = 0  # that PyTorch's own operations take on top
        self.stages: list[Placed] = []  # of a pass over a head
        self.uses_room = False
        self.may_redo = False  # see `Costs.may_redo`
        self.later: Pass | None = None  # the backward of a pass that keeps E
        self.seconds = 0.0  # an estimate, only to rank passes by
        self.products = 0.0
        self.launches = 0

    @property
    def planned_device(self) -> Device:
        """Ranks must cut the same chunks, even on cards with different numbers of SMs."""
        device = self.spec.device
        is_shared = self.options.shards and device.kind == "cuda"
        return device._replace(sms=HOPPER_SMS) if is_shared else device

    @property
    def is_tiled(self) -> bool:
        """Whether it is a pass over a head that runs as a program, with E in tiles."""
        is_head = "linear_weight" in self.layouts and "teacher_weight" not in self.layouts
        return is_head and self.route in ("fused", "cublas")

    @property
    def asks_for_fp8(self) -> bool:
        """A later backward sweeps in bfloat16, and a checkpoint's forward makes no gradient."""
        is_first = "grad_output" not in self.layouts and self.options.checkpoint != "forward"
        return self.options.fp8 and is_first and any(self.spec.wanted[:2])

    @property
    def in_fp8(self) -> bool:
        return any(placed.stage.in_fp8 for placed in self.stages)

    @property
    def waits_to_redo(self) -> bool:
        """Only the fused products can be skipped by a decision on the device."""
        return self.may_redo and self.route != "fused"

    @property
    def compacts(self) -> bool:
        """Whether the host leaves ignored tokens out of its products, by `max_counted`."""
        if not self.options.counting or self.route == "fused":
            return False
        return "target" in self.layouts or "picks" in self.layouts

    @property
    def chunks(self) -> int:
        return ceil_div(self.tokens, self.block.tokens)

    @property
    def row_tokens(self) -> int:
        """Of one row of dimension 0."""
        return math.prod(self.layouts["input"].shape[1:-1])

    @property
    def picks_a_token(self) -> int:
        return self.layouts["picks"].shape[-1] if "picks" in self.layouts else 0

    def scratch(self, name: str, dtype: torch.dtype, *shape: int) -> Buffer:
        if self.options.backend == "compile":  # whose steps must not write into a shared tensor
            self.separate[f"{name} scratch"] = (shape, dtype)
            self.buffers[name] = Buffer(f"{name} scratch", dtype, shape)
            return self.buffers[name]
        buffer = self.buffers[name] = Buffer(WORKSPACE, dtype, shape, offset=self.workspace_bytes)
        self.workspace_bytes += round_up(buffer.nbytes, BUFFER_ALIGNMENT)
        return buffer

    def keep(self, name: str, dtype: torch.dtype, *shape: int) -> None:
        """Lay out a buffer that lives until backward."""
        (start,), _ = self.outputs.get("kept", ((0,), None))
        buffer = self.buffers[name] = Buffer("kept", dtype, shape, offset=start)
        self.outputs["kept"] = ((start + round_up(buffer.nbytes, BUFFER_ALIGNMENT),), torch.uint8)

    def output(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        summed_in: torch.dtype | None = None,
    ) -> None:
        self.outputs[name] = (shape, summed_in or dtype)
        if summed_in not in (None, dtype):
            self.rounded[name] = dtype
            self.launches += 1
        is_picked = name == "loss" and "picks" in self.layouts
        if name in ("grad_input", "softmax") or is_picked:  # the steps see tokens in one dimension
            shape = (self.tokens, shape[-1])
        elif name not in GRADIENTS and shape == self.layouts["input"].shape[:-1]:
            shape = (self.tokens,)
        self.buffers[name] = Buffer(name, summed_in or dtype, shape)

    def copy(self, name: str, dtype: torch.dtype, *shape: int) -> None:
        self.scratch(name, dtype, *shape)
        self.copies.append(name)
        self.launches += 1

    def read_vector(self, name: str, dtype: torch.dtype | None = None) -> None:
        """Read an operand, if it is given, as one dense vector."""
        if (layout := self.layouts.get(name)) is None:
            return
        dtype, size = dtype or layout.dtype, math.prod(layout.shape)
        if layout.dtype == dtype and layout.flat_stride(len(layout.shape)) in (1, -1):
            self.buffers[name] = Buffer(name, dtype, (size,), aligned=layout.aligned)
        else:
            self.copy(name, dtype, size)

    def read_picks(self, name: str, dtype: torch.dtype) -> None:
        """Read an operand, if it is given, as dense rows of K numbers a token."""
        self.read_vector(name, dtype)
        if name in self.layouts:
            self.buffers[name] = self.buffers[name].recast(dtype, (self.tokens, self.picks_a_token))

    def read_grad_output(self) -> None:
        layout = self.layouts["grad_output"]
        stride = layout.flat_stride(len(layout.shape))
        if stride is None:
            self.copy("grad_output", layout.dtype, self.tokens)
        else:  # a scalar serves every token
            strides = (max(stride, 0),)
            self.buffers["grad_output"] = Buffer(
                "grad_output", layout.dtype, (self.tokens,), strides
            )

    def rows_in_place(self, name: str) -> Buffer | None:
        """Return an operand as dense rows, one a token, if a view can give that."""
        layout = self.layouts[name]
        width, stride = layout.shape[-1], layout.flat_stride(len(layout.shape) - 1)
        stride = width if stride == -1 else stride
        if stride is None or stride < width or (width > 1 and layout.strides[-1] != 1):
            return None
        # Where some rows are not aligned, it must not matter which comes first.
        aligned = layout.aligned and stride * layout.dtype.itemsize % ALIGNMENT == 0
        return Buffer(name, layout.dtype, (self.tokens, width), (stride, 1), aligned=aligned)

    def read_rows(self, name: str, dtype: torch.dtype, realign: bool = False) -> None:
        rows = self.rows_in_place(name)
        if rows is None or rows.dtype != dtype or (realign and not rows.aligned):
            self.copy(name, dtype, self.tokens, self.layouts[name].shape[-1])
        else:
            self.buffers[name] = rows

    def read_weight(self, name: str, dtype: torch.dtype, realign: bool = False) -> None:
        """Cast as autocast would, and copy only what the products cannot read in place."""
        own_dtype, shape, strides, aligned = self.layouts[name]
        usable = strides == (shape[1], 1) and aligned if realign else 1 in strides
        if own_dtype == dtype and usable and 0 not in strides:
            self.buffers[name] = Buffer(name, dtype, tuple(shape), strides, aligned=aligned)
        else:
            self.copy(name, dtype, *shape)

    def read_saved(self, name: str, columns: int) -> None:
        """Read a dense tensor that flce itself has made."""
        self.buffers[name] = Buffer(name, self.options.loss_dtype, (self.tokens, columns))

    def make_results(self, shapes: Shapes) -> None:
        """Lay out everything but the gradients, and count the launches that total the tokens."""
        for name, (shape, dtype) in shapes.items():
            if name not in GRADIENTS:
                self.output(name, shape, dtype)
        if "picks" in self.layouts:
            self.buffers["picked"] = self.buffers["loss"]
        if "loss" in shapes and self.options.reduction == "none" and "picks" not in self.layouts:
            self.buffers["token_loss"] = self.buffers["loss"]
        elif "loss" in shapes:
            self.scratch("token_loss", self.options.loss_dtype, self.tokens)
        self.launches += "lse" in shapes or ("loss" in shapes and self.options.reduction != "none")

    def do_nothing(self, shapes: Shapes) -> "Pass":
        """Without tokens, every result is zero."""
        self.schedule, self.block = "nothing", Block(1, 1)
        self.outputs, self.copies, self.workspace_bytes, self.separate = shapes, [], 0, {}
        self.launches = sum(math.prod(shape) > 0 for shape, _ in shapes.values())
        return self
