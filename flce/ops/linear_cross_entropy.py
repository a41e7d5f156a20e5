"""The loss of an LM head, without its logits."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from flce.operands import RETURNED, Operands, Wanted
from flce.ops import autograd, checks
from flce.ops.autograd import Call
from flce.ops.operators import Operator
from flce.ops.reduction import LossStats, loss_or_stats
from flce.ops.run import run_pass
from flce.options import (
    Backend,
    ChunkSize,
    GradPrecision,
    MaxCounted,
    MaxScratch,
    Options,
    Reduction,
)


@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = ...,
    weight: Tensor | None = ..., reduction: Reduction = ..., ignore_index: int | None = ...,
    label_smoothing: float = ..., logit_scale: float = ..., softcap: float | None = ...,
    z_loss: float = ..., token_weights: Tensor | None = ..., divisor: float | Tensor | None = ...,
    return_stats: Literal[False] = ...,
    max_scratch: MaxScratch = ..., max_counted: MaxCounted = ..., chunk_size: ChunkSize = ...,
    accum_dtype: torch.dtype | None = ..., recompute: bool = ..., backend: Backend = ...,
    grad_precision: GradPrecision = ..., grad_samples: int | None = ..., options: None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = ...,
    weight: Tensor | None = ..., reduction: Reduction = ..., ignore_index: int | None = ...,
    label_smoothing: float = ..., logit_scale: float = ..., softcap: float | None = ...,
    z_loss: float = ..., token_weights: Tensor | None = ..., divisor: float | Tensor | None = ...,
    return_stats: Literal[True],
    max_scratch: MaxScratch = ..., max_counted: MaxCounted = ..., chunk_size: ChunkSize = ...,
    accum_dtype: torch.dtype | None = ..., recompute: bool = ..., backend: Backend = ...,
    grad_precision: GradPrecision = ..., grad_samples: int | None = ..., options: None = ...,
) -> LossStats: ...  # fmt: skip
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = ...,
    weight: Tensor | None = ..., reduction: Reduction = ..., ignore_index: int | None = ...,
    label_smoothing: float = ..., logit_scale: float = ..., softcap: float | None = ...,
    z_loss: float = ..., token_weights: Tensor | None = ..., divisor: float | Tensor | None = ...,
    return_stats: bool,
    max_scratch: MaxScratch = ..., max_counted: MaxCounted = ...,
    chunk_size: ChunkSize = ..., accum_dtype: torch.dtype | None = ...,
    recompute: bool = ..., backend: Backend = ...,
    grad_precision: GradPrecision = ..., grad_samples: int | None = ..., options: None = ...,
) -> Tensor | LossStats: ...  # fmt: skip
def linear_cross_entropy(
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
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
    options: None = None,
) -> Tensor | LossStats:
    """Compute `cross_entropy(linear(input, linear_weight, linear_bias), target)`, chunk by chunk.

    Args:
        input: Hidden states, `(..., H)`.
        linear_weight: The head, `(V, H)`. A module's `weight` leaves out any LoRA adapter on it.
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
        max_scratch: Bytes that the call may take beside its results and gradients, or `"least"`.
        max_counted: The most tokens that count, or `"count"` to read that from the device. Backends
            other than the fused one then multiply only so many.
        grad_precision: None gives exact gradients. `"fp8"` sends all but each token's largest terms
            through FP8. `"sampled"` keeps the large terms and draws from the rest, without bias.
            Each applies where it is quicker, and the loss stays exact.
        grad_samples: Draws a token under `"sampled"`, a power of two from 16 to 4096. None means
            128. With a number, the call samples even where exact gradients would be quicker.
        chunk_size: Tokens a chunk. None is tuned for speed; `"auto"` takes about X's memory.
        accum_dtype: The dtype in which the chunks of the weight gradient are added up.
        recompute: Make the logits again in backward: slower, with no gradient held until then.
        backend: `"triton"`, `"cublas"`, `"torch"`, `"compile"`, or `"auto"`: the quickest there is.
        options: Only None. In place of PyTorch's `options`, pass `chunk_size` and `accum_dtype`.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    call = check(
        input, linear_weight, target, linear_bias, weight, token_weights, divisor, options,
        reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing,
        logit_scale=logit_scale, softcap=softcap, z_loss=z_loss, return_stats=return_stats,
        chunk_size=chunk_size, accum_dtype=accum_dtype, recompute=recompute, backend=backend,
        max_scratch=max_scratch, max_counted=max_counted, grad_precision=grad_precision,
        grad_samples=grad_samples,
    )  # fmt: skip
    return loss_or_stats(autograd.apply("linear_cross_entropy", OPERATOR, call))


def check(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    token_weights: Tensor | None,
    divisor: float | Tensor | None,
    options: None = None,
    **values: Any,
) -> Call:
    checks.check_pytorchs_options(options)
    dtype, autocast = checks.check_head(input, linear_weight, linear_bias)
    checked = checks.head_options(input, linear_weight, 0, dtype, autocast=autocast, **values)
    vocab = checked.vocab or linear_weight.shape[0]
    checks.check_criterion(input, vocab, target, weight, token_weights)
    as_tensor, as_number = checks.split_divisor(divisor, checked.reduction, input.device)
    operands = Operands(input, linear_weight, linear_bias, target, weight, token_weights, as_tensor)
    return Call(operands, checked, as_number)


class LinearCrossEntropy(torch.autograd.Function):
    """Forward makes the gradients too, where the plan can. Backward then only scales them."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None,
        operands: Operands, wanted: Wanted, options: Options,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        results = run_pass(operands, wanted, options)
        LinearCrossEntropy.save(ctx, operands, results, options)
        return results[:RETURNED]

    save = staticmethod(autograd.save)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        autograd.refuse_double_backward("linear_cross_entropy")
        if grad_output is None:
            return autograd.NO_GRADIENTS
        return autograd.Backward(ctx, OPERATOR).gradients(grad_output)


OPERATOR = Operator("linear_cross_entropy", Options, LinearCrossEntropy)
