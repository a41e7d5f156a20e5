"""`max_counted`: what the host knows of how many tokens count."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flce import _compat
from flce.operands import Operands, Results
from flce.options import BaseOptions
from flce.plan.passes import Pass

BOUND = "bound"  # the name under which a pass finds its `Bound`


class Bound(NamedTuple):
    """No more tokens count than this."""

    most: int
    by_chunk: tuple[int, ...] = ()  # of an objective's chunks
    chunk_tokens: int = 0

    def among(self, chunk: range, is_own_order: bool = False) -> int:
        """Return how many of a chunk's first rows may count. An objective's has its own order."""
        if is_own_order and self.by_chunk:
            return self.by_chunk[chunk.start // self.chunk_tokens]
        return max(0, min(self.most - (0 if is_own_order else chunk.start), len(chunk)))

    def noted_in(self, results: Results, step: Pass) -> Results:
        """Hand a count that was read on to backward, which then need not wait."""
        was_read = step.compacts and step.options.counting == "read" and not step.options.traced
        return results._replace(most_counted=self.most) if was_read else results


def is_capturing(device: torch.device) -> bool:
    """Return whether a CUDA graph is being recorded, in which nothing may wait."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def counted_tokens(operands: Operands, options: BaseOptions) -> Tensor | None:
    """Return whether each token counts. Without labels, all do."""
    ids = operands.target if operands.picks is None else operands.picks
    if ids is None:
        return None
    counted = ids.long() != options.ignore_index
    return counted if operands.picks is None else counted.any(-1)


def bound_of(step: Pass, operands: Operands, options: BaseOptions) -> Bound:
    """Hold forward to a promised count, or read the count if the route needs it."""
    if (most := options.max_counted) is not None:
        if operands.grad_output is None:
            _check_promise(step, operands, options, most)
        return Bound(min(most, step.tokens))
    if not (step.compacts and step.tokens):
        return Bound(step.tokens)
    if is_capturing(operands.input.device):
        raise RuntimeError(
            'max_counted="count" waits for the GPU, which a CUDA graph cannot capture; '
            "pass a number of tokens instead"
        )
    counted = counted_tokens(operands, options)
    assert counted is not None
    if not step.options.objective:
        return Bound(int(counted.sum()))
    size = step.block.tokens
    counts = F.pad(counted.flatten(), (0, -step.tokens % size)).view(-1, size).sum(1).tolist()
    return Bound(sum(counts), tuple(counts), size)


def _check_promise(step: Pass, operands: Operands, options: BaseOptions, most: int) -> None:
    on_cpu = operands.input.is_cpu
    if most >= step.tokens or (step.is_tiled and not on_cpu):  # whose first kernel checks it
        return
    counted = counted_tokens(operands, options)
    if counted is not None and not on_cpu:
        message = "flce: more tokens count than max_counted allows"
        _compat.assert_on_device(counted.sum() <= most, message)
    elif (count := step.tokens if counted is None else int(counted.sum())) > most:
        raise ValueError(f"max_counted={most} is too small: {count} tokens count")
