"""verl's fused kernels on flce's functions."""

import functools
import sys
from importlib import import_module
from typing import Any

import torch.distributed as dist
from torch import Tensor

import flce
from flce.integrations.adapter import check_parameters, checked_options, equal_shards
from flce.lazy.calls import call

_RELEASE = "verl 0.9"
_REDUCTIONS = ("none", "sum", "mean")
# These take `linear_cross_entropy` when they are imported. The other callers look it up each time.
_IMPORTERS = (
    "verl.models.mcore.model_forward_fused",
    "verl.models.mcore.model_forward_1f1b_overlap",
)


def patch_verl(**options: Any) -> None:
    """Make verl's `use_fused_kernels=True` run flce in this process, whatever its `impl_backend`.

    Args:
        options: `max_scratch`, `grad_precision` and the like, as in `flce.linear_logprobs`.
    """
    options = checked_options(options)
    kernel: Any = import_module("verl.utils.kernel.linear_cross_entropy")
    chunked = import_module("verl.utils.experimental.torch_functional").FusedLinearForPPO
    of_kernel = (
        "ctx",
        "hidden",
        "weight",
        "labels",
        "temperature",
        "reduction",
        "dist_process_group",
    )
    check_parameters(kernel.LinearCrossEntropy.forward, of_kernel, _RELEASE)
    of_chunked = ("self", "hidden_states", "vocab_weights", "input_ids", "temperature")
    check_parameters(chunked.forward, of_chunked, _RELEASE)
    fused: Any = functools.partial(linear_cross_entropy, **options)

    def forward(
        self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor,
        temperature: float = 1.0,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        scores = fused(hidden_states, vocab_weights, input_ids, temperature)
        return tuple(x.view(hidden_states.shape[:-1]) for x in scores)

    chunked.forward = forward
    for module in (kernel, *filter(None, map(sys.modules.get, _IMPORTERS))):
        vars(module)["linear_cross_entropy"] = fused


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: "dist.ProcessGroup | None" = None,
    *,
    whole_gradient: bool | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Return the labels' log-probabilities, reduced, and each token's entropy. Tokens are flat.

    With a group, `weight` is this rank's rows. `whole_gradient` is then that of
    `flce.vocab_parallel_linear_logprobs`. `options` are those of `patch_verl`.
    """
    if not isinstance(reduction, str) or reduction.lower() not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.flatten()
    options |= {"temperature": temperature, "entropy": True}
    if dist_process_group is not None:
        options |= equal_shards(weight, dist_process_group, whole_gradient)
    scores = call(flce.linear_logprobs, hidden, weight, labels, **options)
    if reduction.lower() == "none":
        return scores.logprobs, scores.entropy
    return getattr(scores.logprobs, reduction.lower())(), scores.entropy
