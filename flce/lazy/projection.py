"""Return lazy logits in place of `F.linear`'s result."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from flce import _compat
from flce.lazy.errors import NeedsValues
from flce.lazy.formula import Formula
from flce.lazy.gradient import Start
from flce.lazy.guard import Guard, checksum
from flce.lazy.head import Head, LinearTerm, Shards
from flce.lazy.logits import LazyLogits
from flce.lazy.rows import Rows
from flce.lazy.state import CallState
from flce.ops.checks import FLOATS, dtype_under_autocast
from flce.ops.sharded_heads import is_dtensor


class _Parameters(NamedTuple):
    """The weight and the bias as one call of the head has found them."""

    given: tuple[Tensor, Tensor | None]  # so that no other tensors get their ids
    guard: Guard | None  # of the given weight
    term: LinearTerm


def obstacle(name: str, operand: Tensor) -> str | None:
    """Say why `F.linear` of this operand may not be the plain product, if it may not."""
    kind = type(operand)
    has_own_operations = any(
        base not in nn.Parameter.__mro__
        and {"__torch_function__", "__torch_dispatch__"} & set(vars(base))
        for base in kind.__mro__
    )
    if has_own_operations and not is_dtensor(operand):
        return f"its {name} is a {kind.__name__}, which may have an F.linear of its own"
    if operand.dtype not in FLOATS or operand.layout != torch.strided or operand.is_nested:
        return f"its {name} is quantized, sparse or nested"
    return None


def project(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: CallState,
    copy_weight: bool,
    shards: Shards | None = None,
) -> LazyLogits:
    """Return `F.linear` of the operands as they are now, whatever happens to them later."""
    if _compat.in_functorch_transform() or _compat.in_forward_mode() or torch.jit.is_tracing():
        raise NeedsValues("it runs under torch.func, forward mode or torch.jit.trace")
    operands = {"input": input, "weight": weight, "bias": bias}
    for name, operand in operands.items():
        if operand is not None and (cause := obstacle(name, operand)):
            raise NeedsValues(cause)
    dtype = dtype_under_autocast(input)
    fits = weight.ndim == 2 and input.shape[-1:] == weight.shape[1:] and weight.numel() > 0
    if not fits or dtype != dtype_under_autocast(weight) or input.device != weight.device:
        raise NeedsValues("its input does not fit its weight")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise NeedsValues("its bias is no vector over the classes")
    # A head that trains may not have its input changed before backward, so a check is enough.
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    hidden = input.to(dtype, copy=not is_trained).reshape(-1, input.shape[-1]).contiguous()
    guard = Guard("input", hidden, state.waiting) if _compat.is_view_of(hidden, input) else None
    trains_bias = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    key = id(weight), id(bias), dtype, is_trained, trains_bias, _compat.checkpoint_phase()
    earlier = state.parameters.get(key)
    if earlier is not None and _are_unchanged(earlier, weight, bias):
        (hidden,) = _started(state, hidden)
        term = earlier.term._replace(hidden=hidden, hidden_guard=guard)
    else:
        copied = weight.to(dtype, copy=copy_weight)
        own_bias = None if bias is None else bias.to(dtype_under_autocast(bias), copy=True)
        # A copy needs a guard only to compare further calls with, so a first call goes without.
        needs_guard = copied is weight or earlier is not None
        weight_guard = Guard("weight", weight, state.waiting) if needs_guard else None
        hidden, own_weight, own_bias = _started(state, hidden, copied, own_bias)
        term = LinearTerm(hidden, own_weight, own_bias, hidden_guard=guard)
        term = term._replace(weight_guard=weight_guard if copied is weight else None)
        state.parameters[key] = _Parameters((weight, bias), weight_guard, term)
    state.passes.note_call(term)
    formula = Formula(
        Head((term,), shards=shards), Rows.first(input.shape[:-1], input.device), input.ndim - 1
    )
    meta = torch.empty(formula.shape, dtype=dtype, device="meta")
    return LazyLogits.of(formula, state, meta, input.device).linked()


def _started(state: CallState, *operands: Tensor | None) -> list:
    """Return aliases, because ZeRO-3 swaps out a parameter's data when the head returns."""
    trained = [x for x in operands if x is not None and x.requires_grad]
    started = iter(Start.apply(state.waiting, *trained) if trained else ())
    return [x if x is None else next(started) if x.requires_grad else x.detach() for x in operands]


def _are_unchanged(earlier: _Parameters, weight: Tensor, bias: Tensor | None) -> bool:
    """Where the host cannot know without waiting, assume so, and let the device check."""
    guard, own_bias = earlier.guard, earlier.term.bias
    if guard is None or not guard.has_same_version():
        return False
    same = (checksum(weight) == guard.checksum).all()
    if bias is not None and own_bias is not None:
        same &= bias.detach().to(own_bias.dtype).isclose(own_bias, 0, 0, equal_nan=True).all()
    if same.is_cpu:
        return bool(same)
    guard.require(same)
    return True
