"""Each token's likeliest classes under an LM head, without its logits."""

from typing import Any, NamedTuple

from torch import Tensor

from flce.operands import Operands, Results
from flce.ops import autograd, checks, limits
from flce.ops.autograd import Call
from flce.ops.linear_logprobs import OPERATOR
from flce.options import Backend, ChunkSize, MaxScratch, Options


class TopK(NamedTuple):
    """What `linear_topk` gives. Both fields are `(..., k)`, with the likeliest class first."""

    logprobs: Tensor
    indices: Tensor


def linear_topk(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    max_scratch: MaxScratch = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> TopK:
    """Compute `linear(input, linear_weight, linear_bias).log_softmax(-1).topk(k)`, chunk by chunk.

    Args:
        input: Hidden states, `(..., H)`.
        linear_weight: The head, `(V, H)`.
        k: How many classes to return for each token: at most 1024, and at most V.
        temperature: Divides the logits, after their bias, scale and softcap. A number, or a
            tensor with one for each token.

    The other arguments are those of `linear_cross_entropy`.

    Returns:
        The log-probabilities under the whole softmax, which are differentiable, and their classes.
        Among equal logits, the lower class comes first.
    """
    results = top_scores(
        input, linear_weight, k, linear_bias, logit_scale=logit_scale, softcap=softcap,
        temperature=temperature, max_scratch=max_scratch, chunk_size=chunk_size, backend=backend,
    )  # fmt: skip
    return TopK(results.loss, results.argmax)


def top_scores(*arguments: Any, **values: Any) -> Results:
    """Its `lse` is differentiable too."""
    return autograd.apply("linear_topk", OPERATOR, check(*arguments, **values))


def check(
    input: Tensor, linear_weight: Tensor, k: int, linear_bias: Tensor | None, **values: Any
) -> Call:
    dtype, autocast = checks.check_head(input, linear_weight, linear_bias)
    if not checks.is_integer(k := checks.plain(k)):
        raise TypeError(f"k must be an integer, got {k!r}")
    if not 0 < k <= len(linear_weight):
        raise ValueError(f"k must be from 1 to the head's {len(linear_weight)} classes, got {k}")
    limits.check_top_k(input, k)
    temperatures = checks.pop_temperatures(values, input)
    options = checks.make_options(
        Options, dtype, autocast=autocast, reduction="none", scores=True, top_k=k, **values
    )
    return Call(Operands(input, linear_weight, linear_bias, temperatures=temperatures), options)
