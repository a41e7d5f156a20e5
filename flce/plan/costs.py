"""What a stage takes on some engine: buffers, launches, and an estimate of its time.

The estimates only rank stages against each other. Their constants are an H100's.
"""

import abc
from collections.abc import Iterable

import torch

from flce.integers import ceil_div
from flce.plan.chunks import Sizes, given_tokens
from flce.plan.passes import Pass
from flce.plan.results import Shapes
from flce.plan.stages import Stage

FLOPS = 700e12
BYTES_A_SECOND = 2.5e12


class Costs(abc.ABC):
    granule: int  # a slice starts on a multiple of so many classes
    least_tokens: int
    token_multiple: int
    logit_products = 1
    host_seconds: float  # of a launch

    def __init__(self, step: Pass) -> None:
        self.step, self.options = step, step.options
        classes, hidden = step.buffers["linear_weight"].shape
        self.sizes = Sizes(step.tokens, hidden, classes)
        _, self.trains_weight, self.trains_bias = step.spec.wanted
        self.weight_dtype = step.layouts["linear_weight"].dtype

    @abc.abstractmethod
    def buffers(self, stage: Stage) -> Shapes: ...

    @abc.abstractmethod
    def kept(self, stage: Stage) -> Shapes:
        """Return what a stage that keeps E leaves for product 3."""

    @abc.abstractmethod
    def launches(self, stage: Stage) -> int: ...

    @abc.abstractmethod
    def gpu_seconds(self, stage: Stage) -> float: ...

    def temporary_bytes(self, stage: Stage) -> int:
        return 0

    def can_slice(self, with_input: bool) -> bool:
        """Return whether a "softmax" stage can take the vocabulary in slices."""
        return not self.options.objective  # whose gradient is unknown until the last slice

    def may_redo(self, stage: Stage) -> bool:
        """Return whether a stage's gradients may turn out wrong or inexact, and be made again."""
        return stage.kind == "softmax" and self.options.objective and self.chunks(stage) > 1

    def softmax_chunks(self, choices: Iterable[int]) -> Iterable[int]:
        """Return the numbers of tokens near these that a "softmax" stage can take."""
        if not self.options.objective:
            return choices
        row, most = self.step.row_tokens, given_tokens(self.sizes, self.options) or self.step.tokens
        near = {row * rows for x in choices for rows in (x // row, ceil_div(x, row))}
        return sorted(tokens for tokens in near if 0 < tokens <= most)

    def variants(self, stage: Stage) -> Iterable[Stage]:
        """Return the stage with the engine's own settings, the quickest first."""
        return (stage,)

    def quickest(self, stage: Stage) -> Stage:
        """Return the variant that a call without a budget takes."""
        return next(iter(self.variants(stage)))

    def good_chunks(self) -> Iterable[int]:
        """Return numbers of tokens that suit the engine, beside the round ones."""
        return ()

    def widths_near(self, width: int) -> Iterable[int]:
        """Return the widths, up to this one, that may be quickest."""
        return (width,)

    def seconds(self, stage: Stage) -> float:
        return max(self.gpu_seconds(stage), self.launches(stage) * self.host_seconds)

    def chunks(self, stage: Stage) -> int:
        return ceil_div(self.sizes.tokens, stage.tokens)

    def weight_sums(self, stage: Stage) -> Shapes:
        if stage.sums is None:
            return {}
        return {"weight_sums": ((len(stage.trained), self.sizes.hidden), stage.sums)}

    def summed_dtype(self, stage: Stage) -> torch.dtype:
        return stage.sums or self.weight_dtype

    def products(self, stage: Stage) -> float:
        classes = len(stage.trained) * (self.trains_weight and not stage.keeps)
        if stage.kind != "weights":
            classes += len(stage.classes) * (self.logit_products + stage.with_input)
        return classes / self.sizes.classes
