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

from flce.backends.stored import scale_stored, stored_dtype
from flce.ops import scheduled, tracing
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
        self.is_float = tuple(field.type in (float, float | None) for field in fields)
        self.tensor_schema = f"{trained}, {constant}"
        names = enumerate(entry.split()[1] for entry in self.tensor_schema.split(","))
        self.head_parameters = [pair for pair in names if pair[1].endswith(("_weight", "_bias"))]
        self.option_schema = ", ".join(f"{_SCHEMA_TYPES[f.type]} {f.name}" for f in fields)

        self.forward_op, self.backward_op = self._define_pair(with_floats=False)
        self.scheduled_forward_op, self.scheduled_backward_op = self._define_pair(with_floats=True)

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

    def flops(self, shapes: Sequence[Any], gradients: Sequence[bool]) -> int:
        """Return the work of one pass's matrix products, as if every token counted."""
        return 0

    def empty_forward(self, tensors: Tensors, options: OptionsT) -> Forward:
        """Return the loss, state and argmax of `forward`, with their shapes and no values."""
        return Forward(tensors[0].new_empty(tensors[0].shape[0], dtype=options.loss_dtype))

    def __call__(self, tensors: Tensors, scale: Tensor | None, options: OptionsT) -> Sequence[Any]:
        """Return the reduced loss, the state and the argmax. `scale` is 1 / the mean's divisor."""
        grad_enabled = torch.is_grad_enabled()
        trained = tensors[: self.trained_count]
        needed = [grad_enabled and x is not None and x.requires_grad for x in trained]
        store = needed if self.stores(needed, options) else [False] * self.trained_count
        tracing.refuse_other_derivatives(self.name, tensors)
        if tracing.is_traced(tensors):
            values, floats = scheduled.take_floats(self.values(options), self.is_float)
            if floats is None:
                return self.forward_op(*tensors, scale, store, *values)[:3]
            return self.scheduled_forward_op(*tensors, scale, store, *values, floats)[:3]
        # The dispatcher costs more than a narrow kernel takes, so plain calls go around it.
        if any(needed):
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
        floats: Tensor | None = None,
    ) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, scale, forward.state, floats)
        # Not through save_for_backward: autograd clones a gradient that something else holds.
        stored = (forward.stored, forward.unit, _dtypes(tensors, store)) if any(store) else None
        # An exported graph keeps the `store` of the inputs that it was traced with.
        if any(needs and not has for needs, has in zip(ctx.needs_input_grad, store, strict=False)):
            stored = None
        ctx.options, ctx.stored = self.backward_options(options), stored

    def backward_options(self, options: OptionsT) -> OptionsT:
        return options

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
        *tensors, scale, state, floats = ctx.saved_tensors
        for at, name in self.head_parameters:  # a sharding wrapper may have freed them since
            if tensors[at] is not None:
                check_whole(name, tensors[at])
        needed = list(ctx.needs_input_grad[: self.trained_count])
        upstream = upstream if scale is None else upstream * scale
        if floats is not None or tracing.is_traced([*tensors, upstream]):
            return self.traced_backward(tensors, ctx.options, state, upstream, needed, floats)
        return self.backward(tensors, ctx.options, state, upstream, _dtypes(tensors, needed))

    def traced_backward(
        self,
        tensors: Tensors,
        options: OptionsT,
        state: Tensor,
        upstream: Tensor,
        needed: list[bool],
        floats: Tensor | None,
    ) -> Tensors:
        arguments = (*tensors, state, upstream, needed, *self.values(options))
        if floats is None:
            found = self.backward_op(*arguments)
        else:
            found = self.scheduled_backward_op(*arguments, floats)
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
            elif tracing.is_traced([gradient, upstream]):  # the compiler reuses the memory
                found.append((gradient.to(upstream.dtype) * upstream).to(dtype))
            else:
                found.append(scale_stored(gradient, upstream, dtype, options))
        return found

    # Operators take only tensors and plain values, and return an empty tensor in place of None.

    def _define_pair(self, with_floats: bool) -> tuple[Any, Any]:
        forward = self._define(
            self.name, "Tensor? scale, bool[] store", 4 + self.trained_count,
            self._forward_kernel, with_floats,
        )  # fmt: skip
        forward.register_fake(self._forward_fake)
        forward.register_autograd(self._op_backward, setup_context=self._op_context)
        backward = self._define(
            f"{self.name}_backward", "Tensor? state, Tensor upstream, bool[] needed",
            self.trained_count, self._backward_kernel, with_floats,
        )  # fmt: skip
        backward.register_fake(self._backward_fake)
        return forward, backward

    def _define(
        self, name: str, arguments: str, outputs: int, kernel: Any, with_floats: bool
    ) -> Any:
        arguments = f"{self.tensor_schema}, {arguments}, {self.option_schema}"
        if with_floats:
            name, arguments = f"{name}_scheduled", f"{arguments}, Tensor floats"
        tracing.FLOP_FORMULAS[name] = self._flop_formula
        return torch.library.custom_op(
            f"flce::{name}", kernel, mutates_args=(),
            schema=f"({arguments}) -> ({', '.join(['Tensor'] * outputs)})",
            # A CUDA graph would replay the floats that it was captured with.
            tags=[torch.Tag.cudagraph_unsafe] if with_floats else None,
        )  # fmt: skip

    def _flop_formula(self, *arguments: Any, out_val: Any = None) -> int:
        tensors, *_, gradients, _ = self.split(arguments)
        return self.flops([None if x is None else x.shape for x in tensors], gradients)

    def split(self, arguments: Sequence[Any], read_floats: bool = False) -> tuple[Any, ...]:
        """Return an operator's tensors, each argument after them, and its options."""
        floats = _floats_among(arguments)
        tensors, own = arguments[: self.tensor_count], arguments[self.tensor_count :]
        own, count = own if floats is None else own[:-1], len(self.option_names)
        values = own[-count:]
        if read_floats and floats is not None:
            values = scheduled.put_floats(values, self.is_float, floats)
        return tensors, *own[:-count], self.options_type(*values)

    def _forward_kernel(self, *arguments: Any) -> Any:
        forward = self.run_forward(*self.split(arguments, read_floats=True))
        stored = forward.stored or [None] * self.trained_count
        return _outputs([*forward[:4], *stored], forward.loss)

    def _forward_fake(self, *arguments: Any) -> Any:
        tensors, scale, store, options = self.split(arguments)
        loss, state, argmax, *_ = self.empty_forward(tensors, options)
        unit = loss.new_empty(()) if any(store) and options.compute_dtype == torch.float16 else None
        stored = _empty_gradients(tensors, _dtypes(tensors, store, options))
        return _outputs([reduce(loss, scale, options), state, argmax, unit, *stored], loss)

    def _backward_kernel(self, *arguments: Any) -> Any:
        tensors, state, upstream, needed, options = self.split(arguments, read_floats=True)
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
        forward = Forward(loss, state, argmax, unit, stored)
        self.save(ctx, tensors, scale, store, options, forward, _floats_among(inputs))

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


def _floats_among(arguments: Sequence[Any]) -> Tensor | None:
    return arguments[-1] if isinstance(arguments[-1], Tensor) else None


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
