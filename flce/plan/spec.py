"""All that a plan depends on. It holds no tensor, so it can be the key of a cache."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.operands import Operands, Wanted
from flce.plan.devices import Device, describe
from flce.plan.limits import check_traced

ALIGNMENT = 16  # bytes: what TMA needs, and what Triton compiles for
_BY_TOKEN = (
    "input", "target", "picks", "token_weights", "temperatures", "softmax", "grad_output",
    "score_factors", "picked", "pick_gradient",
)  # fmt: skip


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True

    @classmethod
    def dense(cls, dtype: torch.dtype, *shape: int) -> "Layout":
        return cls(dtype, shape, dense_strides(shape))

    def flat_stride(self, dimensions: int) -> int | None:
        """Return the one stride that steps through the first dimensions, if a view has one.

        With at most one element among them any would do, and it is -1.
        """
        pairs = list(zip(self.shape[:dimensions], self.strides, strict=False))
        steps = [(size, stride) for size, stride in pairs if size != 1]
        if not steps or 0 in self.shape:
            return -1
        for (_, outer), (size, inner) in itertools.pairwise(steps):
            if outer != size * inner:
                return None
        return steps[-1][1]


@functools.lru_cache(maxsize=256)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))


class Spec(NamedTuple):
    device: Device
    layouts: tuple[Any, ...]  # of `Operands`, each the fields of a `Layout`, or None
    wanted: Wanted
    options: Any
    is_sparse: bool = False  # by a promise, four products would be less work than three of all

    @classmethod
    def of(cls, operands: Operands, wanted: Wanted, options: Any) -> "Spec":
        if options.traced:
            check_traced(operands)
        layouts = [
            None if x is None else (x.dtype, x.shape, x.stride(), not x.data_ptr() % ALIGNMENT)
            for x in operands
        ]
        device, is_sparse = describe(operands.input.device, options.backend), False
        if (most := options.max_counted) is not None:  # which may be new in every call
            is_sparse = 4 * most < 3 * operands.input.shape[:-1].numel()
            options = dataclasses.replace(options, max_counted=None)
        return cls(device, (*layouts,), wanted, options, is_sparse)

    def by_name(self) -> dict[str, Layout]:
        pairs = zip(Operands._fields, self.layouts, strict=True)
        return {name: Layout(*layout) for name, layout in pairs if layout is not None}

    def with_layouts(self, **changes: Layout | None) -> "Spec":
        pairs = zip(Operands._fields, self.layouts, strict=True)
        return self._replace(layouts=tuple(changes.get(name, layout) for name, layout in pairs))

    def with_tokens(self, tokens: int) -> "Spec":
        """Return the spec of the same call on another number of tokens."""
        layouts = self.by_name()
        dimensions = len(layouts["input"].shape) - 1
        changed = {
            name: Layout.dense(layouts[name].dtype, tokens, *layouts[name].shape[dimensions:])
            for name in _BY_TOKEN
            if name in layouts and (name != "grad_output" or self.options.reduction == "none")
        }
        return self.with_layouts(**changed)


Shaped = Tensor | Layout
