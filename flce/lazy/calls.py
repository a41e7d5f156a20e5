"""How lazy logits and the trainers' adapters call the fused functions."""

from collections.abc import Callable
from typing import Any

from flce.ops import vocab_parallel
from flce.ops.linear_cross_entropy import linear_cross_entropy
from flce.ops.linear_logprobs import linear_logprobs
from flce.ops.linear_objective import linear_objective

FOR_A_FORWARD = ("max_scratch", "chunk_size", "backend")
FOR_EVERY_CALL = (*FOR_A_FORWARD, "grad_precision", "grad_samples")
_SHARDED: dict[Any, Callable[..., Any]] = {
    linear_cross_entropy: vocab_parallel.vocab_parallel_linear_cross_entropy,
    linear_logprobs: vocab_parallel.vocab_parallel_linear_logprobs,
    linear_objective: vocab_parallel.vocab_parallel_linear_objective,
}


def call(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call a fused function, or its vocabulary-parallel form if the options have a `group`."""
    return (_SHARDED[function] if "group" in options else function)(*args, **options)
