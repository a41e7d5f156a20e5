"""`whole_gradient`: dX over vocabulary shards is summed exactly once.

A call adds up the shards' parts itself, in float32, since they can nearly cancel. Where a region
above it sums dX over the ranks again, each rank hands on an equal share of the whole.
"""

import math
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flce import _compat
from flce.ops import checks
from flce.ops.sharded_heads import is_dtensor

# Autograd's nodes, by name. These only move, pick or round the numbers of their first input.
_VIEWS_AND_CASTS = frozenset({
    "Alias", "AsStrided", "Clone", "Expand", "Index", "IndexSelect", "MakeViewlessTensor",
    "Permute", "ReshapeAlias", "Select", "Slice", "Split", "SplitWithSizes", "Squeeze", "T",
    "ToCopy", "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View",
})  # fmt: skip
# Every rank computes these alike, so a share of their gradient stays a share above them.
_ARITHMETIC = frozenset({
    "Add", "Cat", "Clamp", "Div", "FusedRmsNorm", "Gelu", "LinalgVectorNorm", "MaskedFill", "Mean",
    "Mul", "NativeDropout", "NativeLayerNorm", "Neg", "Pow", "Relu", "Rsqrt", "Rsub", "Sigmoid",
    "Silu", "Sqrt", "Stack", "Sub", "Sum", "Tanh", "Where",
})  # fmt: skip
# The backward of Megatron's regions is an all-reduce, or a reduce-scatter.
_COPY = "_CopyToModelParallelRegion"
_GATHERS = frozenset({
    "_AllGatherFromTensorParallelRegion", "_GatherFromSequenceParallelRegion",
    "_GatherFromSequenceParallelRegionAsync",
})  # fmt: skip
_REMEDY = (
    "Pass whole_gradient=False if something above the call sums the input's gradient over the "
    "group, as Megatron's copy_to_tensor_model_parallel_region and "
    "gather_from_sequence_parallel_region do, and whole_gradient=True if nothing does"
)
_HIDDEN = (
    "flce: whole_gradient=None reads the input's autograd graph, which a compiler or a transform "
    f"hides here, and Megatron is imported. {_REMEDY}"
)


def count_shares(input: Tensor, group: "dist.ProcessGroup", whole_gradient: Any) -> int:
    """Return how many copies of this rank's dX will be added up above the call."""
    if whole_gradient is not None:
        checks.check_flag("whole_gradient", whole_gradient := checks.plain(whole_gradient))
        return 1 if whole_gradient else group.size()
    if group.size() == 1 or not torch.is_grad_enabled():
        return 1
    if not (input.requires_grad or _compat.is_batched(input)):
        return 1
    if torch.compiler.is_dynamo_compiling():
        if not _may_hide_a_region(input):
            return 1
        _compat.break_graph(_HIDDEN)  # outside the graph, a region that is not compiled shows
    return _read_graph(input, group)


def with_gradient_divided(input: Tensor, shares: int) -> Tensor:
    """Return the same values. Their gradient reaches `input` divided by `shares`."""
    if shares == 1 or not torch.is_grad_enabled():
        return input
    if torch.compiler.is_compiling() or _compat.in_functorch_transform():
        return torch.lerp(input.detach(), input, 1 / shares)  # an export would drop a hook
    if input.requires_grad:
        # Only the call reads this view, so its gradient may be divided where it lies.
        input = input[...]
        input.register_hook(lambda grad: None if grad is None else grad.div_(shares))
    return input


def _may_hide_a_region(input: Tensor) -> bool:
    # A DTensor's gradient says in its placements whether it is still to be summed.
    return "megatron.core" in sys.modules and not is_dtensor(input)


