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
    whole_gradient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the labels' log-probabilities, reduced, and each token's entropy. Tokens are flat.

    With a group, `weight` is this rank's rows. As from verl's kernel, the gradient of `hidden` is
    then a share, which the caller adds up over the group. A caller that does not passes
    `whole_gradient=True`.
    """
    if not isinstance(reduction, str) or reduction.lower() not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.flatten()
    if dist_process_group is None:
        scores = flce.linear_logprobs(hidden, weight, labels, temperature=temperature, entropy=True)
    else:
        ranks = dist_process_group.size()
        if hidden.requires_grad and not whole_gradient:
            # The hook sits on the reshaped view, not on the caller's tensor.
            hidden.register_hook(lambda gradient: gradient / ranks)
        scores = flce.vocab_parallel_linear_logprobs(
            hidden, weight, labels, group=dist_process_group, shard_sizes=[len(weight)] * ranks,
            temperature=temperature, entropy=True,
        )  # fmt: skip
    assert scores.entropy is not None
    if reduction.lower() == "none":
        return scores.logprobs, scores.entropy
    return getattr(scores.logprobs, reduction.lower())(), scores.entropy
