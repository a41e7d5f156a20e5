"""Float options that change between calls of a compiled function.

An operator's float argument is a constant of the graph, so each new value would compile it again.
Floats that the compiler has seen change travel in one tensor on the CPU instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def take_floats(values: Sequence[Any], is_float: Sequence[bool]) -> tuple[list[Any], Tensor | None]:
    """Return the values with 1.0 for each float, and the floats; or the values as they are."""
    if not torch.compiler.is_dynamo_compiling():
        return list(values), None
    from torch.fx.experimental.symbolic_shapes import has_static_value

    places = _places(values, is_float)
    if all(has_static_value(values[at]) for at in places):
        return list(values), None
    one = torch.ones((), dtype=torch.float64, device="cpu")
    floats = torch.stack([one * values[at] for at in places])  # a product keeps a float symbolic
    return [1.0 if at in places else value for at, value in enumerate(values)], floats


def put_floats(values: Sequence[Any], is_float: Sequence[bool], floats: Tensor) -> list[Any]:
    given = dict(zip(_places(values, is_float), floats.tolist(), strict=True))
    return [given.get(at, value) for at, value in enumerate(values)]


def _places(values: Sequence[Any], is_float: Sequence[bool]) -> list[int]:
    return [at for at, value in enumerate(values) if is_float[at] and value is not None]
