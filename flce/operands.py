"""The bundles of tensors that pass between the layers.

N is the number of tokens, H the hidden size and V the vocabulary. They are named tuples because
Triton kernels take those whole, and compile away the members that are None. In a recorded launch,
the plan's buffers stand in for the tensors.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from flce.options import BaseOptions, DivergenceOptions, Options

Wanted = tuple[bool, ...]  # the gradients of the input, the weight and the bias
GRADIENTS = ("grad_input", "grad_weight", "grad_bias")
# For a sweep of `linear_jsd`: each side's peak and log-total, and the gradient's sum in log(q).
SAVED_OF_A_DIVERGENCE = 5
# And with a cross-entropy: one over its softmax's total, and its gradient at the target.
SAVED_OF_A_CROSS_ENTROPY = 2
# Underflow takes at most this from a number. That is never given back to dX as rounding is: it may
# add up to a row's whole tail, which no one row of W stands for.
FLOAT16_UNDERFLOW = 2.0**-25
Parts = Mapping[str, Any]  # a pass's buffers, or its tensors, by name
OBJECTIVE = "objective"  # the name under which a pass finds the function that takes an `Exchange`


class Operands(NamedTuple):
    """Every tensor that a pass of any loss may read, in the caller's shape."""

    input: Tensor  # hidden states, or logits where there is no head
    linear_weight: Tensor | None = None
    linear_bias: Tensor | None = None
    target: Tensor | None = None
    class_weight: Tensor | None = None
    token_weights: Tensor | None = None
    divisor: Tensor | None = None
    teacher_input: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    picks: Tensor | None = None  # K ids a token, in place of `target`
    temperatures: Tensor | None = None  # one a token
    floats: Tensor | None = None  # see `ops.scheduled`
    # Of backward:
    softmax: Tensor | None = None  # see `TokenResults`
    grad_output: Tensor | None = None  # a scalar, or one value a token
    score_factors: Tensor | None = None  # see `Criterion`
    picked: Tensor | None = None  # see `Picks`
    pick_gradient: Tensor | None = None


class Results(NamedTuple):
    """Every tensor that a pass may make. Those of each token are shaped like the target."""

    loss: Tensor | None = None  # or the log-probabilities, among scores
    lse: Tensor | None = None
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    z_loss: Tensor | None = None
    counted: Tensor | None = None
    # For backward:
    softmax: Tensor | None = None
    scale: Tensor | None = None  # one over the mean's divisor, or 1
    unit: Tensor | None = None  # in float16, what the stored gradients are multiples of
    kept: Any = None  # where forward keeps E: from a grad_output to the head's gradients
    most_counted: Any = None  # the number that max_counted="count" has read
    excess_error: Tensor | None = None  # see `Exchange`
    grad_input: Tensor | None = None
    grad_weight: Tensor | None = None
    grad_bias: Tensor | None = None


class Head(NamedTuple):
    input: Tensor  # (N, H)
    weight: Tensor  # (V, H)
    bias: Tensor | None  # (V,), dense

    @classmethod
    def of(cls, parts: Parts) -> "Head":
        return cls(parts["input"], parts["linear_weight"], parts.get("linear_bias"))


class Gradients(NamedTuple):
    """A head's gradients, dense. None is not wanted."""

    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    @classmethod
    def of(cls, parts: Parts) -> "Gradients":
        return cls._make(map(parts.get, GRADIENTS))


class Transform(NamedTuple):
    """What happens to the bare product before the softmax, in this order."""

    bias: Tensor | None
    scale: float | None
    softcap: float | None
    temperatures: Tensor | None = None  # (N,), which divide

    @classmethod
    def of(cls, bias: Tensor | None, scale: float, softcap: float | None) -> "Transform":
        return cls(bias, None if scale == 1 else float(scale), softcap and float(softcap))

    @classmethod
    def of_head(cls, parts: Parts, options: Options) -> "Transform":
        shared = cls.of(parts.get("linear_bias"), *options.scale_and_cap)
        return shared._replace(temperatures=parts.get("temperatures"))

    def of_tokens(self, tokens: slice) -> "Transform":
        if self.temperatures is None:
            return self
        return self._replace(temperatures=self.temperatures[tokens])

    def of_classes(self, classes: range) -> "Transform":
        if self.bias is None:
            return self
        return self._replace(bias=self.bias[classes.start : classes.stop])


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
    # (N, 2), in backward through lse or entropy: the logits' gradient gains p * (a + b log p).
    score_factors: Tensor | None = None

    @classmethod
    def of(cls, parts: Parts, options: Options) -> "Criterion":
        return cls(
            parts["target"],
            options.ignore_index,
            parts.get("class_weight"),
            parts.get("token_weights"),
            float(options.label_smoothing) or None,
            parts.get("smoothing_weight"),
            parts.get("mean_smoothing_weight"),
            float(options.z_loss) or None,
            parts.get("score_factors"),
        )

    def of_classes(self, classes: range) -> "Criterion":
        if self.smoothing_weight is None:
            return self
        return self._replace(smoothing_weight=self.smoothing_weight[classes.start : classes.stop])


