"""Recognise a parameter whose values this process does not hold, before a kernel reads it."""

import torch
from torch import Tensor

from flce import _compat

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_REMEDY = "compute the loss inside the forward of the module that gathers it, and read it there"


def is_dtensor(tensor: Tensor) -> bool:
    # Not isinstance: importing torch.distributed.tensor takes about a second.
    return type(tensor) not in _PLAIN_TYPES and hasattr(tensor, "device_mesh")


def check_whole(name: str, tensor: Tensor) -> None:
    """Raise for a head's weight or bias that is sharded across processes, or freed."""
    if is_dtensor(tensor):
        raise ValueError(
            f"{name} is a DTensor, which may be a shard of tensor parallelism or of FSDP. For the "
            "first, call flce.vocab_parallel_linear_cross_entropy. For FSDP, "
            f"{_REMEDY}"
        )
    if tensor.ndim == 1 and tensor.shape[0] == 0:
        raise ValueError(f"{name} is empty, as ZeRO-3 leaves a partitioned parameter; {_REMEDY}")
    if _is_freed(tensor):
        raise ValueError(f"{name} has no storage, as FSDP leaves a resharded parameter; {_REMEDY}")


def _is_freed(tensor: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in _PLAIN_TYPES
        and _compat.has_storage(tensor)
        and tensor.untyped_storage().nbytes() == 0
        and tensor.numel() > 0
    )
