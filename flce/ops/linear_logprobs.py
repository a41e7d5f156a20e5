"""Per-token scores of an LM head, without its logits."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.operands import RETURNED, Operands, Results, Wanted
from flce.ops import autograd, checks
from flce.ops.autograd import Call
from flce.ops.operators import Operator
from flce.ops.run import run_pass
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch, Options


class TokenScores(NamedTuple):
    """What `linear_logprobs` gives. An ignored token has zeros, and an argmax of -1.

    Attributes:
        logprobs: The targets' log-probabilities, shaped like the target.
        lse: Each token's log-sum-exp.
        entropy: Each token's entropy, or None without `entropy=True`.
        argmax: Each token's first likeliest class.
    """

    logprobs: Tensor
    lse: Tensor
    entropy: Tensor | None
    argmax: Tensor


def linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> TokenScores:
    """Compute each target's log-probability under a linear head, chunk by chunk.

    Args:
        input: Hidden states, `(..., H)`.
        linear_weight: The head, `(V, H)`.
        target: Class indices, `(...)`, or K of them a token, `(..., K)`.
        temperature: Divides the logits, after their bias, scale and softcap. A number, or a
            tensor with one for each token.
        entropy: Also compute the entropy of each token's softmax. Otherwise it is None.

    The other arguments are those of `linear_cross_entropy`.

    Returns:
        `TokenScores`: `logprobs`, `lse` and `entropy`, which are differentiable, and `argmax`.
    """
    call = check(
        input, linear_weight, target, linear_bias, ignore_index=ignore_index,
        logit_scale=logit_scale, softcap=softcap, temperature=temperature, entropy=entropy,
        chunk_size=chunk_size, backend=backend, max_scratch=max_scratch, max_counted=max_counted,
        grad_precision=grad_precision, grad_samples=grad_samples,
    )  # fmt: skip
    return TokenScores(*autograd.apply("linear_logprobs", OPERATOR, call)[:4])


def check(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    **values: Any,
) -> Call:
    dtype, autocast = checks.check_head(input, linear_weight, linear_bias)
    has_k = checks.has_k_targets(target, input)
    temperatures = checks.pop_temperatures(values, input)
    options = checks.head_options(
        input, linear_weight, target.shape[-1] if has_k else 0, dtype, autocast=autocast,
        reduction="none", scores=True, has_k_targets=has_k, **values,
    )  # fmt: skip
    operands = Operands(
        input, linear_weight, linear_bias, None if has_k else target,
        gather_ids=target if has_k else None, temperatures=temperatures,
    )  # fmt: skip
    return Call(operands, options)


class LinearLogprobs(torch.autograd.Function):
    """Only a frozen head's dX can be made in forward: each token has its own grad_output."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None,
        operands: Operands, wanted: Wanted, options: Options,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        results = run_pass(operands, wanted, options)
        LinearLogprobs.save(ctx, operands, results, options)
        return results[:RETURNED]

    @staticmethod
    def save(ctx: Any, operands: Operands, results: Results, options: Options) -> None:
        ctx.function = "linear_topk" if options.top_k else "linear_logprobs"
        if options.top_k:  # for backward, the classes that it has picked are K targets
            operands = operands._replace(gather_ids=results.argmax)
            options = dataclasses.replace(options, top_k=0, has_k_targets=True)
        # Copies, since the caller may overwrite its own.
        wanted = (results.entropy, results.loss if options.has_k_targets else None)
        copies = tuple(None if x is None else x.clone() for x in wanted)
        autograd.save(ctx, operands, results, options, differentiable=3, more=copies)

    @staticmethod
    def backward(
        ctx: Any, of_logprobs: Tensor | None, of_lse: Tensor | None, of_entropy: Tensor | None,
        *_: Any,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        autograd.refuse_double_backward(ctx.function)
        if not ctx.options.entropy:
            of_entropy = None  # the operator's placeholder for an output nobody asked for
        backward = autograd.Backward(ctx, OPERATOR)
        if of_lse is None and of_entropy is None:
            if of_logprobs is None:
                return autograd.NO_GRADIENTS
            may_be_precomputed = ctx.precomputed is not None or ctx.options.checkpoint
            if may_be_precomputed and (scaled := backward.from_precomputed(-of_logprobs)):
                return scaled
        operands, (entropy, gather_logprobs) = backward.operands(), backward.saved.more
        assert operands.softmax is not None
        grad_output, factors, gather_gradient = as_pass_gradients(
            (of_logprobs, of_lse, of_entropy), operands.softmax[..., 0], entropy,
            operands.gather_ids, ctx.options.ignore_index,
        )  # fmt: skip
        operands = operands._replace(
            grad_output=grad_output, score_factors=factors, gather_logprobs=gather_logprobs,
            gather_gradient=gather_gradient,
        )  # fmt: skip
        return backward.computed(operands)


ScoreGradients = tuple[Tensor | None, ...]  # of the log-probabilities, lse and the entropy


def as_pass_gradients(
    gradients: ScoreGradients,
    like: Tensor,  # one number a token
    entropy: Any,
    ids: Tensor | None,
    ignore_index: int,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the operands `grad_output`, `score_factors` and `gather_gradient`."""
    (of_logprobs, of_lse, of_entropy), factors = gradients, None
    if of_lse is not None or of_entropy is not None:
        # The gradient of lse is p, and that of the entropy is -p * (entropy + log(p)).
        zeros = torch.zeros_like(like)
        constant, of_log = zeros if of_lse is None else of_lse, zeros
        if of_entropy is not None:
            constant, of_log = constant - of_entropy * entropy, -of_entropy
        factors = torch.stack([constant, of_log], -1).contiguous()
    # The passes take the gradient of the loss, which is -logprobs.
    shape = like.shape if ids is None else ids.shape
    of_loss = like.new_zeros(shape) if of_logprobs is None else -of_logprobs
    if ids is None:
        return of_loss, factors, None
    of_loss.masked_fill_(ids.long() == ignore_index, 0)
    return of_loss.sum(-1), factors, of_loss


OPERATOR = Operator("linear_logprobs", Options, LinearLogprobs)
