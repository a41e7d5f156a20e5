"""The bundles of tensors that pass between the layers.

N is the number of tokens, H the hidden size and V the vocabulary. The bundles are named tuples
because Triton kernels take those whole, and compile away the members that are None. In a plan,
buffers stand in for the tensors.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.options import DivergenceOptions, Options

Array = Any  # a tensor, or a plan's `Buffer`
Wanted = tuple[bool, ...]  # the gradients of the input, the weight and the bias
GRADIENTS = ("grad_input", "grad_weight", "grad_bias")
# What `linear_jsd` sums over each token's classes: the divergence's terms, and their gradient in
# log(q). A cross-entropy adds the exponentials of the other classes, and the target's distance from
# the largest logit.
SUMS_OF_A_DIVERGENCE, SUMS_OF_A_CROSS_ENTROPY = 2, 2
# What it saves of each token for the gradient: each side's largest logit and log-total, and that
# gradient's sum. A cross-entropy adds one over its softmax's total, and its gradient at the target.
SAVED_OF_A_DIVERGENCE = 7
# Without a target, dX gets back what rounding took from the logit gradient's sum through the median
# of so many rows of W. That has any mean which the rows share, and no outlier's size.
SAMPLED_ROWS = 15
# The most that float16's underflow takes from a number. Unlike rounding errors, that is never added
# back to dX: it may sum to a row's whole tail, and no single row of W can stand for that.
FLOAT16_UNDERFLOW = 2.0**-25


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
    gather_ids: Tensor | None = None  # K targets a token, in place of `target`
    temperatures: Tensor | None = None  # one a token
    floats: Tensor | None = None  # see `ops.scheduled`
    # Of backward:
    softmax: Tensor | None = None  # see `TokenResults`
    samples: Tensor | None = None  # see `samples_shape`
    grad_output: Tensor | None = None  # a scalar, or one value a token
    score_factors: Tensor | None = None  # see `Criterion`
    gather_logprobs: Tensor | None = None  # see `GatheredTargets`
    gather_gradient: Tensor | None = None
    # Of a forward that samples: one uniform random number a token.
    offsets: Tensor | None = None

    @property
    def labels(self) -> Tensor | None:
        return self.target if self.gather_ids is None else self.gather_ids


BY_TOKEN = frozenset(Operands._fields) - {
    "linear_weight", "linear_bias", "class_weight", "divisor", "teacher_weight", "teacher_bias",
    "floats",
}  # fmt: skip


class Results(NamedTuple):
    """Every tensor that a pass may make, in the caller's shape."""

    loss: Array = None  # or the log-probabilities, among scores
    lse: Array = None
    entropy: Array = None
    argmax: Array = None  # or the classes of the top k
    z_loss: Array = None
    counted: Array = None
    divergence: Array = None
    # For backward:
    softmax: Array = None
    samples: Array = None
    scale: Array = None  # one over the mean's divisor, or 1
    unit: Array = None  # in float16, what each precomputed gradient is a multiple of
    saved: Any = None  # the bytes of a saved E, and then a function that runs wgrad over them
    most_counted: Any = None  # the number that max_counted="count" has read
    grad_input: Array = None
    grad_weight: Array = None
    grad_bias: Array = None


RETURNED = Results._fields.index("softmax")  # so many results are the caller's


class Shape(NamedTuple):
    """A tensor to allocate. Its sizes may be a compiler's symbols."""

    dtype: torch.dtype
    sizes: tuple[Any, ...] = ()
    by_token: bool = False  # the dimensions of the tokens come before `sizes`

    def whole(self, token_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*token_shape, *self.sizes) if self.by_token else self.sizes

    def nbytes(self, tokens: int) -> int:
        return math.prod(self.whole((tokens,))) * self.dtype.itemsize


