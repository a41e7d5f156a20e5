"""`sequence_parallel`: each rank holds a slice of the tokens, and gets that slice's gradient."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flce import _compat
from flce.ops import checks


def check(input: Any, target: Any, group: "dist.ProcessGroup", whole_gradient: Any) -> None:
    checks.check_tensor("input", input, checks.FLOATS)
    if whole_gradient is not None:
        checks.check_flag("whole_gradient", whole_gradient := checks.plain(whole_gradient))
        if not whole_gradient:
            raise ValueError(
                "under sequence_parallel=True a rank gets its own tokens' whole gradient, so "
                "whole_gradient must be None or True, got False"
            )
    if input.ndim < 2:
        raise ValueError(
            f"sequence_parallel=True needs an input of shape (rows, ..., H), got {input.shape[:]}"
        )
    if isinstance(target, Tensor) and target.shape[:1] != (group.size() * input.shape[0],):
        raise ValueError(
            f"under sequence_parallel=True, target must have the rows of all {group.size()} "
            f"ranks, and each input an equal slice of them; got {input.shape[0]} rows of input "
            f"and a target of shape {tuple(target.shape)}"
        )


def check_teacher(teacher_input: Any, student_input: Tensor) -> None:
    checks.check_tensor("teacher_input", teacher_input, checks.FLOATS, student_input.device)
    if teacher_input.shape[:-1] != student_input.shape[:-1]:
        raise ValueError(
            "under sequence_parallel=True, teacher_input must hold the tokens of student_input, "
            f"{tuple(student_input.shape[:-1])}, got {tuple(teacher_input.shape[:-1])}"
        )


def gather(input: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Return all ranks' rows. The call sums their gradient, so backward only keeps this rank's."""
    return _gather(input, group.group_name, dist.get_rank(group), group.size())


def as_if_gathered(input: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Return a tensor with the shape of `gather`'s and no memory, for `explain`."""
    return input[:1].expand(group.size() * input.shape[0], *input.shape[1:])


def _empty(input: Tensor, group_name: str, rank: int, ranks: int) -> Tensor:
    return input.new_empty(ranks * input.shape[0], *input.shape[1:])


@torch.library.custom_op("flce::gather_tokens", mutates_args=())
def _gather(input: Tensor, group_name: str, rank: int, ranks: int) -> Tensor:
    whole = _empty(input, group_name, rank, ranks)
    dist.all_gather_into_tensor(whole, input.contiguous(), _compat.group_named(group_name))
    return whole


def _note_own_rows(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rows, ctx.rank = inputs[0].shape[0], inputs[2]


def _own_rows(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    # A copy, so that the other ranks' rows are freed.
    return gradient.narrow(0, ctx.rank * ctx.rows, ctx.rows).clone(), None, None, None


_gather.register_fake(_empty)
_gather.register_autograd(_own_rows, setup_context=_note_own_rows)
