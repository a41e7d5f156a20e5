"""Split an index of the logits into its part for the tokens and its part for the classes."""

import numbers
from typing import Any

import torch
from torch import Tensor

from flce.lazy.errors import NeedsValues


def split_index(index: Any, shape: torch.Size, axis: int) -> tuple[list[Any], Any, int | None]:
    """Return the index of the tokens, that of the classes, and their new axis or None for last.

    The classes get a slice, or a tensor of ids.
    """
    parts = _whole_index(index, shape)
    if axis == len(shape) - 1:
        if parts[-1] is None or isinstance(parts[-1], bool) or _dimensions(parts[-1]) != 1:
            raise NeedsValues(f"an index that ends in {type(parts[-1]).__name__}")
        classes, new_axis = parts.pop(), None
    elif all(isinstance(part, slice) or type(part) is int for part in parts):
        classes = parts.pop(axis)
        new_axis = sum(isinstance(part, slice) for part in parts[:axis])
    else:
        raise NeedsValues("an index of logits whose classes are not last")
    are_ids = isinstance(classes, Tensor) and classes.dtype in (torch.int32, torch.int64)
    if not (isinstance(classes, slice) or (are_ids and classes.ndim > 0)):
        raise NeedsValues("an index of the classes")
    return parts, classes, new_axis


def assigned_classes(index: Any, shape: torch.Size, axis: int) -> Any:
    """Return the part for the classes, of an index that selects all tokens."""
    parts = _whole_index(index, shape)
    if len(parts) != len(shape):
        raise NeedsValues
    classes = parts.pop(axis)
    if not all(isinstance(part, slice) and part == slice(None) for part in parts):
        raise NeedsValues("an assignment to some tokens")
    return classes


def makes_a_copy(parts: list[Any]) -> bool:
    return any(isinstance(part, Tensor | bool) for part in parts)


def moved(part: Any, device: Any) -> Any:
    return part.to(device) if isinstance(part, Tensor) else part


def _whole_index(index: Any, shape: torch.Size) -> list[Any]:
    """Return the parts of an index, with slices for the dimensions that it leaves out."""
    if isinstance(index, list) and not all(isinstance(each, numbers.Integral) for each in index):
        raise NeedsValues("an index that is a list of indices")  # PyTorch may read it as a tuple
    given = index if isinstance(index, tuple) else (index,)
    parts = [_plain(part) for part in given]
    ellipses = [at for at, part in enumerate(parts) if part is ...]
    missing = len(shape) - sum(map(_dimensions, parts))
    if len(ellipses) > 1 or missing < 0:
        raise NeedsValues
    # To expand an ellipsis, PyTorch counts any mask but a tensor as one dimension.
    arrays = [part for part, own in zip(parts, given, strict=True) if not isinstance(own, Tensor)]
    if any(part is ... for part in parts[:-1]) and any(_dimensions(each) > 1 for each in arrays):
        raise NeedsValues("an index with an ellipsis and a mask that is not a tensor")
    at = ellipses[0] if ellipses else len(parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]]


def _plain(part: Any) -> Any:
    """Turn lists and arrays into tensors, and scalars into integers, as PyTorch does."""
    if part is None or part is ... or isinstance(part, slice | int):
        return part
    if isinstance(part, numbers.Integral):
        return int(part)
    is_empty_list = isinstance(part, list | tuple | range) and not part
    tensor = torch.as_tensor(part, dtype=torch.long if is_empty_list else None)
    return int(tensor) if tensor.ndim == 0 and tensor.dtype in _INTEGERS else tensor


def _dimensions(part: Any) -> int:
    """Return how many dimensions of the logits this part of an index takes."""
    if part is None or part is ... or isinstance(part, bool):
        return 0
    is_mask = isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)
    return part.ndim if is_mask else 1


_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)
