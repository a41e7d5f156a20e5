"""Which of a head's tokens a lazy tensor holds, and in which shape."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


class Rows:
    """Row numbers without repeats. The host has them too, so it decides without waiting."""

    def __init__(self, host: Tensor, ids: Tensor, arange: Tensor | None = None) -> None:
        self.host, self.ids, self.count = host, ids, host.numel()
        self.arange = arange  # 0, 1, 2 and so on, of which `host` may be a view

    @classmethod
    def first(cls, shape: tuple[int, ...], device: torch.device) -> "Rows":
        count = torch.Size(shape).numel()
        host, ids = (torch.arange(count, device=on) for on in ("cpu", device))
        return cls(host.view(shape), ids.view(shape), host)

    @property
    def shape(self) -> torch.Size:
        return self.host.shape

    @functools.cached_property
    def span(self) -> slice | None:
        """Return the rows as a slice, if they are consecutive."""
        if self.count and self.arange is not None and self.host.is_contiguous():
            start = int(self.host.storage_offset())
            if self.host.data_ptr() == self.arange.data_ptr() + start * self.arange.itemsize:
                return slice(start, start + self.count)
        flat = self.host.flatten()
        (start,) = flat[:1].tolist() or [0]
        run = torch.arange(start, start + self.count, device="cpu")
        return slice(start, start + self.count) if torch.equal(flat, run) else None

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(change(self.host), change(self.ids), self.arange)

    def take(self, table: Tensor) -> Tensor:
        """Return these rows of a table, flat. The result may be a view."""
        if self.span is None:
            return table.index_select(0, self.ids.flatten())
        return table if self.count == table.shape[0] else table[self.span]

    def put(self, table: Tensor, values: Tensor) -> Tensor:
        """Return a new table, with `values` in these rows."""
        if self.span is not None and self.count == len(table):
            return values
        return table.index_copy(0, self.ids.flatten(), values)

    @functools.cached_property
    def bits(self) -> int:
        """Return the rows as a set: an integer with a bit for each row."""
        if self.span is not None:
            return ((1 << self.count) - 1) << self.span.start
        return int(bytes((self.host.flatten().bincount().flip(0) + ord("0")).tolist()), 2)

    def are_in(self, bits: int) -> bool:
        return self.bits & bits == self.bits
