"""Rules for the operations whose result is a few numbers a token."""

from typing import Any

import torch
from torch import Tensor

from flce.lazy.errors import FusionError, NeedsValues
from flce.lazy.formula import Form, Formula
from flce.lazy.logits import LazyLogits
from flce.lazy.rules import Rule, check_along_classes, dimension, logits_first
from flce.ops.checks import is_integer, plain
from flce.ops.limits import MOST_INDICES, MOST_TOP_K
from flce.ops.linear_logprobs import TokenScores

_MOST_IDS = 1024  # a token; beyond it, a pass for each gradient is no longer cheap
_MONOTONIC = (Form.LOGITS, Form.LOG_PROBS, Form.PROBS)


def answer(
    logits: LazyLogits, name: str, value: Tensor, dtype: torch.dtype, copy: bool = True
) -> Tensor:
    """Return a result that is no mean or sum cross-entropy. The caller may change it in place."""
    state, value = logits.state, value.to(logits.device, dtype, copy=copy)
    if value.requires_grad and state.policy.loss_options and not state.inside_forward:
        message = state.policy.dropped(f"{name} is differentiated outside the model's forward")

        def refuse(_: Any = None) -> None:
            raise FusionError(message)

        # These are mostly called for their indices, so they fail only if their values are trained.
        value.register_hook(refuse) if name in ("max", "topk") else refuse()
    return logits.answer(value)


def _at(logits: LazyLogits, formula: Formula, ids: Tensor) -> Tensor:
    if formula.form not in _MONOTONIC or not 0 < ids.shape[1] <= _MOST_IDS:
        raise NeedsValues
    scores = logits.state.passes.scores(formula, ids.to(formula.head.device, torch.long, copy=True))
    return _values(formula, scores)


def _values(formula: Formula, scores: TokenScores) -> Tensor:
    if formula.form is Form.LOGITS:
        return scores.logprobs + scores.lse[:, None]
    values = scores.logprobs if formula.form is Form.LOG_PROBS else scores.logprobs.exp()
    return values if formula.gain == 1 else values * formula.gain


def values_at(logits: LazyLogits, formula: Formula, ids: Tensor) -> Tensor:
    """Return the values of `formula` for the classes `ids`, which have the shape (tokens, K)."""
    return answer(logits, "gather", _at(logits, formula, ids), logits.dtype)


@logits_first
def _gather(_: Any, logits: LazyLogits, dim: int, index: Tensor) -> Tensor:
    check_along_classes(logits, dim)
    formula = logits.read()
    if index.ndim != logits.ndim or index.dtype not in (torch.int32, torch.int64):
        raise NeedsValues
    ids = index.movedim(formula.axis, -1)
    rows = formula.rows.changed(lambda rows: rows[tuple(map(slice, ids.shape[:-1]))])
    if rows.shape != ids.shape[:-1]:
        raise NeedsValues
    flat = ids.reshape(rows.count, ids.shape[-1])
    values = _at(logits, formula._replace(rows=rows), flat).view(ids.shape)
    return answer(logits, "gather", values.movedim(-1, formula.axis).contiguous(), logits.dtype)


@logits_first
def _take_along_dim(function: Any, logits: LazyLogits, indices: Tensor, dim: Any = None) -> Tensor:
    check_along_classes(logits, dim)
    shape, axis = list(logits.shape), logits.formula.axis
    if indices.ndim != logits.ndim:
        raise NeedsValues
    shape[axis] = indices.shape[axis]
    if torch.broadcast_shapes(indices.shape, shape) != tuple(shape):
        raise NeedsValues
    return _gather(function, logits, dim, (indices % logits.shape[axis]).expand(shape))


def _sum(logits: LazyLogits, formula: Formula) -> Tensor:
    passes, form = logits.state.passes, formula.form
    if form is Form.LOGITS:
        return passes.sum_of_logits(formula)
    has_entropy = form in (Form.PROBS_TIMES_LOG_PROBS, Form.PROBS_TIMES_LOGITS)
    scores = passes.scores(formula, entropy=has_entropy)
    if form is Form.LOG_PROBS:
        total = passes.sum_of_logits(formula) - formula.head.classes * scores.lse
    elif form is Form.PROBS:
        total = 1 + 0 * scores.lse  # it keeps the graph, and any NaN
    else:
        total = scores.lse - scores.entropy if form is Form.PROBS_TIMES_LOGITS else -scores.entropy
    return total * formula.gain


def _mean(logits: LazyLogits, formula: Formula) -> Tensor:
    return _sum(logits, formula) / formula.head.classes


