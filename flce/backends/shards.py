"""A rank's share of the vocabulary, and everything that it exchanges with the other ranks.

No collective here depends on data: their order and sizes follow from shapes and options.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from flce.operands import Criterion, Head
from flce.options import ShardedOptions


def gather(values: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Return every rank's `values`, stacked."""
    out = values.new_empty(group.size(), *values.shape)
    dist.all_gather(list(out), values, group)
    return out


class Shard:
    def __init__(self, classes: int, options: ShardedOptions) -> None:
        self.group = dist.distributed_c10d._resolve_process_group(options.group_name)  # type: ignore[arg-type]
        self.first_class, self.classes = options.first_class, classes
        self.vocab = options.vocab

    def gather(self, values: Tensor) -> Tensor:
        return gather(values, self.group)

    def add_up(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self.group)

    def check_same_batch(self, criterion: Criterion) -> None:
        """Ranks with batches of their own hold FSDP's shards, which look just like these."""
        target = criterion.target
        places = torch.arange(1, len(target) + 1, device=target.device)
        checksum = (target * places).sum() + self.vocab
        summaries = self.gather(torch.stack([torch.full_like(checksum, len(target)), checksum]))
        same = (summaries == summaries[0]).all()
        message = (
            "flce: vocabulary parallelism needs the same tokens, targets and shard sizes on every "
            "rank of the group, got different ones; an FSDP shard is not for these functions"
        )
        if target.is_cpu and not same:
            raise ValueError(message)
        torch._assert_async(same, message)

    def own_weights(self, criterion: Criterion) -> Criterion:
        """Return the criterion with the smoothing weights of this shard's rows."""
        if criterion.smoothing_weight is None:
            return criterion
        own = criterion.smoothing_weight.narrow(0, self.first_class, self.classes)
        return criterion._replace(smoothing_weight=own)

    def of_all_classes(self, own: Tensor) -> Tensor:
        values = F.pad(own, (self.first_class, self.vocab - self.first_class - self.classes))
        self.add_up(values)
        return values


def alike_on_every_rank(head: Head) -> Head:
    """Copy a weight whose place in memory could send this rank down another route."""
    if head.weight.is_contiguous() and head.weight.data_ptr() % 16 == 0:
        return head
    return head._replace(weight=head.weight.clone(memory_format=torch.contiguous_format))