def precomputes(operands: Any, wanted: Wanted, options: Any, with_budget: bool) -> bool:
    """Return whether forward makes the gradients, so that backward only has to scale them."""
    if not any(wanted) or options.checkpoint == "forward" or options.grad_samples:
        return False
    if isinstance(options, DivergenceOptions):
        # In float16, gradients made ahead of the loss scale would underflow.
        waits = options.recompute or options.compute_dtype == torch.float16
        return options.reduction != "none" and not waits
    if operands.linear_weight is None or options.has_k_targets or options.top_k:
        return False  # the last two have K upstream gradients a token
    if with_budget and options.compute_dtype == torch.float16:  # it would hold them in float32
        return False
    # A row of dX belongs to one token, so that token's own grad_output can still scale it.
    return not any(wanted[1:]) or not (options.recompute or options.reduction == "none")


def samples_shape(options: Options) -> Shape:
    """Return the shape of each token's list: a sparse, unbiased estimate of its softmax.

    Its rows are the classes, as rows of this rank's weight; their estimated probabilities; and
    their true log-probabilities, if the gradient needs those. An unused slot has the class -1.

    Slot 0 has the target, whose own term is always exact. Its probability there is the correction
    that makes the estimate sum to 1, so that a mean which W's rows share still cancels from dX.
    """
    assert options.grad_samples
    rows = 3 if options.entropy or options.softcap is not None else 2
    return Shape(options.loss_dtype, (rows, 1 + options.grad_samples), by_token=True)


def gradient_shapes(operands: Any, wanted: Wanted) -> Results:
    """`operands` holds tensors or layouts."""
    input, *head = (x if want else None for x, want in zip(operands[:3], wanted, strict=True))
    weight, bias = (None if x is None else Shape(x.dtype, tuple(x.shape)) for x in head)
    of_input = None if input is None else Shape(input.dtype, (input.shape[-1],), by_token=True)
    return Results(grad_input=of_input, grad_weight=weight, grad_bias=bias)


def result_shapes(
    operands: Any, wanted: Wanted, options: Any, with_gradients: bool | None = None
) -> Results:
    """Return the `Shape` of each result of a pass, on any backend.

    Only a call that is not traced may choose `with_gradients` by its number of tokens.
    """
    if operands.grad_output is not None:
        return gradient_shapes(operands, wanted)
    if with_gradients is None:
        with_gradients = precomputes(operands, wanted, options, options.has_budget)
    wide = options.loss_dtype
    shapes = gradient_shapes(operands, wanted) if with_gradients else Results()
    if with_gradients and options.compute_dtype == torch.float16:
        # The loss scale is still unknown. See `HeadBackend.sums_in_float16` for the exception.
        shapes = Results._make(x and x._replace(dtype=wide) for x in shapes)
        shapes = shapes._replace(unit=Shape(wide, (len(GRADIENTS),)))
    k = () if operands.gather_ids is None else (operands.gather_ids.shape[-1],)
    reduced, a_token = Shape(wide, k, options.reduction == "none"), Shape(wide, by_token=True)
    has_scale = with_gradients or options.reduction == "mean"
    shapes = shapes._replace(loss=reduced, scale=Shape(wide) if has_scale else None)
    classes = Shape(torch.int64, (options.top_k,) if options.top_k else (), by_token=True)
    if not isinstance(options, Options):
        stats = {"divergence": a_token, "entropy": a_token, "argmax": classes}
        return shapes._replace(**stats) if options.return_stats else shapes
    if options.has_statistics:
        shapes = shapes._replace(lse=a_token, argmax=classes)
    if options.top_k:
        shapes = shapes._replace(loss=classes._replace(dtype=wide))
    if options.return_stats:
        shapes = shapes._replace(z_loss=reduced, counted=Shape(torch.int64))
    if options.grad_samples and any(wanted):
        shapes = shapes._replace(samples=samples_shape(options))
    entropy = a_token if options.entropy else None
    return shapes._replace(softmax=Shape(wide, (3,), by_token=True), entropy=entropy)