def _logsumexp(logits: LazyLogits, formula: Formula) -> Tensor:
    if formula.form not in (Form.LOGITS, Form.LOG_PROBS) or formula.gain != 1:
        raise NeedsValues
    lse = logits.state.passes.scores(formula).lse
    return lse if formula.form is Form.LOGITS else 0 * lse


def _check_ordered_like_logits(formula: Formula) -> None:
    if formula.form not in _MONOTONIC or formula.gain <= 0:
        raise NeedsValues


def _argmax(logits: LazyLogits, formula: Formula) -> Tensor:
    _check_ordered_like_logits(formula)
    with torch.no_grad():
        return logits.state.passes.scores(formula).argmax


def _largest(logits: LazyLogits, formula: Formula) -> Tensor:
    return _at(logits, formula, _argmax(logits, formula)[:, None])


def _reducing(over_classes: Any) -> Rule:
    """Reduce the classes to one. PyTorch's own function then sees to the other dimensions."""

    @logits_first
    def rule(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> Tensor:
        dim, formula = kwargs.get("dim", [*args, None][0]), logits.read()
        dims = dim if isinstance(dim, tuple | list) else [] if dim is None else [dim]
        if dims and formula.axis not in [dimension(logits, each) for each in dims]:
            raise NeedsValues(f"{function.__name__} over tokens alone")
        one = torch.empty((1,) * logits.ndim, dtype=logits.dtype, device=logits.device)
        dtype = function(one, *args, **kwargs).dtype  # autocast may widen it
        values = _shaped(formula, over_classes(logits, formula))
        return answer(logits, function.__name__, function(values, *args, **kwargs), dtype)

    return rule


def _shaped(formula: Formula, values: Tensor, keepdim: bool = True) -> Tensor:
    values = values.view(formula.rows.shape)
    return values.unsqueeze(formula.axis) if keepdim else values


@logits_first
def _argmax_rule(_: Any, logits: LazyLogits, dim: Any = None, keepdim: bool = False) -> Tensor:
    formula = logits.formula.detach()
    check_along_classes(logits, 0 if dim is None and logits.ndim == 1 else dim)
    return answer(logits, "argmax", _shaped(formula, _argmax(logits, formula), keepdim), torch.long)


_amax = _reducing(_largest)


@logits_first
def _max(function: Any, logits: LazyLogits, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _amax(function, logits)
    indices, formula = _argmax_rule(function, logits, dim, keepdim), logits.read()
    values = _shaped(formula, _largest(logits, formula), keepdim)
    return torch.return_types.max((answer(logits, "max", values, logits.dtype), indices))


@logits_first
def _topk(
    _: Any, logits: LazyLogits, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """The result is always sorted, which `sorted=False` allows."""
    check_along_classes(logits, dim)
    formula = logits.read()
    _check_ordered_like_logits(formula)
    if not largest:
        raise NeedsValues("topk with largest=False")
    if formula.head.shards is not None:
        raise NeedsValues("topk of a sharded head's classes")
    most = min(MOST_TOP_K, formula.head.classes, MOST_INDICES // max(formula.rows.count, 1))
    if not (is_integer(k := plain(k)) and 0 < k <= most):
        raise NeedsValues(f"topk with k={k}")
    scores, ids = logits.state.passes.top(formula, k)
    values, indices = (
        x.view(*formula.rows.shape, k).movedim(-1, formula.axis).contiguous()
        for x in (_values(formula, scores), ids)
    )
    return torch.return_types.topk(
        (answer(logits, "topk", values, logits.dtype), answer(logits, "topk", indices, torch.long))
    )


def logprobs_and_entropy(logits: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return both from one pass, in float32 or wider. The logits may have become real ones."""
    is_lazy = isinstance(logits, LazyLogits) and not logits.has_foreign_node
    if not (is_lazy and logits.formula.form is Form.LOGITS and logits.formula.axis == target.ndim):
        logprobs = logits.float().log_softmax(-1)
        return logprobs.gather(-1, target[..., None])[..., 0], -(logprobs.exp() * logprobs).sum(-1)
    formula = logits.read()
    ids = target.reshape(-1, 1).to(formula.head.device, torch.long, copy=True)
    scores = logits.state.passes.scores(formula, ids, entropy=True)
    logprobs, entropy = (x.view(target.shape) for x in (scores.logprobs, scores.entropy))
    return (
        answer(logits, "a log-probability", logprobs, logprobs.dtype),
        answer(logits, "an entropy", entropy, entropy.dtype),
    )


RULES: dict[str, Rule] = {
    "gather": _gather,
    "take_along_dim": _take_along_dim,
    "sum": _reducing(_sum),
    "mean": _reducing(_mean),
    "logsumexp": _reducing(_logsumexp),
    "amax": _amax,
    "max": _max,
    "argmax": _argmax_rule,
    "topk": _topk,
}
