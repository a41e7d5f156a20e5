"""Which of a head's tokens a lazy tensor holds, and in which shape."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


class Rows:
    """Row numbers without repeats. The host has them too, so it decides without waiting."""

    def __init__(self, host: Tensor, ids: Tensor) -> None:
        self.host, self.ids = host, ids

    @classmethod
    def first(cls, shape: tuple[int, ...], device: torch.device) -> "Rows":
        count = torch.Size(shape).numel()
        return cls(*(torch.arange(count, device=on).view(shape) for on in ("cpu", device)))

    @property
    def shape(self) -> torch.Size:
        return self.host.shape

    @property
    def count(self) -> int:
        return self.host.numel()

    @functools.cached_property
    def span(self) -> slice | None:
        """Return the rows as a slice, if they are consecutive."""
        flat = self.host.flatten()
        (start,) = flat[:1].tolist() or [0]
        run = torch.arange(start, start + self.count, device="cpu")
        return slice(start, start + self.count) if torch.equal(flat, run) else None

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(change(self.host), change(self.ids))

    def take(self, table: Tensor) -> Tensor:
        """Return these rows of a table, flat. The result may be a view."""
        if self.span is None:
            return table.index_select(0, self.ids.flatten())
        return table if self.count == len(table) else table[self.span]

    def put(self, table: Tensor, values: Tensor) -> Tensor:
        """Return a new table, with `values` in these rows."""
        if self.span is not None and self.count == len(table):
            return values
        return table.index_copy(0, self.ids.flatten(), values)

    @functools.cached_property
    def bits(self) -> int:
        """Return the rows as a set: an integer with a byte for each row."""
        if self.span is not None:
            return int.from_bytes(b"\1" * self.count, "little") << 8 * self.span.start
        return int.from_bytes(bytes(self.host.flatten().bincount().tolist()), "little")

    def are_in(self, bits: int) -> bool:
        return self.bits & bits == self.bits