@_compat.disable_dynamo
def _read_graph(input: Tensor, group: "dist.ProcessGroup") -> int:
    shares = None
    if not (torch.compiler.is_exporting() or _compat.is_batched(input)):
        node = torch.autograd.graph.get_gradient_edge(input).node
        shares = _shares_from(node, _ranks(group), _compat.running_backwards())
    if shares is None and _may_hide_a_region(input):
        raise RuntimeError(_HIDDEN)
    return shares or 1


def _shares_from(node: Any, ranks: set[int], running: list[Any]) -> int | None:
    """Follow the graph up from a node. Return None if it is hidden there."""
    while _is_view_or_cast(node):
        node = node.next_functions[0][0]
    name = _name(node)
    if name in _ARITHMETIC:
        return _shares_through(node, ranks, running)
    if name == "AccumulateGrad" and running:
        return _shares_outside(node.variable, ranks, running)
    if name == "CompiledFunction":
        return None
    if name == "_ToTorchTensor":
        return _count_among(ranks, *_compat.partial_gradient_groups(node))
    if name != _COPY and name not in _GATHERS:
        return 1
    shares = _count_among(ranks, _group_of(node))
    if name != _COPY and shares > 1:  # above a gather, the ranks hold different numbers
        return shares if getattr(node, "tensor_parallel_output_grad", True) else 1
    above = _shares_from(node.next_functions[0][0], ranks, running)
    return above if shares == 1 else shares * (above or 1)


def _shares_through(arithmetic: Any, ranks: set[int], running: list[Any]) -> int:
    """One gradient feeds all the operands, so they must all want the same share of it."""
    waiting, seen, found = [arithmetic], {arithmetic, None}, set()
    while waiting:
        node = waiting.pop()
        if _name(node) in _ARITHMETIC or _is_view_or_cast(node):
            above = {each for each, _ in node.next_functions} - seen
            seen |= above
            waiting += above
        else:
            found.add(_shares_from(node, ranks, running) or 1)
    if len(found) > 1:
        raise RuntimeError(
            "flce: whole_gradient=None found arithmetic above the call, and the ranks sum the "
            "gradient of only some of its operands. Move the region that sums it down to the call, "
            f"or choose yourself. {_REMEDY}"
        )
    return found.pop()


def _shares_outside(leaf: Tensor, ranks: set[int], running: list[Any]) -> int | None:
    """A reentrant checkpoint runs the call in its backward, on detached copies of its inputs."""
    checkpoint, *outer = running
    found = {
        _shares_from(node, ranks, outer)
        for node, output in checkpoint.next_functions
        if node is not None and _compat.gradient_shape(node, output) == leaf.shape
    }
    if len(found) > 1:
        raise RuntimeError(
            "flce: whole_gradient=None cannot tell which input of a reentrant checkpoint holds the "
            f"hidden states. {_REMEDY}"
        )
    return found.pop() if found else 1


def _name(node: Any) -> str:
    return type(node).__name__.rstrip("0123456789").removesuffix("Backward")


def _is_view_or_cast(node: Any) -> bool:
    name = _name(node)
    return _compat.wraps_replicas(node) if name == "_FromTorchTensor" else name in _VIEWS_AND_CASTS


def _group_of(region: Any) -> "dist.ProcessGroup":
    if (group := getattr(region, "group", None)) is not None:
        return group
    # In older releases of Megatron, as in 0.12, a region works on the global group.
    module = sys.modules[_compat.function_of(region).__module__]
    if not hasattr(module, "get_tensor_model_parallel_group"):
        raise RuntimeError(
            f"flce: whole_gradient=None cannot tell the group of {module.__name__}."
            f"{_name(region)}. {_REMEDY}"
        )
    return module.get_tensor_model_parallel_group()


def _ranks(group: "dist.ProcessGroup") -> set[int]:
    return set(dist.get_process_group_ranks(group))


def _count_among(ranks: set[int], *groups: "dist.ProcessGroup") -> int:
    """Return how many of the call's ranks meet in sums over these groups, this rank included."""
    return math.prod(len(ranks & _ranks(group)) for group in groups)