class Mean(NamedTuple):
    """What the mean divides by: `divisor`, or the counted targets' weights, or their number."""

    target: Tensor | None  # None counts every token
    ignore_index: int
    class_weight: Tensor | None
    divisor: Tensor | None
    scale: Tensor  # gets one over that; or 1, where nothing counts or the loss is no mean

    @classmethod
    def of(cls, parts: Parts, options: BaseOptions) -> "Mean":
        target, class_weight, divisor = map(parts.get, ("target", "class_weight", "divisor"))
        return cls(target, options.ignore_index, class_weight, divisor, parts["scale"])


class Totals(NamedTuple):
    """What the caller gets, from each token's results. None is not wanted."""

    token_loss: Tensor
    scale: Tensor | None
    loss: Tensor | None  # a scalar; None leaves the tokens' own
    logprobs: Tensor | None
    # The statistics, with what they are made from:
    softmax: Tensor | None
    lse: Tensor | None
    z_loss: Tensor | None  # reduced like the loss
    counted: Tensor | None

    @classmethod
    def of(cls, parts: Parts, options: BaseOptions) -> "Totals":
        loss = None if options.reduction == "none" else parts["loss"]
        has_one = isinstance(options, Options) and options.scores and not options.has_picks
        logprobs = parts["loss"] if has_one else None
        statistics = map(parts.get, ("softmax", "lse", "z_loss", "counted"))
        return cls(parts["token_loss"], parts.get("scale"), loss, logprobs, *statistics)

    @property
    def is_wanted(self) -> bool:
        return self.loss is not None or self.lse is not None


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
    def of(cls, parts: Parts, options: DivergenceOptions) -> "Mixture":
        beta = float(options.beta)
        smaller = min(beta, 1 - beta)
        minority = smaller if 0 < smaller < 0.05 else None
        shares = (beta or None, 1 - beta or None, minority)
        return cls(parts.get("target"), options.ignore_index, *shares)


class Distillation(NamedTuple):
    """What turns the bare products of a student and a teacher into their loss."""

    student: Transform
    teacher: Transform
    inverse_temperature: float
    mixture: Mixture
    # Both are None for the divergence alone.
    cross_entropy_weight: float | None
    divergence_weight: float | None

    @classmethod
    def of(cls, parts: Parts, options: DivergenceOptions) -> "Distillation":
        student_bias, teacher_bias = parts.get("linear_bias"), parts.get("teacher_bias")
        weight = float(options.cross_entropy_weight)
        return cls(
            Transform.of(student_bias, options.student_logit_scale, options.student_softcap),
            Transform.of(teacher_bias, options.teacher_logit_scale, options.teacher_softcap),
            1 / options.temperature,
            Mixture.of(parts, options),
            *((weight, 1 - weight) if weight else (None, None)),
        )


class TokenResults(NamedTuple):
    """Each token's forward results. An ignored token has zeros, and an argmax of -1."""

    loss: Tensor  # (N,)
    # (N, 3): shift, log(sum(exp(logits - shift))), and -log(p[target]). The first two add up to
    # lse; kept apart, they lose no digits to a large offset or to a confident target.
    softmax: Tensor
    argmax: Tensor | None  # (N,) int64
    entropy: Tensor | None  # (N,)

    @classmethod
    def of(cls, parts: Parts) -> "TokenResults":
        return cls(parts["token_loss"], parts["softmax"], parts.get("argmax"), parts.get("entropy"))


class Picks(NamedTuple):
    """K targets a token. Each array is (N, K) and dense."""

    ids: Tensor  # int64
    logprobs: Tensor
    gradient: Tensor | None  # of minus `logprobs`, and 0 for an ignored id

    @classmethod
    def of(cls, parts: Parts) -> "Picks | None":
        if "picks" not in parts:
            return None
        return cls(parts["picks"], parts["picked"], parts.get("pick_gradient"))


class Exchange(NamedTuple):
    """An objective reads a chunk's results here, and writes the gradients for the chunk."""

    results: TokenResults
    picks: Picks | None
    grad_output: Tensor  # (N,)
    score_factors: Tensor
    # Terms of a sum: the gradients' estimated squared error, less what the bound allows. Unless
    # that sum is at most 0, the gradients are made again. The first N terms are the tokens'.
    excess_error: Tensor

    @classmethod
    def of(cls, parts: Parts) -> "Exchange":
        gradients = parts["grad_output"], parts["score_factors"], parts["excess_error"]
        return cls(TokenResults.of(parts), Picks.of(parts), *gradients)
