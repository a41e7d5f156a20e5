"""The loss of an LM head, without its logits."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from flce.backends import linear
from flce.backends.stored import float16_upstream
from flce.operands import Criterion, GradientDtypes, Head, TokenResults
from flce.ops import checks
from flce.ops.criterion import run_criterion
from flce.ops.operator import Dtypes, Forward, LossOperator, Tensors, as_rows
from flce.ops.reduction import LossStats
from flce.options import Backend, ChunkSize, Options, Reduction, chunking


def _operands(tensors: Tensors, options: Options) -> tuple[Head, Criterion]:
    input, linear_weight, linear_bias, target, weight, token_weights = tensors
    criterion = Criterion.of(target, weight, token_weights, options)
    return Head(input, linear_weight, linear_bias), criterion


class _LinearCrossEntropy(LossOperator[Options]):
    def stores(self, needed: list[bool], options: Options) -> bool:
        # A row of dX belongs to one token, so that token's upstream value can still scale it.
        only_input = not (needed[1] or needed[2])
        return only_input or not (options.recompute or options.reduction == "none")

    def forward(
        self, tensors: Tensors, options: Options, upstream: Tensor | None, wanted: Dtypes
    ) -> Forward:
        head, criterion = _operands(tensors, options)
        checks.check_labels_on_cpu(criterion.target, head.weight.shape[0], options.ignore_index)
        unit = None
        if upstream is not None and options.compute_dtype == torch.float16:
            lifted = float16_upstream(criterion, options)
            upstream, unit = lifted, upstream / lifted
        results, stored = linear.forward(
            head, criterion, options, upstream, GradientDtypes(*wanted)
        )
        return Forward(*results, unit, stored)

    def backward(
        self, tensors: Tensors, options: Options, state: Tensor, upstream: Tensor, wanted: Dtypes
    ) -> Tensors:
        head, criterion = _operands(tensors, options)
        return linear.backward(head, criterion, options, state, upstream, GradientDtypes(*wanted))

    def empty_forward(self, tensors: Tensors, options: Options) -> Forward:
        return Forward(*TokenResults.empty(tensors[3], options))


OPERATOR = _LinearCrossEntropy(
    "linear_cross_entropy",
    Options,
    trained="Tensor input, Tensor linear_weight, Tensor? linear_bias",
    constant="Tensor target, Tensor? weight, Tensor? token_weights",
)


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **options: Any,
) -> LossStats: ...
def linear_cross_entropy(  # type: ignore[misc]
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    divisor: float | Tensor | None = None,
    return_stats: bool = False,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Tensor | LossStats:
    """Compute `cross_entropy(linear(input, linear_weight, linear_bias), target)`, chunk by chunk.

    Args:
        input: Hidden states, `(..., H)`.
        linear_weight: The head, `(V, H)`.
        target: Class indices, `(...)`.
        linear_bias: `(V,)`.
        weight: Class weights, `(V,)`, as in `F.cross_entropy`.
        reduction: `"mean"`, `"sum"` or `"none"`. A mean over no tokens is 0.
        ignore_index: The target of tokens that do not count. None means -100.
        label_smoothing: As in `F.cross_entropy`.
        logit_scale: Multiplies the logits, after the bias.
        softcap: Turns the scaled logits into `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * lse**2` to each counted token's loss.
        token_weights: Multiplies each token's loss, `(...)`. The mean's divisor stays.
        divisor: Replaces the mean's divisor, for gradient accumulation.
        return_stats: Return a `LossStats` instead of the loss alone.
        chunk_size: Tokens a chunk. None is tuned for speed, `"auto"` for the least scratch.
        accum_dtype: The dtype in which the chunks of the weight gradient are added up.
        recompute: Make the logits again in backward: slower, with almost no scratch.
        backend: `"triton"`, `"torch"`, `"compile"`, or `"auto"`: Triton wherever it can serve.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    options = Options(
        checks.check_head(Head(input, linear_weight, linear_bias)),
        reduction=reduction,
        ignore_index=-100 if ignore_index is None else ignore_index,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        return_stats=return_stats,
        accum_dtype=accum_dtype,
        recompute=recompute,
        backend=backend,
        **chunking(chunk_size),
    )
    checks.check_options(options)
    checks.check_criterion(input, linear_weight.shape[0], target, weight, token_weights)
    checks.check_divisor(divisor, reduction, input.device)
    head = Head(as_rows(input), linear_weight, linear_bias)
    return run_criterion(OPERATOR, head, target, weight, token_weights, divisor, options)
