"""The size and the place of each array of a pass, before any memory exists."""

import math
from typing import Any

import torch

from flce.plan.spec import dense_strides

WORKSPACE = "workspace"  # the one allocation that holds all the scratch of a pass
ROOM = "room"  # the bytes of dW, in whose unwritten part a stage may keep its buffers
BUFFER_ALIGNMENT = 256  # bytes


class Buffer:
    """A view of the tensor that a pass will hold under the name `owner`.

    It answers the questions about shape that a kernel's launcher asks of a tensor.
    """

    __slots__ = ("aligned", "dtype", "offset", "owner", "shape", "strides")

    def __init__(
        self,
        owner: str,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        offset: int = 0,  # in bytes
        aligned: bool = True,  # whether the owner is
    ) -> None:
        self.owner, self.dtype, self.shape, self.offset = owner, dtype, shape, offset
        self.strides = dense_strides(shape) if strides is None else strides
        self.aligned = aligned

    def __repr__(self) -> str:
        return f"Buffer({self.owner}+{self.offset}, {self.dtype}, {self.shape}, {self.strides})"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Buffer":
        """Index the first dimensions with integers, and with slices of step 1."""
        parts = index if isinstance(index, tuple) else (index,)
        shape, strides, offset = [], [], self.offset
        for part, size, stride in zip(parts, self.shape, self.strides, strict=False):
            start, stop, _ = part.indices(size) if isinstance(part, slice) else (part, None, 1)
            offset += start * stride * self.itemsize
            if stop is not None:
                shape.append(stop - start)
                strides.append(stride)
        rest = slice(len(parts), None)
        whole = ((*shape, *self.shape[rest]), (*strides, *self.strides[rest]))
        return Buffer(self.owner, self.dtype, *whole, offset, self.aligned)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def T(self) -> "Buffer":
        return self.recast(self.dtype, self.shape[::-1], self.strides[::-1])

    def stride(self, dimension: int) -> int:
        return self.strides[dimension]

    def data_ptr(self) -> int:
        """Return an address that is no better aligned than the real one will be."""
        return self.offset if self.aligned else self.itemsize

    def recast(
        self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> "Buffer":
        """Return another array that starts in the same memory."""
        return Buffer(self.owner, dtype, shape, strides, self.offset, self.aligned)
