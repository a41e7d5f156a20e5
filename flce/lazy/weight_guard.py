"""Notice that a head's weight has changed since the head was called. It is too large to copy."""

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
    """The version counter misses writes through `.data` and by kernels, so a checksum backs it."""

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
    """Return integers for each row, from one read of the weight. A NaN equals itself there."""
    rows = weight if weight.stride(1) == 1 else weight.T
    # A sum of whole words is exact. With one value a word, it would wrap a change of sign away.
    if rows.itemsize < 8:
        with contextlib.suppress(RuntimeError):  # the rows are no whole words
            rows = rows.view(torch.int64)
    dtype = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else None
    return rows.sum(1, dtype=dtype).view(torch.int32)
