"""A head's parameters, as TRL's own losses would multiply by them."""

import torch
from torch import Tensor


def head_for(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Call this while ZeRO-3 has the head gathered."""
    return _prepared(weight, hidden), None if bias is None else _prepared(bias, hidden)


def _prepared(parameter: Tensor, hidden: Tensor) -> Tensor:
    if hasattr(parameter, "ds_id"):
        # ZeRO-3 empties the parameter itself after forward. A view keeps its values for backward.
        parameter = parameter.view_as(parameter)
    if torch.is_autocast_enabled(hidden.device.type):
        return parameter
    return parameter.to(hidden.dtype)
