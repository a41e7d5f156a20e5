"""Detect a change to the head's weight after the head's call. The weight is too large to copy."""

import contextlib

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.gradient import refuse

_CHANGED = (
    "the LM head's weight was changed in place after the head's call, and before its logits were "
    "used; change it later, or give F.linear a clone"
)


class WeightGuard:
    """Compare the version counter, and also a checksum for writes through `.data` or by kernels."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight.detach()
        self.state, self.checksum = _state(self.weight), _checksum(self.weight)

    def check(self) -> None:
        if _state(self.weight) != self.state:
            refuse(_CHANGED)
        same = (_checksum(self.weight) == self.checksum).all()
        if same.is_cpu and not same:
            refuse(_CHANGED)
        _compat.assert_on_device(same, f"flce: {_CHANGED}")


def _state(weight: Tensor) -> tuple[int | None, int]:
    version = None if weight.is_inference() else _compat.version_of(weight)
    return version, weight.untyped_storage().nbytes()  # FSDP frees the storage in place


def _checksum(weight: Tensor) -> Tensor:
    """Return a checksum for each row. It is made of integers, so that a NaN equals itself."""
    rows = weight if weight.stride(1) == 1 else weight.T
    # An int64 sum of the bits is exact. float64 is summed as it is, since two flipped sign bits
    # would cancel in int64.
    if rows.itemsize < 8:
        with contextlib.suppress(RuntimeError):  # the rows are not multiples of 8 bytes
            rows = rows.view(torch.int64)
    dtype = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else None
    return rows.sum(1, dtype=dtype).view(torch.int32)
