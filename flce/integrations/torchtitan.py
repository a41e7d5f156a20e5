"""A loss for torchtitan's job config, in place of its `ChunkedLossWrapper`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import spmd_types as spmd
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.loss import IGNORE_INDEX, ChunkedLossWrapper
from torchtitan.distributed.spmd_types import spmd_mesh_group

import flce
from flce.integrations.adapter import (
    check_parameters,
    checked_options,
    equal_shards,
    name_of,
    with_method,
)
from flce.lazy.calls import call
from flce.ops.checks import dtype_under_autocast
from flce.plan.planner import OverBudget

_RELEASE = "torchtitan 0.4"
_WRAPPERS_CHUNKS = ChunkedLossWrapper.Config().num_chunks
# By name, since importing a model takes seconds.
_LOSSES = {
    "torchtitan.components.loss.CrossEntropyLoss.__call__",
    "torchtitan.models.deepseek_v3.mtp.MTPLoss.__call__",
}
_CAPPED_HEADS = {
    "torchtitan.models.muse_glimmer.model.SoftCappedLinear.forward",
    "torchtitan.models.muse_spark.model.MuseSparkLMHead.forward",
}
_LINEAR = "torchtitan.models.common.linear.linear.Linear"
_HEADS = {*_CAPPED_HEADS, f"{_LINEAR}.forward", "torch.nn.modules.linear.Linear.forward"}
_PROJECTIONS = {
    f"{_LINEAR}._linear",
    "torchtitan.models.common.linear.hi_mid_lo_linear.HiMidLoLinear._linear",
}


class FusedLoss(ChunkedLossWrapper):
    """The wrapper runs on a single chunk, in which the head returns its summed cross-entropy.

    So FSDP, the pipeline and the division by the token count work just as they do without flce.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):
        num_chunks: int = 1
        """flce chooses its own chunks, so this must stay 1."""

        options: dict[str, Any] = field(default_factory=dict)
        """`max_scratch`, `grad_precision` and the like, as in `flce.linear_cross_entropy`."""

    def __init__(self, config: Config) -> None:
        expected = ("self", "pred", "labels", "global_loss_token_counts", "loss_inputs")
        check_parameters(ChunkedLossWrapper.__call__, expected, _RELEASE)
        if config.num_chunks != 1:
            raise ValueError(
                f"num_chunks must be 1, got {config.num_chunks}; "
                'to save memory, pass options={"max_scratch": ...}'
            )
        super().__init__(config)
        self.options = checked_options(config.options)
        if (loss := name_of(self.loss_fn.__call__)) not in _LOSSES:
            raise flce.FusionError(f"loss_fn must be CrossEntropyLoss or MTPLoss, got {loss}")
        self.loss_fn.fn = _already_summed
        self._too_small: set[int] = set()  # budgets that no schedule fits

    def set_lm_head(self, lm_head: nn.Module) -> None:
        _check_head(lm_head)
        super().set_lm_head(lm_head)

    def __call__(self, pred: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        if self.lm_head is None:
            raise RuntimeError("FusedLoss needs set_lm_head first, which the trainer calls")
        targets = iter(labels if isinstance(labels, tuple) else [labels])

        def forward(input: Tensor) -> Tensor:
            return self._summed_loss(input, next(targets))

        with with_method(self.lm_head, "forward", forward):
            loss, metrics = super().__call__(pred, labels, *args, **kwargs)
        if loss.grad_fn is not None and isinstance(self.lm_head, FSDPModule):
            # The wrapper has resharded the final norm with the head. Its backward would gather it
            # again, but too late for a zero-bubble schedule, which would lose its gradient.
            with spmd.no_typecheck():
                self.lm_head.unshard()
        return loss, metrics

    def _summed_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        head, group = self.lm_head, spmd_mesh_group("tp")
        weight = head.weight
        options = {"linear_bias": head.bias, "ignore_index": IGNORE_INDEX, **self.options}
        if name_of(type(head).forward) in _CAPPED_HEADS:
            options |= {"logit_scale": head.output_multiplier, "softcap": head.output_soft_cap_temp}
        if group is not None:
            if len(weight) * group.size() != head.out_features:
                raise flce.FusionError(
                    f"under tensor parallelism, each of {group.size()} ranks must hold an equal "
                    f"part of the head's {head.out_features} rows, got {len(weight)}"
                )
            # The final norm's backward adds up the ranks' gradients of the hidden states.
            options |= equal_shards(weight, group, whole_gradient=False)
        loss_of = functools.partial(
            call, flce.linear_cross_entropy, hidden, weight, labels, reduction="sum", **options
        )
        with spmd.no_typecheck():
            loss = self._within_budget(loss_of, default_scratch(hidden, weight))
        if spmd.is_type_checking():
            spmd.assert_type(loss, {"dp": spmd.P, "cp": spmd.P, "tp": spmd.I})
        return loss

    def _within_budget(self, loss_of: Callable[..., Tensor], budget: int) -> Tensor:
        """Keep to the budget or else take the least, unless an option decides on the memory."""
        options = self.options
        is_chosen = "max_scratch" in options or options.get("chunk_size") is not None
        if is_chosen or options.get("grad_precision") == "fp8":
            return loss_of()
        if budget > 0 and budget not in self._too_small:
            try:
                return loss_of(max_scratch=budget)
            except OverBudget:  # on every rank, and before any kernel has run
                self._too_small.add(budget)
        return loss_of(max_scratch="least")


def default_scratch(hidden: Tensor, weight: Tensor) -> int:
    """Return the bytes within which flce peaks below the default wrapper.

    That holds a chunk's logits and their gradient, where flce holds its scratch and a whole dX.
    One and a half chunks fit the softmax of one, which keeps the head at three GEMMs.
    """
    logits = hidden.shape[:-1].numel() * len(weight) * dtype_under_autocast(hidden).itemsize
    chunk = logits // _WRAPPERS_CHUNKS
    return min(3 * chunk // 2, 2 * chunk - hidden.nbytes)


def _already_summed(loss: Tensor, labels: Tensor, **_: Any) -> Tensor:
    return loss


def _check_head(head: Any) -> None:
    """Refuse a head that does more than the `forward` that replaces its own."""
    kind, sharding = type(head), getattr(head, "_sharding_config", None)
    unknown = {name_of(kind.forward)} - _HEADS
    if hasattr(head, "_linear"):
        unknown |= {name_of(head._linear)} - _PROJECTIONS
    if "forward" in vars(head) and not name_of(head.forward).endswith("with_redistribution"):
        unknown.add(name_of(head.forward))
    if unknown:
        raise flce.FusionError(
            f"FusedLoss knows the plain and soft-capped heads of {_RELEASE}, got one that runs "
            f"{', '.join(sorted(unknown))}; keep quantization and LoRA off lm_head"
        )
    if sharding is not None and not (
        sharding.in_dst_shardings in (None, sharding.in_src_shardings)
        and sharding.out_dst_shardings in (None, sharding.out_src_shardings)
    ):
        raise flce.FusionError("FusedLoss needs an lm_head that redistributes no activations")
