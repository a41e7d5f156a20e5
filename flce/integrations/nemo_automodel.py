"""A `loss_fn` for NeMo Automodel's recipes."""

from typing import Any

import torch.distributed as dist
from nemo_automodel.components.loss.linear_ce import FusedLinearCrossEntropy
from nemo_automodel.components.loss.linear_ce_base import LinearCrossEntropy
from torch import Tensor

import flce
from flce.integrations.adapter import check_parameters, checked_options
from flce.options import Reduction


class FusedLoss(LinearCrossEntropy):
    """Automodel's `FusedLinearCrossEntropy`. The base class makes a recipe skip the logits."""

    def __init__(
        self,
        ignore_index: int = -100,
        logit_softcapping: float = 0,
        reduction: Reduction = "sum",
        **options: Any,
    ) -> None:
        super().__init__()
        expected = (
            "self", "hidden_states", "labels", "lm_weight", "num_label_tokens",
            "grad_reduce_group", "loss_weights",
        )  # fmt: skip
        check_parameters(FusedLinearCrossEntropy.forward, expected, "nemo-automodel 0.7")
        self.ignore_index, self.logit_softcapping = ignore_index, logit_softcapping
        self.reduction, self.options = reduction, checked_options(options)

    def forward(
        self,
        hidden_states: Tensor,
        labels: Tensor,
        lm_weight: Tensor,
        num_label_tokens: int | None = None,
        grad_reduce_group: "dist.ProcessGroup | None" = None,
        loss_weights: Tensor | None = None,
    ) -> Tensor:
        if self.reduction != "sum" and not (num_label_tokens is None and loss_weights is None):
            raise ValueError(
                f'num_label_tokens and loss_weights need reduction="sum", got {self.reduction!r}'
            )
        weight = self.materialize_lm_weight(lm_weight, grad_reduce_group=grad_reduce_group)
        if loss_weights is not None:
            loss_weights = loss_weights.to(hidden_states.device).float()
        # FSDP's mixed precision never casts a weight that is read outside its module.
        loss = flce.linear_cross_entropy(
            hidden_states, weight.to(hidden_states.dtype), labels, reduction=self.reduction,
            ignore_index=self.ignore_index, softcap=self.logit_softcapping or None,
            token_weights=loss_weights, **self.options,
        )  # fmt: skip
        if num_label_tokens is None:
            return loss
        return loss / num_label_tokens if num_label_tokens else loss * 0
