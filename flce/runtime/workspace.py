"""The size and the place of every array of a pass, before any memory exists."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.integers import round_up
from flce.operands import (
    BY_TOKEN,
    Array,
    Exchange,
    Gradients,
    Head,
    Results,
    Shape,
    TokenResults,
)
from flce.problem import ALIGNMENT, Layout, Problem, dense_strides

# Beside the operands and the results, these allocations own buffers:
SCRATCH = "scratch"  # all the scratch of a pass
FREE_ROWS = "free rows"  # the bytes of dW. A phase may use those that wgrad has not written yet
SAVED = "saved"  # what lives until backward
BUFFER_ALIGNMENT = 256  # bytes
_PACKED_SINGLY = 4  # the smaller buffers of a phase are placed together


class Buffer:
    """A view of the tensor that a pass will hold under the name `owner`.

    It answers the questions about shape that a kernel's launcher asks of a tensor.
    """

    __slots__ = ("aligned", "by_token", "dtype", "offset", "owner", "shape", "strides")

    def __init__(
        self,
        dtype: torch.dtype,
        shape: tuple[int, ...] = (),
        strides: tuple[int, ...] | None = None,
        owner: str = "",  # until the buffer is placed
        offset: int = 0,  # in bytes
        aligned: bool = True,  # whether the owner is
        by_token: bool = False,  # as a tensor, it has only as many rows as the call has tokens
    ) -> None:
        self.dtype, self.shape, self.owner, self.offset = dtype, shape, owner, offset
        self.strides = dense_strides(shape) if strides is None else strides
        self.aligned, self.by_token = aligned, by_token

    def __repr__(self) -> str:
        return f"Buffer({self.owner}+{self.offset}, {self.dtype}, {self.shape}, {self.strides})"

    def __bool__(self) -> bool:
        return True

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
        return Buffer(self.dtype, *whole, self.owner, offset, self.aligned)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_bytes(self) -> int:
        return round_up(self.nbytes, BUFFER_ALIGNMENT)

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
        return Buffer(dtype, shape, strides, self.owner, self.offset, self.aligned)

    def view(self, owner: Tensor, tokens: int) -> Tensor:
        if owner.dtype != self.dtype:
            owner = owner.view(self.dtype)
        shape = (tokens, *self.shape[1:]) if self.by_token else self.shape
        start = owner.storage_offset() + self.offset // self.dtype.itemsize
        return owner.as_strided(shape, self.strides, start)


def floats(*shape: int, when: Any = True) -> Array:
    """Return a float32 buffer that has no place yet, or None."""
    return Buffer(torch.float32, shape) if when else None


def buffers_of(bundle: Any) -> list[Buffer]:
    """Return the buffers in nested tuples."""
    found = []
    for member in bundle or ():
        if type(member) is Buffer:
            found.append(member)
        elif isinstance(member, tuple):
            found += buffers_of(member)
    return found


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the buffers or tensors in nested named tuples."""
    if isinstance(value, (Buffer, Tensor)):
        return function(value)
    if hasattr(value, "_make"):
        return value._make([map_arrays(function, member) for member in value])
    return value


def fullest_packing(sizes: list[int], limit: int) -> tuple[int, list[int]]:
    """Return the most of these bytes that fit a limit together, and which of the sizes do."""
    if (total := sum(sizes)) <= limit:
        return total, list(range(len(sizes)))
    ordered = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    packings: list[tuple[int, list[int]]] = [(0, [])]
    for group in [*([at] for at in ordered[:_PACKED_SINGLY]), ordered[_PACKED_SINGLY:]]:
        size = sum([sizes[at] for at in group])
        packings += [(used + size, some + group) for used, some in packings if used + size <= limit]
    return max(packings)


class Workspace(NamedTuple):
    """The arrays of a whole pass, in the bundles that kernels take. Tokens are one dimension."""

    head: Head
    target: Array
    results: TokenResults
    gradients: Gradients
    grad_output: Array  # (N,), in a pass that makes gradients
    mean: Any = None  # a `Mean`, in a forward that needs its scale
    totals: Any = None  # `Totals`, if the caller gets any
    order: Array = None  # (N,) int64: the counted tokens, then the ignored ones
    # Of the cross-entropies:
    transform: Any = None
    criterion: Any = None
    targets: Any = None  # `GatheredTargets`
    whole_bias: Array = None  # of all shards, for label smoothing
    unit: Array = None  # see `Results`
    excess_error: Array = None  # see `Exchange`
    samples: Array = None  # see `samples_shape`
    offsets: Array = None
    # Of the divergences:
    teacher: Any = None  # a `Head`
    distillation: Any = None
    softmaxes: Array = None  # see `SAVED_OF_A_DIVERGENCE`
    # Of one backend:
    saved: Any = None  # E, and what else a later wgrad needs
    own: Any = None

    @property
    def exchange(self) -> Exchange:
        gradients = self.grad_output, self.criterion.score_factors, self.excess_error
        return Exchange(self.results, self.targets, *gradients)


