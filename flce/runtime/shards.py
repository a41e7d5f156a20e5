"""Everything that a rank exchanges with the others that share its vocabulary.

No collective here depends on data: their order and sizes follow from shapes and options.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flce import _compat
from flce.options import Options
from flce.problem import dense_strides

_COMPARED_ROWS, _SAME_ROW = 8, 0.05  # the second is a relative distance


def gather(values: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Return every rank's `values`, stacked."""
    out = values.new_empty(group.size(), *values.shape)
    dist.all_gather(list(out), values, group)
    return out


def group_of(options: Options) -> "dist.ProcessGroup":
    return _compat.group_named(options.group_name)


def gather_into(values: Tensor, out: Tensor, options: Options) -> None:
    dist.all_gather(list(out), values, group_of(options))


def add_up(values: Tensor, options: Options) -> None:
    dist.all_reduce(values, group=group_of(options))


class ReduceScatter:
    """Sums each rank's slice of dX on that rank, while the pass goes on. It works in place."""

    def __init__(self, grad_input: Tensor, options: Options) -> None:
        self.rows, self.group = grad_input.view(-1, grad_input.shape[-1]), group_of(options)
        self.started = 0  # rows
        self.pending: list[Any] = []

    def start(self, stop: int) -> None:
        """Start on the rows before `stop`, which must be final."""
        rows, group, first = self.rows, self.group, self.started
        self.started = stop = max(first, min(stop, len(rows)))
        if stop - first == len(rows):
            own = rows.chunk(group.size())[group.rank()]
            self.pending.append(dist.reduce_scatter_tensor(own, rows, group=group, async_op=True))
            return
        # Some rows are not every rank's in equal parts, so each owner gets a reduce of its own.
        size = len(rows) // group.size()
        for owner in range(group.size()):
            if len(part := rows[max(first, owner * size) : min(stop, (owner + 1) * size)]):
                self.pending.append(dist.reduce(part, group=group, async_op=True, group_dst=owner))

    def finish(self) -> None:
        self.start(len(self.rows))
        for work in self.pending:
            work.wait()


def join_classes(own: Tensor, out: Tensor, options: Options) -> None:
    """Fill `out` with every rank's values, one a class."""
    out.zero_().narrow(0, options.first_class, len(own)).copy_(own)
    add_up(out, options)


def check_same_batch(target: Tensor | None, input: Tensor, options: Options) -> None:
    """Ranks with batches of their own hold FSDP's shards, which look just like these."""
    tokens, group = input.shape[:-1], group_of(options)
    ids = input.new_zeros(tokens, dtype=torch.int64) if target is None else target
    places = torch.arange(1, ids.numel() + 1, device=ids.device)
    checksum = (ids.flatten() * places).sum() + options.vocab
    summaries = gather(torch.stack([torch.full_like(checksum, ids.numel()), checksum]), group)
    same = (summaries == summaries[0]).all()
    if target is None:
        same &= _have_the_same_rows(input, group)
    message = (
        "flce: vocabulary parallelism needs the same tokens, targets and shard sizes on every "
        "rank of the group, got different ones; an FSDP shard is not for these functions"
    )
    if ids.is_cpu and not same:
        raise ValueError(message)
    _compat.assert_on_device(same, message)


def _have_the_same_rows(input: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Compare a few tokens' hidden states. Those of replicas may differ in their last bits."""
    tokens = input.shape[:-1]
    rows = input.new_zeros(_COMPARED_ROWS, input.shape[-1], dtype=torch.float32)
    if count := tokens.numel():
        places = torch.arange(_COMPARED_ROWS, device=input.device) * (count - 1)
        places //= _COMPARED_ROWS - 1
        steps = zip(dense_strides(tuple(tokens)), tokens, strict=True)
        rows.copy_(input.detach()[tuple(places // step % size for step, size in steps)])
    everyone = gather(rows, group)
    distances = (everyone - everyone[0]).norm(dim=-1)
    return ~(distances > _SAME_ROW * everyone[0].norm(dim=-1)).any()
