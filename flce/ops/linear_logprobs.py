"""Per-token scores of an LM head, without its logits."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from flce.operands import Head
from flce.ops import checks
from flce.ops.linear_operators import ENTROPY_COLUMN, LSE_COLUMN, ScoresOperator
from flce.ops.operator import as_rows
from flce.options import Backend, ChunkSize, Options

OPERATOR = ScoresOperator("linear_logprobs", Options)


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
    head, dtype = checks.check_head(Head(input, linear_weight, linear_bias))
    options = checks.make_options(
        Options,
        dtype,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        entropy=entropy,
        backend=backend,
        chunk_size=chunk_size,
    )
    return run_scores(OPERATOR, head, target, temperature, options)


def run_scores(
    operator: ScoresOperator, head: Head, target: Tensor, temperature: float, options: Options
) -> TokenScores:
    temperature = checks.plain(temperature)
    checks.check_positive("temperature", temperature)
    checks.check_target(target, head.input)
    options = dataclasses.replace(
        options,
        reduction="none",
        return_stats=True,
        # c * tanh(s * z / c) / t is the same softcap with the scale s / t and the cap c / t.
        logit_scale=options.logit_scale / temperature,
        softcap=options.softcap and options.softcap / temperature,
    )
    tensors = (as_rows(head.input), head.weight, head.bias, target.long().flatten(), None, None)
    nll, state, argmax = operator(tensors, None, options)

    def column(at: int) -> Tensor:
        return state[:, at].clone().view(target.shape)  # a copy, which the caller may overwrite

    entropy = column(ENTROPY_COLUMN) if options.entropy else None
    logprobs = (0 - nll).view(target.shape)  # not -nll, which gives ignored tokens -0.0
    return TokenScores(logprobs, column(LSE_COLUMN), entropy, argmax.view(target.shape))