class Allocator:
    """Gives the buffers of one pass their places, and lists what the pass must allocate."""

    def __init__(self, problem: Problem, shares_memory: bool = True) -> None:
        self.tokens, self.shares_memory = problem.tokens, shares_memory
        self.copies: dict[str, Buffer] = {}  # operands that are first copied into these
        self.outputs: dict[str, Shape] = {}  # results, as the pass makes them
        self.rounded: dict[str, torch.dtype] = {}  # results to cast once the scratch is freed
        self.scratch: dict[str, Shape] = {}
        self.used = {SCRATCH: 0, SAVED: 0}  # bytes

    def place(self, buffer: Buffer, owner: str = SCRATCH) -> Buffer:
        if not self.shares_memory:
            buffer.owner = f"{SCRATCH} {len(self.scratch)}"
            self.scratch[buffer.owner] = Shape(buffer.dtype, buffer.shape)
            return buffer
        buffer.owner, buffer.offset = owner, self.used[owner]
        self.used[owner] += buffer.padded_bytes
        listed = self.scratch if owner == SCRATCH else self.outputs
        listed[owner] = Shape(torch.uint8, (self.used[owner],))
        return buffer

    def new(self, dtype: torch.dtype, *shape: int, owner: str = SCRATCH) -> Array:
        return self.place(Buffer(dtype, shape), owner)

    def per_token(self, dtype: torch.dtype, *shape: int, owner: str = SCRATCH) -> Array:
        return self.place(Buffer(dtype, (self.tokens, *shape), by_token=True), owner)

    def place_phase(self, scratch: Any, free: range, start: int | None) -> dict[str, Shape]:
        """Place a phase's buffers in the free bytes of dW, or else in scratch.

        With a `start`, all phases share the pass's scratch from that byte on. Without one, return
        what to allocate while this phase runs.
        """
        buffers, own = buffers_of(scratch), {}
        in_dw = fullest_packing([x.padded_bytes for x in buffers], len(free))[1]
        ends = {FREE_ROWS: free.start, SCRATCH: start or 0}
        for at, buffer in enumerate(buffers):
            if not self.shares_memory:
                buffer.owner = f"buffer {at} of a phase"
                own[buffer.owner] = Shape(buffer.dtype, buffer.shape)
                continue
            region = FREE_ROWS if free and at in in_dw else SCRATCH
            buffer.owner, buffer.offset = region, ends[region]
            ends[region] += buffer.padded_bytes
            if region == SCRATCH and start is None:
                buffer.owner = "scratch of a phase"
                own[buffer.owner] = Shape(torch.uint8, (ends[region],))
        if start is not None:
            self.used[SCRATCH] = max(self.used[SCRATCH], ends[SCRATCH])
            self.scratch[SCRATCH] = Shape(torch.uint8, (self.used[SCRATCH],))
        return own

    def results(self, shapes: Results, accumulators: Results = Results()) -> Results:  # noqa: B008
        """Return the results' buffers. `accumulators` has the dtypes of sums that differ."""
        buffers = []
        for name, shape, dtype in zip(Results._fields, shapes, accumulators, strict=True):
            if shape is not None:
                if dtype not in (None, shape.dtype):
                    self.rounded[name], shape = shape.dtype, shape._replace(dtype=dtype)
                self.outputs[name], whole = shape, shape.whole((self.tokens,))
                shape = Buffer(shape.dtype, whole, owner=name, by_token=shape.by_token)
            buffers.append(shape)
        return Results._make(buffers)

    def in_place(self, layout: Layout) -> Buffer:
        """Return an operand as it lies."""
        name, dtype, shape, strides, token_stride, aligned = layout
        if by_token := name in BY_TOKEN:
            assert token_stride is not None
            shape, strides = (self.tokens, *shape), (token_stride, *strides)
        return Buffer(dtype, tuple(shape), strides, name, 0, aligned, by_token)

    def copy(self, layout: Layout, dtype: torch.dtype) -> Buffer:
        allocate = self.per_token if layout.name in BY_TOKEN else self.new
        return self.copies.setdefault(layout.name, allocate(dtype, *layout.shape))

    def dense(self, layout: Layout | None, dtype: torch.dtype | None = None) -> Array:
        """Return an operand, if it is given, as a dense array."""
        if layout is None:
            return None
        if dtype not in (None, layout.dtype) or not layout.is_dense:
            return self.copy(layout, dtype or layout.dtype)
        plain = Layout.dense(layout.name, layout.dtype, *layout.shape)
        return self.in_place(plain._replace(aligned=layout.aligned))

    def rows_in_place(self, layout: Layout) -> Buffer | None:
        """Return an operand as dense rows, one a token, if a view can give that."""
        (width,), stride = layout.shape, layout.token_stride
        if stride is None or stride < width or (width > 1 and layout.strides != (1,)):
            return None
        # Unless every row is aligned, a kernel must not rely on the first one.
        aligned = layout.aligned and stride * layout.dtype.itemsize % ALIGNMENT == 0
        return self.in_place(layout._replace(strides=(1,), aligned=aligned))

    def rows(self, layout: Layout, realign: bool = False) -> Buffer:
        rows = self.rows_in_place(layout)
        is_usable = rows is not None and (rows.aligned or not realign)
        return rows if rows and is_usable else self.copy(layout, layout.dtype)

    def weight(self, layout: Layout, dtype: torch.dtype, realign: bool = False) -> Buffer:
        """Cast as autocast would, and copy only what the GEMMs cannot read in place."""
        is_usable = layout.is_dense and layout.aligned if realign else 1 in layout.strides
        if layout.dtype == dtype and is_usable and 0 not in layout.strides:
            return self.in_place(layout)
        return self.copy(layout, dtype)


def aligned_bytes(start: int, stop: int) -> range:
    """Return the part of a range of bytes in which buffers can lie."""
    return range(round_up(start, BUFFER_ALIGNMENT), stop - stop % BUFFER_ALIGNMENT) or range(0)
