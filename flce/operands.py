"""The bundles of tensors that pass between ops, backends and kernels.

N is the number of tokens, H the hidden size and V the vocabulary. They are named tuples because
Triton kernels take those whole, and compile away the members that are None.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from flce.options import DivergenceOptions, Options, ShardedOptions


class Head(NamedTuple):
    input: Tensor  # (N, H)
    weight: Tensor  # (V, H)
    bias: Tensor | None  # (V,), dense


class Transform(NamedTuple):
    """What happens to the bare product before the softmax, in this order."""

    bias: Tensor | None
    scale: float | None
    softcap: float | None

    @classmethod
    def of(cls, bias: Tensor | None, scale: float, softcap: float | None) -> "Transform":
        return cls(bias, None if scale == 1 else float(scale), softcap and float(softcap))


class Criterion(NamedTuple):
    """What turns a token's softmax into its loss. Every tensor is dense."""

    target: Tensor  # (N,) int64
    ignore_index: int
    class_weight: Tensor | None  # (V,)
    token_weights: Tensor | None  # (N,)
    smoothing: float | None
    smoothing_weight: Tensor | None  # (V,): each class's part in the smoothing; None is all ones
    mean_smoothing_weight: Tensor | None  # a scalar, beside it
    z_loss: float | None
    # (N, 2), in backward through lse or entropy: the products' gradient gains p * (a + b log p).
    score_factors: Tensor | None = None

    @classmethod
    def of(
        cls,
        target: Tensor,
        class_weight: Tensor | None,
        token_weights: Tensor | None,
        options: Options,
    ) -> "Criterion":
        if class_weight is not None:
            class_weight = class_weight.to(options.loss_dtype).contiguous()
        smoothing_weight = class_weight if options.label_smoothing else None
        if token_weights is not None:
            token_weights = token_weights.to(options.loss_dtype).contiguous()
        return cls(
            target.long().contiguous(),
            options.ignore_index,
            class_weight,
            token_weights,
            float(options.label_smoothing) or None,
            smoothing_weight,
            None if smoothing_weight is None else smoothing_weight.mean(),
            float(options.z_loss) or None,
        )

    def smoothing_over(self, unmasked: Tensor) -> "Criterion":
        """Share the smoothing among the classes that are 1 in `unmasked`, and not 0."""
        weight = unmasked / unmasked.mean()
        if self.class_weight is not None:
            weight = (weight * self.class_weight).where(unmasked != 0, 0)
        return self._replace(smoothing_weight=weight, mean_smoothing_weight=weight.mean())


class Mixture(NamedTuple):
    """What turns two distributions of a token into its divergence."""

    target: Tensor | None  # (N,) int64, dense; None counts every token
    ignore_index: int
    # Their shares of the mixture. A share of 0 is None: the divergence is then a plain KL.
    teacher_share: float | None
    student_share: float | None
    # The smaller share, where it is so small that the kernels need their dearer formula.
    minority_share: float | None

    @classmethod
    def of(cls, target: Tensor | None, options: DivergenceOptions) -> "Mixture":
        beta = float(options.beta)
        dense = None if target is None else target.long().contiguous()
        smaller = min(beta, 1 - beta)
        minority = smaller if 0 < smaller < 0.05 else None
        return cls(dense, options.ignore_index, beta or None, 1 - beta or None, minority)


class Distillation(NamedTuple):
    """What turns the bare products of a student and a teacher into their divergence."""

    student: Transform
    teacher: Transform
    inverse_temperature: float
    mixture: Mixture


class TokenResults(NamedTuple):
    """Each token's forward results. An ignored token has zeros, and an argmax of -1."""

    loss: Tensor  # (N,)
    # (N, 3): shift, log(sum(exp(logits - shift))), and -log(p[target]). The first two add up to
    # lse; kept apart, they lose no digits to a large offset or to a confident target.
    softmax: Tensor
    argmax: Tensor | None  # (N,) int64
    entropy: Tensor | None  # (N,)

    @classmethod
    def empty(cls, target: Tensor, options: Options) -> "TokenResults":
        tokens = target.shape[0]
        return cls(
            target.new_empty(tokens, dtype=options.loss_dtype),
            target.new_empty((tokens, 3), dtype=options.loss_dtype),
            target.new_empty(tokens, dtype=torch.int64) if options.return_stats else None,
            target.new_empty(tokens, dtype=options.loss_dtype) if options.entropy else None,
        )


class GradientDtypes(NamedTuple):
    """The gradients to make, by their dtypes. None is not wanted."""

    input: torch.dtype | None = None
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None


class Gradients(NamedTuple):
    """A head's gradients, dense. None is not wanted."""

    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Problem(NamedTuple):
    """One call of the linear loss."""

    head: Head
    criterion: Criterion
    options: Options

    @property
    def transform(self) -> Transform:
        return Transform.of(self.head.bias, self.options.logit_scale, self.options.softcap)

    @property
    def vocab(self) -> int:
        """Return the number of classes, those of other ranks included."""
        if isinstance(self.options, ShardedOptions):
            return self.options.vocab
        return self.head.weight.shape[0]
