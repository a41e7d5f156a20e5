"""What the operations' providers share."""

import types
from typing import Any

import torch

from flce.bench.workloads import LossFunction


def compiled(function: LossFunction, **options: Any) -> LossFunction:
    """Compile for one shape, as a user with that shape would.

    Dynamo counts recompiles by code object and then silently runs eagerly, so each shape gets its
    own copy of the function.
    """
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False, options=options or None)
