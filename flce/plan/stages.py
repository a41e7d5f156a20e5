"""A stage: which products run on which classes, and in what blocks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from flce.plan.buffers import Buffer
from flce.plan.results import Shapes

Kind = Literal["softmax", "sweep", "weights"]
NO_CLASSES = NO_ROOM = range(0)


class Cut(NamedTuple):
    """A slice of product 3 over a kept E."""

    classes: range
    moved: bool = False  # its E lies where its dW will, so it is copied out first


class Stage(NamedTuple):
    """One walk over all the tokens.

    A "softmax" stage makes each token's loss. It takes its first slice last, and holds that until
    the softmax is known, so only those classes can be trained. A "sweep" knows the softmax, and is
    done with each slice at once. A "weights" stage is product 3 alone, over a kept E.
    """

    kind: Kind
    tokens: int  # of a chunk
    width: int  # classes of a slice
    classes: range
    trained: range = NO_CLASSES  # the first of those, whose dW and bias gradient it makes
    with_input: bool = False  # it makes dX
    keeps: bool = False  # it leaves product 3 to a "weights" stage
    sums: torch.dtype | None = None  # its dW adds up in a buffer of this dtype
    room: range = NO_ROOM  # the bytes of dW that are free for its buffers
    partial_rows: int = 0  # of a tiled product 2
    piece: int = 0  # the most classes whose float32 logits cuBLAS stores at once
    kept_at: int | None = None  # where E lies in dW, if it does
    cuts: tuple[Cut, ...] = ()
    in_fp8: bool = False  # its products 2 and 3 are

    @property
    def makes_gradients(self) -> bool:
        return self.with_input or bool(self.trained)

    @property
    def is_sliced(self) -> bool:
        return self.width < len(self.classes)

    def as_sweep(self) -> "Stage":
        return self._replace(kind="sweep", in_fp8=False)


class Placed(NamedTuple):
    """A stage with its memory."""

    stage: Stage
    buffers: dict[str, Buffer]  # the pass's and its own
    allocated: Shapes  # owners that live only as long as the stage
    temporary_bytes: int  # that PyTorch's own operations take on top


def weight_rows(parts: Mapping[str, Any], stage: Stage, classes: range) -> Any:
    """Return where a stage adds up the dW of some classes."""
    if stage.sums is None:
        return parts["grad_weight"][classes.start : classes.stop]
    first = classes.start - stage.trained.start
    return parts["weight_sums"][first : first + len(classes)]


def cut(whole: range, size: int) -> Sequence[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]
