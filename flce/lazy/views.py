"""Rules for the operations that move, select or cast lazy logits."""

import math
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.lazy import indexing, questions
from flce.lazy.errors import NeedsValues
from flce.lazy.formula import Form, Formula
from flce.lazy.logits import LazyLogits, dense_like, linked_together
from flce.lazy.rows import Rows
from flce.lazy.rules import Rule, dimension, logits_first


@logits_first
def _cast(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    if kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format:
        raise NeedsValues("a memory format")
    empty = torch.empty((0,) * logits.ndim, dtype=logits.dtype, device=logits.device)
    probe = function(empty, *args, **kwargs)
    if probe is empty or not isinstance(probe, Tensor):  # `type()` returns a name
        return logits if probe is empty else probe  # type: ignore[return-value]
    if not probe.is_floating_point() or probe.itemsize < 2:
        raise NeedsValues(f"a cast to {probe.dtype}")
    if (probe.dtype, probe.device) == (logits.dtype, logits.device) and not torch.is_grad_enabled():
        return logits.alias(copy=True)
    meta = dense_like(logits.meta, probe.dtype)
    return LazyLogits.of(logits.read(), logits.state, meta, probe.device).linked(logits)


@logits_first
def _detach(_: Any, logits: LazyLogits) -> LazyLogits:
    return logits.alias()


@logits_first
def _reshape(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    meta = function(logits.meta, *args, **kwargs)
    if meta is logits.meta:
        return logits
    shape, old, axis = meta.shape, logits.shape, logits.formula.axis
    is_view = _compat.is_view_of(meta, logits.meta)
    if (shape, meta.dtype) == (old, logits.dtype) and is_view and not torch.is_grad_enabled():
        return logits.alias()
    axes = [at for at in range(len(shape)) if _around(shape, at) == _around(old, axis)]
    if not axes or meta.dtype != logits.dtype:
        raise NeedsValues(f"a reshape of {tuple(old)} to {tuple(shape)}")
    tokens = (*shape[: axes[-1]], 1, *shape[axes[-1] + 1 :])
    formula = logits.read().on_rows(lambda rows: rows.reshape(tokens), axes[-1])
    return logits.view_with(formula, meta, (lambda real: real.view(shape)) if is_view else None)


def _around(shape: torch.Size, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@logits_first
def _permute(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    def step(tensor: Tensor) -> Tensor:
        return function(tensor, *args, **kwargs)

    marked = [1 + (at == logits.formula.axis) for at in range(logits.ndim)]
    axis = step(torch.empty(marked, device="meta")).shape.index(2)
    return logits.view_with(logits.read().on_rows(step, axis), step(logits.meta), step)


@logits_first
def _split(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    def split(tensor: Tensor) -> Any:
        return function(tensor, *args, **kwargs)

    drops = function.__name__ == "unbind"
    dim = dimension(logits, kwargs.get("dim", [*args[1 - drops :], 0][0]))
    formula, metas = logits.read(), split(logits.meta)
    if dim == formula.axis:
        raise NeedsValues(f"{function.__name__} along the classes")
    axis = formula.axis - (drops and dim < formula.axis)
    rows = formula.rows.changed(lambda rows: rows.unsqueeze(formula.axis))
    pieces = []
    parts = zip(metas, split(rows.host), split(rows.ids), strict=True)
    for at, (meta, host, ids) in enumerate(parts):
        own_rows = Rows(host.squeeze(axis), ids.squeeze(axis), rows.arange)
        piece = formula._replace(rows=own_rows, axis=axis, is_piece=len(metas) > 1)
        step: Any = lambda real, at=at: split(real)[at]  # noqa: E731
        pieces.append(LazyLogits.of(piece, logits.state, meta, logits.device, (logits, step)))
    return linked_together(pieces, logits)


@logits_first
def _narrow(_: Any, logits: LazyLogits, dim: int, start: int, length: int) -> Any:
    logits.meta.narrow(dim, start, length)  # raises for a bad range
    start = int(start) + (logits.shape[dim] if start < 0 else 0)
    return _along(logits, dim, slice(start, start + length))


@logits_first
def _select(_: Any, logits: LazyLogits, dim: int, index: int) -> Any:
    return _along(logits, dim, index)


@logits_first
def _index_select(_: Any, logits: LazyLogits, dim: int, index: Tensor) -> Any:
    if index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        raise NeedsValues
    return _along(logits, dim, index)


def _along(logits: LazyLogits, dim: int, part: Any) -> Any:
    return _index(None, logits, (*[slice(None)] * dimension(logits, dim), part))


@logits_first
def _index(_: Any, logits: LazyLogits, index: Any) -> Any:
    formula = logits.read()
    parts, classes, axis = indexing.split_index(index, logits.shape, formula.axis)
    if isinstance(classes, Tensor):
        return _index_classes(logits, parts, classes)
    formula = _with_rows(formula, parts)
    formula = formula._replace(axis=len(formula.rows.shape) if axis is None else axis)
    if len(range(total := formula.head.classes)[classes]) != total:
        if formula.form is not Form.LOGITS or classes.step not in (None, 1):
            raise NeedsValues(f"the class index {classes!r}")
        formula = formula._replace(head=formula.head.on_classes(classes))  # it may be padding
        if formula.head.classes == 0:
            raise NeedsValues(f"the class index {classes!r}")
    if indexing.makes_a_copy(parts):
        meta = torch.empty(formula.shape, dtype=logits.dtype, device="meta")
        return logits.view_with(formula, meta, None)
    return logits.view_with(formula, logits.meta[index], lambda real: real[index])


def _with_rows(formula: Formula, parts: list[Any]) -> Formula:
    """Index the tokens. A mask waits for its device in any case, but other indices must not."""
    device, tensors = formula.head.device, [x for x in parts if isinstance(x, Tensor)]
    ids = formula.rows.ids[tuple(indexing.moved(part, device) for part in parts)]
    if all(x.is_cpu or x.dtype == torch.bool for x in tensors):
        host = formula.rows.host[tuple(indexing.moved(part, "cpu") for part in parts)]
        if not tensors or len(host.unique()) == host.numel():
            return formula._replace(rows=Rows(host, ids))
    head = formula.head.on_tokens(lambda hidden: hidden[ids.flatten()])
    return formula._replace(head=head, rows=Rows.first(ids.shape, device), is_piece=False)


def _index_classes(logits: LazyLogits, parts: list[Any], classes: Tensor) -> Tensor:
    """Serve `logits[..., ids]` and `logits[rows, targets]`, which are gathers."""
    formula, tensors = logits.read(), [x for x in parts if isinstance(x, Tensor)]
    classes = classes.to(formula.head.device)
    classes = classes.where(classes >= 0, classes + formula.head.classes)
    if all(x is ... or isinstance(x, slice) for x in parts):
        formula = _with_rows(formula, parts)
        ids = classes.flatten().expand(formula.rows.count, -1)
        shape = (*formula.rows.shape, *classes.shape)
    elif len(tensors) == len(parts) and all(x.dtype in (torch.int32, torch.int64) for x in tensors):
        shape = torch.broadcast_shapes(classes.shape, *[x.shape for x in tensors])
        formula = _with_rows(formula, [x.expand(shape) for x in tensors])
        ids = classes.expand(shape).reshape(-1, 1)
    else:
        raise NeedsValues("an index of the classes")
    return questions.values_at(logits, formula, ids).view(shape)


def _concatenate(function: Any, tensors: Any = (), dim: Any = 0, **others: Any) -> LazyLogits:
    if others or not all(isinstance(x, LazyLogits) for x in tensors):
        raise NeedsValues
    meta, formulas = function([x.meta for x in tensors], dim), [x.read().compact() for x in tensors]
    first, stacks = formulas[0], function.__name__ == "stack"
    dim, axis = dim % meta.ndim, first.axis
    if dim == axis and not stacks:
        raise NeedsValues(f"{function.__name__} along the classes")
    kinds = {(x.axis, x.form, x.gain, x.head.graph_key(with_hidden=False)) for x in formulas}
    if len(kinds) > 1 or any(x.state is not tensors[0].state for x in tensors):
        raise NeedsValues(f"{function.__name__} of different heads")
    terms, start, parts = [], 0, []
    for alike in zip(*[x.head.terms for x in formulas], strict=True):
        terms.append(alike[0].with_hidden(torch.cat([term.checked_hidden() for term in alike])))
    for formula in formulas:
        parts.append([(x + start).unsqueeze(axis) for x in (formula.rows.host, formula.rows.ids)])
        start += formula.head.tokens
    axis += stacks and dim <= axis
    rows = Rows(*[function(list(each), dim).squeeze(axis) for each in zip(*parts, strict=True)])
    formula = Formula(first.head._replace(terms=tuple(terms)), rows, axis, first.form, first.gain)
    return LazyLogits.of(formula, tensors[0].state, meta, tensors[0].device).linked(*tensors)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["to", "type", "type_as", "clone", "cpu", "cuda"], _cast),
    **dict.fromkeys(["float", "double", "half", "bfloat16"], _cast),
    **dict.fromkeys(["view", "view_as", "reshape", "reshape_as", "contiguous"], _reshape),
    **dict.fromkeys(["flatten", "unflatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["transpose", "swapaxes", "swapdims", "permute", "movedim"], _permute),
    **dict.fromkeys(["moveaxis", "t", "T", "mT"], _permute),
    **dict.fromkeys(["split", "split_with_sizes", "tensor_split", "chunk", "unbind"], _split),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], _concatenate),
    **dict.fromkeys(["detach", "data"], _detach),
    "narrow": _narrow,
    "select": _select,
    "index_select": _index_select,
    "__getitem__": _index,
}
