"""Gradients made in forward, under activation checkpointing.

A checkpoint runs forward twice, and keeps nothing from the first run. So the first makes only the
loss. The second makes the gradients too, and hands them to backward as saved tensors. Both runs
must save tensors of the same shapes, so the first saves stand-ins that have no memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.operands import GRADIENTS, Operands, Results, Wanted, result_shapes

_PRECOMPUTED = ("unit", *GRADIENTS)
NOTHING_PRECOMPUTED = (None,) * len(_PRECOMPUTED)


def noted_in(options: Any) -> Any:
    """Return the options of a call that wants gradients. A compiler treats a checkpoint itself."""
    if torch.compiler.is_compiling() or not (phase := _compat.checkpoint_phase()):
        return options
    return dataclasses.replace(options, checkpoint=phase, traced=True)


def precomputed_shapes(operands: Operands, wanted: Wanted, options: Any) -> Results:
    """Return the shapes of what the second run makes."""
    return result_shapes(operands, wanted, dataclasses.replace(options, checkpoint="recompute"))


def to_save(results: Results, shapes: Results, like: Tensor) -> list[Tensor | None]:
    saved: list[Tensor | None] = []
    for name in _PRECOMPUTED:
        made = getattr(results, name)
        # In both runs, since a selective checkpoint counts their operations.
        if (shape := getattr(shapes, name)) is not None:
            stand_in = like.new_empty((), dtype=shape.dtype).expand(shape.whole(like.shape[:-1]))
            made = stand_in if made is None else made
        saved.append(made)
    return saved


def recomputed(saved: Sequence[Tensor | None]) -> Results | None:
    """Return the second run's gradients. There are none if a policy has saved the first run."""
    gradients = [x for x in saved[1:] if x is not None]
    if not gradients or gradients[0].stride(-1) == 0:
        return None
    return Results(**dict(zip(_PRECOMPUTED, saved, strict=True)))
