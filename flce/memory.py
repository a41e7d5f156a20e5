"""Give a pass the memory that its plan has laid out, and take it back."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from flce.operands import Operands, Results
from flce.plan.buffers import BUFFER_ALIGNMENT, ROOM, WORKSPACE, Buffer
from flce.plan.passes import Pass
from flce.plan.stages import Placed

Memory = dict[str, Any]  # the tensors that own the buffers, by name


def carry_out(
    step: Pass, operands: Operands, engine: Callable[[Pass, Memory], None], **more: Any
) -> Results:
    """Each pass gets a workspace of its own, so no two calls ever share one."""
    memory: Memory = dict(zip(Operands._fields, operands, strict=True), **more)
    new, made = operands.input.new_empty, {}
    for name, (shape, dtype) in step.outputs.items():
        memory[name] = made[name] = new(shape, dtype=dtype)
    if step.schedule == "nothing":
        return Results(**{name: tensor.zero_() for name, tensor in made.items()})
    if step.workspace_bytes:
        memory[WORKSPACE] = new(step.workspace_bytes, dtype=torch.uint8)
    for name, (shape, dtype) in step.separate.items():
        memory[name] = new(shape, dtype=dtype)
    if step.uses_room:
        room = made["grad_weight"].view(-1).view(torch.uint8)
        memory[ROOM] = room[: len(room) - len(room) % BUFFER_ALIGNMENT]
        del room
    for name in step.copies:
        view(step.buffers[name], memory).view(memory[name].shape).copy_(memory[name])
    engine(step, memory)
    memory.clear()
    for name, dtype in step.rounded.items():
        made[name] = made[name].to(dtype)
    return Results(**made)


def view(buffer: Buffer, memory: Memory) -> Tensor:
    owner = memory[buffer.owner]
    if owner.dtype != buffer.dtype:
        owner = owner.view(buffer.dtype)
    start = owner.storage_offset() + buffer.offset // buffer.itemsize
    return owner.as_strided(buffer.shape, buffer.strides, start)


def views(buffers: Mapping[str, Buffer], memory: Memory) -> dict[str, Tensor]:
    """Return every buffer as a tensor. Two names of one buffer get one tensor."""
    tensors = {buffer: view(buffer, memory).detach() for buffer in set(buffers.values())}
    return {name: tensors[buffer] for name, buffer in buffers.items()}


def stage_views(placed: Placed, memory: Memory, of_pass: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add a stage's buffers to the pass's. Its own scratch lives as long as these tensors do."""
    new = memory["input"].new_empty
    owners = {name: new(shape, dtype=dtype) for name, (shape, dtype) in placed.allocated.items()}
    own = {name: buffer for name, buffer in placed.buffers.items() if name not in of_pass}
    return of_pass | views(own, memory | owners)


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
