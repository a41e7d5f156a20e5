"""Detect a change to an operand after the head's call, where a copy would cost too much."""

import contextlib
import dataclasses

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.errors import FusionError


@dataclasses.dataclass
class Waiting:
    """Whether a check may wait for the GPU, to raise an exception rather than a device assert.

    It may once backward has run, since an optimizer's step is then likely to have come.
    """

    after_backward: bool = False

    def is_allowed(self, tensor: Tensor) -> bool:
        if tensor.is_cuda and self.after_backward:
            return not torch.cuda.is_current_stream_capturing()
        return tensor.is_cpu or (self.after_backward and not tensor.is_meta)


class Guard:
    """Compare the version counter, and also a checksum for writes through `.data` or by kernels."""

    def __init__(self, name: str, tensor: Tensor, waiting: Waiting) -> None:
        self.name, self.tensor, self.waiting = name, tensor.detach(), waiting
        self.state, self.checksum = _state(self.tensor), checksum(self.tensor)

    def check(self) -> None:
        self.check_version()
        self.require(checksum(self.tensor) == self.checksum)

    def checked_rows(self, of: Tensor, ids: Tensor) -> Tensor:
        """Return `of[ids]`, where `of` is the tensor or a slice. Backward checks the other rows."""
        self.check_version()
        rows, is_exact = of.index_select(0, ids), self.checksum.dtype == torch.int64
        is_aligned = of.stride(1) == 1 and of.data_ptr() == self.tensor.data_ptr()
        if is_exact and is_aligned and not self.waiting.after_backward:
            self.require(checksum(rows) == self.checksum.index_select(0, ids))
        else:
            self.check()
        return rows

    def require(self, same: Tensor) -> None:
        if not self.waiting.is_allowed(same):
            _compat.assert_on_device(same.all(), f"flce: {self._message()}")
        elif not same.all():
            raise FusionError(self._message())

    def has_same_version(self) -> bool:
        return _state(self.tensor) == self.state

    def check_version(self) -> None:
        if not self.has_same_version():
            raise FusionError(self._message())

    def _message(self) -> str:
        return (
            f"the LM head's {self.name} was changed in place or freed after the head's call, and "
            "before its lazy logits were used; use them earlier, or give the head a clone"
        )


def _state(tensor: Tensor) -> tuple[int | None, int]:
    version = None if tensor.is_inference() else _compat.version_of(tensor)
    return version, tensor.untyped_storage().nbytes()  # FSDP frees the storage in place


def checksum(matrix: Tensor) -> Tensor:
    """Return a checksum for each row. It is made of integers, so that a NaN equals itself."""
    rows = matrix.detach() if matrix.stride(1) == 1 else matrix.detach().T
    # An int64 sum of the bits is exact. float64 is summed as it is, since two flipped sign bits
    # would cancel in int64.
    if rows.itemsize < 8:
        with contextlib.suppress(RuntimeError):  # the rows are not multiples of 8 bytes
            return rows.view(torch.int64).sum(1)
    return rows.sum(1, dtype=torch.promote_types(rows.dtype, torch.float32)).view(torch.int32)
