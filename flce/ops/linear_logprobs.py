"""Per-token scores of an LM head, without its logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.linear import passes
from flce.operands import Operands, Results, Wanted
from flce.ops import autograd, checks
from flce.ops.autograd import Call
from flce.ops.operators import Operator
from flce.options import Backend, ChunkSize, MaxScratch, Options


class TokenScores(NamedTuple):
    """Each is shaped like the target. An ignored token has zeros, and an argmax of -1."""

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
    temperature: float = 1.0,
    entropy: bool = False,
    max_scratch: MaxScratch = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> TokenScores:
    """Compute each target's log-probability under a linear head, chunk by chunk.

    Args:
        temperature: Divides the logits, after their bias, scale and softcap.
        entropy: Also compute the entropy of each token's softmax. Otherwise it is None.

    The other arguments are those of `linear_cross_entropy`.

    Returns:
        `logprobs`, `lse` and `entropy`, which are differentiable, and `argmax`.
    """
    call = check(
        input, linear_weight, target, linear_bias, ignore_index=ignore_index,
        logit_scale=logit_scale, softcap=softcap, temperature=temperature, entropy=entropy,
        chunk_size=chunk_size, backend=backend,
        max_scratch=max_scratch,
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
    options = checks.make_options(
        Options, dtype, autocast=autocast, reduction="none", scores=True, **values
    )
    checks.check_target(target, input)
    return Call(Operands(input, linear_weight, linear_bias, target), options)


class LinearLogprobs(torch.autograd.Function):
    """Only a frozen head's dX can be made in forward: each token has its own grad_output."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None,
        operands: Operands, wanted: Wanted, options: Options,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        results = passes.run(operands, wanted, options)
        LinearLogprobs.save(ctx, operands, results, options)
        return results[: autograd.RETURNED]

    @staticmethod
    def save(ctx: Any, operands: Operands, results: Results, options: Options) -> None:
        # A copy, since the caller may overwrite its own.
        entropy = None if results.entropy is None else results.entropy.clone()
        autograd.save(ctx, operands, results, options, differentiable=3, more=entropy)

    @staticmethod
    def backward(
        ctx: Any, of_logprobs: Tensor | None, of_lse: Tensor | None, of_entropy: Tensor | None,
        *_: Any,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        autograd.refuse_double_backward("linear_logprobs")
        if not ctx.options.entropy:
            of_entropy = None  # the operator's placeholder for an output nobody asked for
        given = [x for x in (of_logprobs, of_lse, of_entropy) if x is not None]
        if not given:
            return autograd.NO_GRADIENTS
        # The passes take the gradient of the loss, which is -logprobs.
        grad_output = torch.zeros_like(given[0]) if of_logprobs is None else -of_logprobs
        if of_lse is None and of_entropy is None:
            if autograd.can_use_stored(ctx, grad_output):
                return autograd.scale_stored(ctx, grad_output)
            return autograd.compute_gradients(ctx, OPERATOR, autograd.load(ctx, grad_output))

        # The gradient of lse is p, and that of the entropy is -p * (entropy + log(p)).
        constant = of_log = torch.zeros_like(grad_output)
        if of_lse is not None:
            constant = of_lse
        if of_entropy is not None:
            entropy = ctx.saved_tensors[-1]
            constant, of_log = constant - of_entropy * entropy, -of_entropy
        factors = torch.stack([constant, of_log], -1).contiguous()
        ctx.stored, operands = None, autograd.load(ctx, grad_output)
        return autograd.compute_gradients(ctx, OPERATOR, operands._replace(score_factors=factors))


OPERATOR = Operator("linear_logprobs", passes.run, Options, LinearLogprobs)
