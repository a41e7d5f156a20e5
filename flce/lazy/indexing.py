"""Split an index of the logits into its part for the tokens and its part for the classes."""

import numbers
from typing import Any

import torch
from torch import Tensor

from flce.lazy.gradient import NeedsValues


def split_index(index: Any, shape: torch.Size, device: torch.device) -> tuple[list[Any], int]:
    """Return the index of the tokens, and the number of leading classes that it selects."""
    if isinstance(index, list) and not all(isinstance(each, numbers.Integral) for each in index):
        raise NeedsValues("an index that is a list of indices")  # PyTorch may read it as a tuple
    given = index if isinstance(index, tuple) else (index,)
    parts = [_plain(part, device) for part in given]
    indexed = sum(map(_dimensions, parts))
    if sum(part is ... for part in parts) > 1:
        raise NeedsValues("an index with several ellipses")
    # To expand an ellipsis, PyTorch counts any mask but a tensor as one dimension.
    arrays = [part for part, own in zip(parts, given, strict=True) if not isinstance(own, Tensor)]
    if any(part is ... for part in parts[:-1]) and any(_dimensions(each) > 1 for each in arrays):
        raise NeedsValues("an index with an ellipsis and a mask that is not a tensor")
    if indexed > len(shape):
        raise NeedsValues(f"an index of {indexed} dimensions")
    if indexed == len(shape) and parts[-1] is ...:
        parts.pop()  # it stands for no dimension
    last = slice(None)
    reaches_the_classes = indexed == len(shape) or any(part is ... for part in parts)
    if reaches_the_classes and parts[-1] is not ...:
        last = parts.pop()
    if not isinstance(last, slice) or last.indices(shape[-1])[::2] != (0, 1):
        raise NeedsValues(f"the class index {last!r}")
    return parts, last.indices(shape[-1])[1]


def makes_a_copy(parts: list[Any]) -> bool:
    return any(isinstance(part, Tensor) and part.ndim > 0 for part in parts)


def _plain(part: Any, device: torch.device) -> Any:
    """Turn lists and arrays into tensors, as PyTorch does."""
    if part is None or part is ... or isinstance(part, slice | int):
        return part
    if isinstance(part, numbers.Integral):
        return int(part)
    is_empty_list = isinstance(part, list | tuple | range) and not part
    tensor = torch.as_tensor(part, dtype=torch.long if is_empty_list else None)
    return tensor if tensor.is_cpu else tensor.to(device)


def _dimensions(part: Any) -> int:
    """Return how many dimensions of the logits this part of an index takes."""
    if part is None or part is ... or isinstance(part, bool):
        return 0
    is_mask = isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)
    return part.ndim if is_mask else 1
