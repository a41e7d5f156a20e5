"""verl's `linear_cross_entropy` on flce's functions."""

import torch.distributed as dist
from torch import Tensor

import flce

_REDUCTIONS = ("none", "sum", "mean")


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: "dist.ProcessGroup | None" = None,
    *,
    whole_gradient: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the labels' log-probabilities, reduced, and each token's entropy. Tokens are flat.

    With a group, `weight` is this rank's rows. `whole_gradient` is then that of
    `flce.vocab_parallel_linear_logprobs`.
    """
    if not isinstance(reduction, str) or reduction.lower() not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.flatten()
    if dist_process_group is None:
        scores = flce.linear_logprobs(hidden, weight, labels, temperature=temperature, entropy=True)
    else:
        sizes = [len(weight)] * dist_process_group.size()
        scores = flce.vocab_parallel_linear_logprobs(
            hidden, weight, labels, group=dist_process_group, shard_sizes=sizes,
            whole_gradient=whole_gradient, temperature=temperature, entropy=True,
        )  # fmt: skip
    assert scores.entropy is not None
    if reduction.lower() == "none":
        return scores.logprobs, scores.entropy
    return getattr(scores.logprobs, reduction.lower())(), scores.entropy