class Head(NamedTuple):
    input: Array  # (N, H); or the logits, where there is no weight
    weight: Array = None  # (V, H)
    bias: Array = None  # (V,), dense


class Gradients(NamedTuple):
    """A head's gradients, dense. None is not wanted."""

    input: Array = None
    weight: Array = None
    bias: Array = None


class Transform(NamedTuple):
    """What happens to the GEMM's output before the softmax, in this order."""

    bias: Tensor | None
    scale: float | None
    softcap: float | None
    temperatures: Tensor | None = None  # (N,), which divide

    @classmethod
    def of(cls, bias: Tensor | None, scale: float, softcap: float | None) -> "Transform":
        return cls(bias, None if scale == 1 else float(scale), softcap and float(softcap))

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

    target: Array  # (N,) int64; None counts every token
    ignore_index: int
    class_weight: Tensor | None = None  # (V,)
    token_weights: Tensor | None = None  # (N,)
    smoothing: float | None = None
    smoothing_weight: Tensor | None = None  # (V,): each class's part in it; None is all ones
    mean_smoothing_weight: Tensor | None = None  # a scalar, beside it
    z_loss: float | None = None
    # (N, 2), in backward through lse or entropy: the logits' gradient gains p * (a + b log p).
    score_factors: Tensor | None = None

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


class Mixture(NamedTuple):
    """What turns two distributions of a token into its divergence."""

    target: Tensor | None  # (N,) int64, dense; None counts every token
    ignore_index: int
    # Their shares of the mixture. A share of 0 is None: the divergence is then a plain KL.
    teacher_share: float | None
    student_share: float | None
    # The smaller share, where it is so small that the kernels need their slower formula.
    minority_share: float | None

    @classmethod
    def of(cls, target: Tensor | None, options: DivergenceOptions) -> "Mixture":
        beta = float(options.beta)
        smaller = min(beta, 1 - beta)
        minority = smaller if 0 < smaller < 0.05 else None
        return cls(target, options.ignore_index, beta or None, 1 - beta or None, minority)


class Distillation(NamedTuple):
    """What turns the GEMM outputs of a student and a teacher into their loss."""

    student: Transform  # both have the temperature folded in
    teacher: Transform
    temperature: float  # which the cross-entropy undoes
    mixture: Mixture
    # Both are None for the divergence alone.
    cross_entropy_weight: float | None
    divergence_weight: float | None


class TokenResults(NamedTuple):
    """Each token's forward results. An ignored token has zeros, and an argmax of -1."""

    loss: Array  # (N,)
    # (N, 3): shift, log(sum(exp(logits - shift))), and -log(p[target]). The first two add up to
    # lse; kept apart, they lose no digits to a large offset or to a confident target.
    softmax: Array
    argmax: Array = None  # (N,) int64
    entropy: Array = None  # (N,)
    divergence: Array = None  # (N,), before any weight or cross-entropy


class GatheredTargets(NamedTuple):
    """K targets a token. Each array is (N, K) and dense."""

    ids: Tensor  # int64
    logprobs: Tensor
    gradient: Tensor | None  # of minus `logprobs`, and 0 for an ignored id


class Exchange(NamedTuple):
    """An objective reads a chunk's results here, and writes the gradients for the chunk."""

    results: TokenResults
    targets: GatheredTargets | None
    grad_output: Tensor  # (N,)
    score_factors: Tensor
    # Terms of a sum: the gradients' estimated squared error, less what the bound allows. Unless
    # that sum is at most 0, the gradients are made again. The first N terms are the tokens'.
    excess_error: Tensor


class SparseGradient(NamedTuple):
    """The logit gradient is `terms`, less `uniform` times the smoothing weights.

    A token's slots hold its target, any K targets, and then its samples. A term of 0 is unused.
    """

    classes: Array  # (N, slots) int32: rows of this rank's weight
    terms: Array  # (N, slots)
    uniform: Array = None  # (N,), under label smoothing
    counts: Array = None  # (N,) int32: the later slots are unused
