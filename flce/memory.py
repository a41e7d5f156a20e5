"""Give a pass the memory that its plan has laid out, and take it back."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flce.operands import Operands, Results
from flce.plan.buffers import WORKSPACE, Buffer
from flce.plan.passes import Pass

Memory = dict[str, Any]  # the tensors that own the buffers, by name


def carry_out(
    passes: Sequence[Pass], operands: Operands, engine: Callable[[Pass, Memory], None]
) -> Results:
    """Each pass gets a workspace of its own, so no two calls ever share one."""
    memory: Memory = dict(zip(Operands._fields, operands, strict=True))
    new, made = operands.input.new_empty, {}
    for step in passes:
        for name, (shape, dtype) in step.outputs.items():
            memory[name] = made[name] = new(shape, dtype=dtype)
        if step.schedule == "nothing":
            return Results(**{name: tensor.zero_() for name, tensor in made.items()})
        if step.workspace_bytes:
            memory[WORKSPACE] = new(step.workspace_bytes, dtype=torch.uint8)
        for name, (shape, dtype) in step.separate.items():
            memory[name] = new(shape, dtype=dtype)
        for name in step.copies:
            view(step.buffers[name], memory).view(memory[name].shape).copy_(memory[name])
        engine(step, memory)
        for name in (WORKSPACE, *step.separate):
            memory.pop(name, None)
        for name, dtype in step.rounded.items():
            made[name] = memory.pop(name).to(dtype)
    return Results(**made)


def view(buffer: Buffer, memory: Memory) -> Tensor:
    owner = memory[buffer.owner]
    if owner.dtype != buffer.dtype:
        owner = owner.view(buffer.dtype)
    start = owner.storage_offset() + buffer.offset // buffer.itemsize
    return owner.as_strided(buffer.shape, buffer.strides, start)


def views(step: Pass, memory: Memory) -> dict[str, Tensor]:
    """Return every buffer as a tensor. Two names of one buffer get one tensor."""
    tensors = {buffer: view(buffer, memory).detach() for buffer in set(step.buffers.values())}
    return {name: tensors[buffer] for name, buffer in step.buffers.items()}


@contextlib.contextmanager
def without_autocast(tensor: Tensor) -> Iterator[None]:
    """Autocast would narrow the wide products."""
    kind = tensor.device.type
    with (
        torch.autocast(kind, enabled=False)
        if torch.is_autocast_enabled(kind)
        else contextlib.nullcontext()
    ):
        yield
