"""What the custom operators share. They take only tensors and plain values, and return no None."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flce.options import Options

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
_FIELDS = dataclasses.fields(Options)
_NAMES = tuple(field.name for field in _FIELDS)

# Every operator ends in these arguments, which `Options(*values)` joins again.
OPTIONS_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[field.type]} {field.name}" for field in _FIELDS)


def option_values(options: Options) -> list[Any]:
    return [getattr(options, name) for name in _NAMES]


def none_as_empty(tensors: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def refuse_double_backward(function: str) -> None:
    # `once_differentiable` stays silent when the upstream gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"flce.{function} does not support double backward, got create_graph=True"
        )
