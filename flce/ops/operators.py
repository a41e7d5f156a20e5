"""A pass as a custom operator, which only a compiler, a mode or a tensor subclass ever enters."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flce.operands import Operands, Results, Wanted, result_shapes
from flce.ops import limits, scheduled, tracing
from flce.ops.run import run_pass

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
_FREE = {"max_counted": "SymInt?"}  # a new value compiles no new graph
_ABSENT = torch.uint8  # an operator cannot return None, so it returns an empty tensor of this dtype
_OPERANDS = len(Operands._fields)


class Operator:
    """`run_pass(operands, wanted, options)`, forward or backward, for something that watches.

    `autograd` is the loss's autograd Function. Its `save` and `backward` serve the operator too.
    """

    def __init__(
        self, name: str, options_type: Any, autograd: Any, overwrites_input: bool = False
    ) -> None:
        self.options_type, self.autograd = options_type, autograd
        self.overwrites_input = overwrites_input
        fields = dataclasses.fields(options_type)
        self.option_names = tuple(field.name for field in fields)
        self.is_float = tuple(field.type in (float, float | None) for field in fields)
        tensors = ["Tensor(a!) input" if overwrites_input else "Tensor input"]
        tensors += [f"Tensor? {operand}" for operand in Operands._fields[1:]]
        options = [f"{_FREE.get(x.name) or _SCHEMA_TYPES[x.type]} {x.name}" for x in fields]
        returns = [] if overwrites_input else ["Tensor"] * len(Results._fields)
        schema = f"({', '.join([*tensors, 'bool[] wanted', *options])}) -> ({', '.join(returns)})"
        self.op = self._define(name, schema, [])
        # A CUDA graph would replay the floats that it was captured with, and cannot read a count.
        self.scheduled_op = self._define(f"{name}_scheduled", schema, [torch.Tag.cudagraph_unsafe])

    def __call__(self, operands: Operands, wanted: Wanted, options: Any) -> Results:
        values = [getattr(options, name) for name in self.option_names]
        if operands.floats is None:
            values, floats = scheduled.take_floats(values, self.is_float)
            operands = operands._replace(floats=floats)
        is_fixed = operands.floats is None and options.counting != "read"
        op = self.op if is_fixed else self.scheduled_op
        return _results(op(*operands, list(wanted), *values) or ())

    def _define(self, name: str, schema: str, tags: list[torch.Tag]) -> Any:
        mutated = ["input"] if self.overwrites_input else []
        op = torch.library.custom_op(
            f"flce::{name}", self._kernel, mutates_args=mutated, schema=schema, tags=tags
        )
        if not self.overwrites_input:
            op.register_fake(self._fake)
            op.register_autograd(self._backward, setup_context=self._save)
            tracing.FLOP_FORMULAS[name] = _flops
        return op

    def _split(self, arguments: Sequence[Any]) -> tuple[Operands, Wanted, Any]:
        wanted, *values = arguments[_OPERANDS:]
        return Operands(*arguments[:_OPERANDS]), tuple(wanted), self.options_type(*values)

    def _kernel(self, *arguments: Any) -> Any:
        operands, wanted, options = self._split(arguments)
        if operands.floats is not None:
            values = scheduled.put_floats(
                arguments[_OPERANDS + 1 :], self.is_float, operands.floats
            )
            operands, options = operands._replace(floats=None), self.options_type(*values)
        limits.check_traced(operands, options)
        results = run_pass(operands, wanted, dataclasses.replace(options, traced=True))
        if not self.overwrites_input:
            return _outputs(results, operands.input)
        assert results.grad_input is not None
        if results.grad_input.data_ptr() != operands.input.data_ptr():  # its layout was copied
            operands.input.copy_(results.grad_input)
        return None

    def _fake(self, *arguments: Any) -> tuple[Tensor, ...]:
        operands, wanted, options = self._split(arguments)
        input, shapes = operands.input, result_shapes(operands, wanted, options)
        made = (x and input.new_empty(x.whole(input.shape[:-1]), dtype=x.dtype) for x in shapes)
        return _outputs(Results._make(made), input)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        operands, _, options = self._split(inputs)
        ctx.argument_count = len(inputs)
        self.autograd.save(ctx, operands, _results(output), options)

    def _backward(self, ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        gradients = self.autograd.backward(ctx, *grad_outputs)[:3]
        return (*gradients, *[None] * (ctx.argument_count - 3))


def _outputs(results: Results, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0, dtype=_ABSENT) if x is None else x for x in results)


def _results(outputs: Sequence[Tensor]) -> Results:
    return Results(*[None if x.dtype == _ABSENT else x for x in outputs])


def _flops(*arguments: Any, out_val: Sequence[Tensor]) -> int:
    """Return the work of a pass's GEMMs, as if every token counted."""
    operands, results = Operands(*arguments[:_OPERANDS]), _results(out_val)
    if operands.linear_weight is None:
        return 0
    gemms = (results.grad_input is not None) + (results.grad_weight is not None)
    if operands.samples is not None:
        return 2 * operands.input.numel() * gemms * operands.samples.shape[-1]
    teacher = 0 if operands.teacher_weight is None else operands.teacher_weight.numel()
    tokens = math.prod(operands.input.shape[:-1])
    return 2 * tokens * ((1 + gemms) * operands.linear_weight.numel() + teacher)
