"""A loss as a pair of custom operators, and the autograd that joins them.

Forward makes the gradients too when backward will only have to scale them. Otherwise, and on any
backward after the first, backward computes them.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flce.backends.stored import scale_stored, stored_dtype
from flce.ops.reduction import reduce
from flce.ops.sharded_heads import check_whole
from flce.options import BaseOptions

OptionsT = TypeVar("OptionsT", bound=BaseOptions)
Tensors = Sequence[Any]  # each a tensor or None, as the operator's schema says
Dtypes = Sequence[torch.dtype | None]  # of the gradients to make; None is not wanted

_SCHEMA_TYPES: dict[Any, str] = {
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    str: "str",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


class Forward(NamedTuple):
    loss: Tensor  # of each token, until the operator reduces it
    state: Tensor | None = None  # what backward needs besides the inputs
    argmax: Tensor | None = None
    unit: Tensor | None = None  # in float16, what the stored gradients are multiples of
    stored: Tensors = ()


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


class LossOperator(abc.ABC, Generic[OptionsT]):
    """Its tensors are the `trained` ones, then the `constant` ones, which start with the target."""

    # If so, and if it gets a gradient, backward's `upstream` is (N, 1 + the columns of the state).
    differentiable_state = False

    def __init__(self, name: str, options_type: type[OptionsT], trained: str, constant: str):
        self.name, self.options_type = name, options_type
        self.trained_count = trained.count("Tensor")
        self.tensor_count = self.trained_count + constant.count("Tensor")
        fields = dataclasses.fields(options_type)
        self.option_names = tuple(field.name for field in fields)
        self.tensor_schema = f"{trained}, {constant}"
        names = enumerate(entry.split()[1] for entry in self.tensor_schema.split(","))
        self.head_parameters = [pair for pair in names if pair[1].endswith(("_weight", "_bias"))]
        self.option_schema = ", ".join(f"{_SCHEMA_TYPES[f.type]} {f.name}" for f in fields)

        self.forward_op = self._define(
            name, "Tensor? scale, bool[] store", 4 + self.trained_count, self._forward_kernel
        )
        self.forward_op.register_fake(self._forward_fake)
        self.forward_op.register_autograd(self._op_backward, setup_context=self._op_context)
        self.backward_op = self._define(
            f"{name}_backward",
            "Tensor? state, Tensor upstream, bool[] needed",
            self.trained_count,
            self._backward_kernel,
        )
        self.backward_op.register_fake(self._backward_fake)

    @abc.abstractmethod
    def stores(self, needed: list[bool], options: OptionsT) -> bool:
        """Return whether forward should make the needed gradients."""

    @abc.abstractmethod
    def forward(
        self, tensors: Tensors, options: OptionsT, upstream: Tensor | None, wanted: Dtypes
    ) -> Forward:
        """With a scalar `upstream`, also make the wanted gradients of the summed loss."""

    @abc.abstractmethod
    def backward(
        self, tensors: Tensors, options: OptionsT, state: Tensor, upstream: Tensor, wanted: Dtypes
    ) -> Tensors:
        """Make the wanted gradients. `upstream` is a scalar, or has one value a token."""

    def empty_forward(self, tensors: Tensors, options: OptionsT) -> Forward:
        """Return the loss, state and argmax of `forward`, with their shapes and no values."""
        return Forward(tensors[0].new_empty(tensors[0].shape[0], dtype=options.loss_dtype))

    def __call__(self, tensors: Tensors, scale: Tensor | None, options: OptionsT) -> Sequence[Any]:
        """Return the reduced loss, the state and the argmax. `scale` is 1 / the mean's divisor."""
        grad_enabled = torch.is_grad_enabled()
        trained = tensors[: self.trained_count]
        needed = [grad_enabled and x is not None and x.requires_grad for x in trained]
        store = needed if self.stores(needed, options) else [False] * self.trained_count
        if _traced(tensors):
            return self.forward_op(*tensors, scale, store, *self.values(options))[:3]
        # The dispatcher costs more than a narrow kernel takes, so plain calls go around it.
        if any(needed) or forward_ad._current_level >= 0:  # autograd must refuse forward mode
            return _Direct.apply(*tensors, (self, scale, store, options))
        with torch.no_grad():
            return self.run_forward(tensors, scale, store, options)[:3]

    def values(self, options: OptionsT) -> list[Any]:
        return [getattr(options, name) for name in self.option_names]

    def run_forward(
        self, tensors: Tensors, scale: Tensor | None, store: Sequence[bool], options: OptionsT
    ) -> Forward:
        upstream, wanted = None, _dtypes(tensors, store, options)
        if any(store):
            upstream = tensors[0].new_ones((), dtype=options.loss_dtype) if scale is None else scale
        forward = self.forward(tensors, options, upstream, wanted)
        return Forward(reduce(forward.loss, scale, options), *forward[1:])

    def save(
        self,
        ctx: Any,
        tensors: Tensors,
        scale: Tensor | None,
        store: Sequence[bool],
        options: OptionsT,
        forward: Forward,
    ) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, scale, forward.state)
        # Not through save_for_backward: autograd clones a gradient that something else holds.
        stored = (forward.stored, forward.unit, _dtypes(tensors, store)) if any(store) else None
        ctx.options, ctx.stored = options, stored

    def gradients(
        self, ctx: Any, upstream: Tensor | None, of_state: Tensor | None, count: int
    ) -> tuple[Any, ...]:
        # `once_differentiable` would stay silent when the upstream gradient is a constant.
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"flce.{self.name} does not support double backward, got create_graph=True"
            )
        found: Tensors = ()
        if self.differentiable_state and of_state is not None:
            of_loss = torch.zeros_like(of_state[:, 0]) if upstream is None else upstream
            upstream, ctx.stored = torch.cat([of_loss[:, None], of_state], 1), None
        if upstream is not None:
            found = (self._compute if ctx.stored is None else self._scale_stored)(ctx, upstream)
        return (*found, *[None] * (count - len(found)))

    def _compute(self, ctx: Any, upstream: Tensor) -> Tensors:
        *tensors, scale, state = ctx.saved_tensors
        for at, name in self.head_parameters:  # a sharding wrapper may have freed them since
            if tensors[at] is not None:
                check_whole(name, tensors[at])
        needed = list(ctx.needs_input_grad[: self.trained_count])
        upstream = upstream if scale is None else upstream * scale
        if _traced([*tensors, upstream]):
            return self.traced_backward(tensors, ctx.options, state, upstream, needed)
        return self.backward(tensors, ctx.options, state, upstream, _dtypes(tensors, needed))

    def traced_backward(
        self,
        tensors: Tensors,
        options: OptionsT,
        state: Tensor,
        upstream: Tensor,
        needed: list[bool],
    ) -> Tensors:
        found = self.backward_op(*tensors, state, upstream, needed, *self.values(options))
        found = (found,) if isinstance(found, Tensor) else found
        return [x if wanted else None for x, wanted in zip(found, needed, strict=True)]

    def _scale_stored(self, ctx: Any, upstream: Tensor) -> Tensors:
        options, (stored, unit, dtypes), ctx.stored = ctx.options, ctx.stored, None
        if options.reduction == "none":
            counted = ctx.saved_tensors[self.trained_count] != options.ignore_index
            upstream = upstream.where(counted, 0)[:, None]
        if options.compute_dtype == torch.float16:
            upstream = upstream * unit
        found: list[Tensor | None] = []
        for gradient, dtype in zip(stored, dtypes, strict=True):
            if dtype is None:
                found.append(None)
            elif _traced([gradient, upstream]):  # the compiler reuses the stored memory by itself
                found.append((gradient.to(upstream.dtype) * upstream).to(dtype))
            else:
                found.append(scale_stored(gradient, upstream, dtype, options))
        return found

    # Operators take only tensors and plain values, and return an empty tensor in place of None.

    def _define(self, name: str, arguments: str, outputs: int, kernel: Any) -> Any:
        returns = ", ".join(["Tensor"] * outputs)
        schema = f"({self.tensor_schema}, {arguments}, {self.option_schema}) -> ({returns})"
        return torch.library.custom_op(f"flce::{name}", kernel, mutates_args=(), schema=schema)

    def split(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Return an operator's tensors, each argument after them, and its options."""
        tensors, own = arguments[: self.tensor_count], arguments[self.tensor_count :]
        count = len(self.option_names)
        return tensors, *own[:-count], self.options_type(*own[-count:])

    def _forward_kernel(self, *arguments: Any) -> Any:
        forward = self.run_forward(*self.split(arguments))
        stored = forward.stored or [None] * self.trained_count
        return _outputs([*forward[:4], *stored], forward.loss)

    def _forward_fake(self, *arguments: Any) -> Any:
        tensors, scale, store, options = self.split(arguments)
        loss, state, argmax, *_ = self.empty_forward(tensors, options)
        unit = loss.new_empty(()) if any(store) and options.compute_dtype == torch.float16 else None
        stored = _empty_gradients(tensors, _dtypes(tensors, store, options))
        return _outputs([reduce(loss, scale, options), state, argmax, unit, *stored], loss)

    def _backward_kernel(self, *arguments: Any) -> Any:
        tensors, state, upstream, needed, options = self.split(arguments)
        found = self.backward(tensors, options, state, upstream, _dtypes(tensors, needed))
        return _outputs(found, upstream)

    def _backward_fake(self, *arguments: Any) -> Any:
        tensors, _, upstream, needed, _ = self.split(arguments)
        return _outputs(_empty_gradients(tensors, _dtypes(tensors, needed)), upstream)

    def _op_context(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        loss, state, argmax, unit, *stored = output
        tensors, scale, store, options = self.split(inputs)
        ctx.mark_non_differentiable(*output[2 if self.differentiable_state else 1 :])
        ctx.argument_count = len(inputs)
        self.save(ctx, tensors, scale, store, options, Forward(loss, state, argmax, unit, stored))

    def _op_backward(self, ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        return self.gradients(ctx, upstream[0], upstream[1], ctx.argument_count)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        *tensors, (ctx.operator, *call) = arguments
        forward = ctx.operator.run_forward(tensors, *call)
        ctx.operator.save(ctx, tensors, *call, forward)
        if forward.state is not None and not ctx.operator.differentiable_state:
            ctx.mark_non_differentiable(forward.state)
        return forward[:3]

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        return ctx.operator.gradients(ctx, upstream[0], upstream[1], ctx.operator.tensor_count + 1)


def _traced(tensors: Tensors) -> bool:
    """Return whether something must see an operator: a compiler, a mode or a tensor subclass."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or tensors[0].is_meta
    )


def _dtypes(
    tensors: Tensors, chosen: Sequence[bool], stored_under: BaseOptions | None = None
) -> Dtypes:
    dtypes = [x.dtype if wanted else None for x, wanted in zip(tensors, chosen, strict=False)]
    if stored_under is None:
        return dtypes
    return [dtype and stored_dtype(dtype, stored_under) for dtype in dtypes]


def _empty_gradients(tensors: Tensors, dtypes: Dtypes) -> Tensors:
    return [
        None if dtype is None else tensor.new_empty(tensor.shape, dtype=dtype)
        for tensor, dtype in zip(tensors, dtypes, strict=False)
    ]


def _outputs(tensors: Tensors, like: Tensor) -> Any:
    outputs = tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)
    return outputs if len(outputs) > 1 else outputs[0]
