"""The rule for `cross_entropy`, and for `nll_loss` of `log_softmax`, which is the same loss."""

from typing import Any

import torch
from torch import Tensor

from flce.lazy.errors import FusionError, NeedsValues
from flce.lazy.formula import Form, Formula
from flce.lazy.logits import LazyLogits
from flce.lazy.passes import Passes
from flce.lazy.questions import answer
from flce.lazy.rules import Rule, logits_first
from flce.lazy.state import CallState


@logits_first
def _cross_entropy(
    function: Any,
    logits: LazyLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    formula, state, name = logits.read(), logits.state, function.__name__
    _check_formula(name, formula, target)
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        raise NeedsValues
    if weight is not None and (weight.shape != (formula.head.classes,) or weight.requires_grad):
        raise NeedsValues  # PyTorch has the error
    device = formula.head.device
    if state.inside_forward and state.target is not None and state.target.numel() == target.numel():
        target = state.target
    target = target.flatten().to(device)
    own = _with_options(state, reduction, label_smoothing, device)
    own |= {"ignore_index": ignore_index, "weight": None if weight is None else weight.to(device)}
    wants_stats = state.inside_forward and state.policy.options.get("return_stats", False)
    passes = state.passes
    result = passes.cross_entropy(formula, target, state.leaves or wants_stats, **own)
    loss, argmax = result or (_from_scores(passes, formula, target, **own), None)
    if wants_stats and state.predictions is None:
        if argmax is None:
            with torch.no_grad():
                argmax = passes.scores(formula).argmax
        state.predictions = argmax.masked_fill(target == ignore_index, -1), target.clone()
    state.losses += 1
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if reduction == "none":
        losses = loss if len(formula.rows.shape) == 1 else loss.view(formula.rows.shape)
        return answer(logits, f"a {name} of each token", losses, dtype, copy=False)
    return logits.answer(loss.to(logits.device, dtype))


def _check_formula(name: str, formula: Formula, target: Tensor) -> None:
    if target.is_floating_point():
        raise NeedsValues("a cross_entropy with class probabilities")
    if formula.axis != min(1, len(formula.rows.shape)) or target.shape != formula.rows.shape:
        raise NeedsValues(f"a {name} that is not over the classes")
    forms = (Form.LOG_PROBS,) if name == "nll_loss" else (Form.LOGITS, Form.LOG_PROBS)
    if formula.form not in forms or formula.gain != 1:
        raise NeedsValues


def _with_options(
    state: CallState, reduction: str, smoothing: float, device: torch.device
) -> dict[str, Any]:
    """Join the caller's arguments with flce's options that change the loss."""
    own = {"reduction": reduction, "label_smoothing": smoothing, "z_loss": 0.0, "divisor": None}
    if not state.inside_forward and reduction == "none":
        return own
    options = state.policy.options
    smoothings = {smoothing, options["label_smoothing"]} - {0}
    if len(smoothings) > 1:
        raise FusionError(
            f"the loss smooths its labels by {smoothing}; leave out flce's label_smoothing"
        )
    divisor = state.divisor if state.inside_forward and reduction == "mean" else None
    if isinstance(divisor, Tensor):  # DataParallel gives it a dimension
        divisor = divisor.reshape(()).to(device)
    changes = {"label_smoothing": sum(smoothings), "z_loss": options["z_loss"], "divisor": divisor}
    return own | changes


def _from_scores(
    passes: Passes,
    formula: Formula,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    divisor: Any,
) -> Tensor:
    """Return `linear_cross_entropy`'s loss, from results that calls can share."""
    if label_smoothing or z_loss:
        scores = passes.scores(formula, target.long(), ignore_index)
        losses = -scores.logprobs
    else:
        losses = passes.losses(formula, target.long(), ignore_index)
    if weight is None and not (label_smoothing or z_loss or reduction == "mean"):
        return losses if reduction == "none" else losses.sum()
    counts = counted = target != ignore_index
    if weight is not None:
        counts = weight[target.long() * counted].where(counted, 0).to(losses.dtype)
        losses = losses * counts
    if label_smoothing:
        uniform = scores.lse - passes.sum_of_logits(formula) / formula.head.classes
        losses = losses.lerp(uniform.where(counted, 0), label_smoothing)
    if z_loss:
        losses = losses + z_loss * scores.lse.where(counted, 0).square()
    if reduction != "none":
        losses = losses.sum()
    if reduction == "mean":
        total = counts.sum() if divisor is None else torch.as_tensor(divisor)
        losses = losses / total.where(total != 0, 1)
    return losses


RULES: dict[str, Rule] = dict.fromkeys(["cross_entropy", "nll_loss"], _cross_entropy)
