"""Which classes of a vocabulary-parallel head this rank holds, and its plain local tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flce import _compat
from flce.integers import ceil_div
from flce.operands import Head
from flce.ops import checks, limits
from flce.ops.sharded_heads import is_dtensor
from flce.runtime.shards import gather


def local_operands(
    head: Head,
    target: Tensor,
    group: "dist.ProcessGroup | None",
    sizes: Sequence[int] | None,
    sequence_parallel: bool,
) -> tuple[Head, Tensor, "dist.ProcessGroup", dict[str, Any]]:
    """Return the head and the target as plain tensors, the group, and its fields of `Options`."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "vocabulary parallelism needs torch.distributed.init_process_group first"
        )
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that holds this rank, got {group!r}")
    input, weight, bias = head
    checks.check_tensor("linear_weight", weight, checks.FLOATS)
    if weight.ndim != 2:
        checks.check_head(*head)  # says what is wrong
    if is_dtensor(weight):
        if sizes is not None:
            raise ValueError(f"a DTensor knows its shard_sizes; leave them out, got {sizes!r}")
        group, sizes = _layout_of(weight, group)
        local = _rows if sequence_parallel and is_dtensor(input) else _whole
        input, target = local("input", input, weight), _whole("target", target, weight)
        weight, bias = _rows("linear_weight", weight, weight), _rows("linear_bias", bias, weight)
    else:
        group = group or _compat.default_group()
        for name, tensor in (("input", input), ("target", target), ("linear_bias", bias)):
            if tensor is not None and is_dtensor(tensor):
                raise TypeError(
                    f"{name} can be a DTensor only if linear_weight is, got a local one"
                )
        sizes = _exchanged_sizes(weight, group) if sizes is None else sizes
    rank = dist.get_rank(group)
    if type(sizes).__module__ == "numpy" or isinstance(sizes, (list, tuple)):
        sizes = [checks.plain(size) for size in sizes]
    _check_sizes(sizes, weight.shape[0], rank, group.size())
    layout = {
        "shards": len(sizes),
        "group_name": group.group_name,
        "first_class": sum(sizes[:rank]),
        "vocab": sum(sizes),
        "largest_shard": max(sizes),
        "smallest_shard": min(sizes),
        "sequence_parallel": sequence_parallel,
    }
    return Head(input, weight, bias), target, group, layout


def local_teacher(head: Head, group: "dist.ProcessGroup", sequence_parallel: bool) -> Head:
    """Return a teacher's head as plain tensors. The student's has given the group."""
    input, weight, bias = head
    if not is_dtensor(weight):
        return head
    _layout_of(weight, group)
    local = _rows if sequence_parallel and is_dtensor(input) else _whole
    weights = _rows("teacher_weight", weight, weight), _rows("teacher_bias", bias, weight)
    return Head(local("teacher_input", input, weight), *weights)


def check_known_layout(input: Any, weight: Any, target: Any, sizes: Any) -> None:
    if is_dtensor(input) or is_dtensor(target):
        raise ValueError("explain gathers nothing, so input and target must be plain tensors")
    if sizes is None and not is_dtensor(weight):
        raise ValueError("explain asks no other rank, so local rows need shard_sizes, got None")


def _layout_of(weight: Any, given: "dist.ProcessGroup | None") -> tuple[Any, list[int]]:
    if weight.device_mesh.ndim != 1:
        raise ValueError(
            "linear_weight must lie on a 1-D tensor-parallel mesh, got the placements "
            f"{weight.placements}; under FSDP, call this inside the forward of the head's unit"
        )
    group, vocab = weight.device_mesh.get_group(), weight.shape[0]
    ranks = dist.get_process_group_ranks
    if given is not None and ranks(given) != ranks(group):
        raise ValueError(
            f"group must have the ranks of linear_weight's mesh, {ranks(group)}, got {ranks(given)}"
        )
    return group, dtensor_sizes(vocab, group.size())


def dtensor_sizes(rows: int, ranks: int) -> list[int]:
    """Return each rank's number of rows. A DTensor is cut as by torch.chunk."""
    most = ceil_div(rows, ranks)
    return [max(0, min(most, rows - rank * most)) for rank in range(ranks)]


def _rows(name: str, tensor: Any, weight: Any) -> Any:
    if tensor is None:
        return None
    on_mesh = is_dtensor(tensor) and tensor.device_mesh == weight.device_mesh
    if not (on_mesh and tensor.placements[0].is_shard(0)):
        got = tensor.placements if on_mesh else "a tensor that is not on that mesh"
        raise ValueError(f"{name} must be a DTensor with Shard(0) on the head's mesh, got {got}")
    return tensor.to_local()


def _whole(name: str, tensor: Any, weight: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    if tensor.device_mesh != weight.device_mesh:
        raise ValueError(f"{name} must be on linear_weight's mesh, got {tensor.device_mesh}")
    return tensor.full_tensor()


@_compat.disable_dynamo
def _exchanged_sizes(weight: Tensor, group: "dist.ProcessGroup") -> list[int]:
    return gather(torch.tensor([weight.shape[0]], device=weight.device), group).flatten().tolist()


def _check_sizes(sizes: Any, own: int, rank: int, ranks: int) -> None:
    if not isinstance(sizes, (list, tuple)) or not all(isinstance(size, int) for size in sizes):
        raise TypeError(f"shard_sizes must be a list of integers, got {sizes!r}")
    if len(sizes) != ranks or sizes[rank] != own:
        raise ValueError(
            f"shard_sizes must list the rows of {ranks} ranks, with {own} for rank {rank}, "
            f"got {sizes}"
        )
    if min(sizes) < 1:
        raise ValueError(f"every rank must hold a row of linear_weight, got shards of {sizes}")
    limits.check_shards(list(sizes))
