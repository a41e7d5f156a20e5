"""Give each buffer of a pass's stages its place: in the unwritten part of dW, or in scratch."""

import math
from collections.abc import Sequence

import torch

from flce.integers import round_up
from flce.plan.buffers import BUFFER_ALIGNMENT, ROOM, WORKSPACE, Buffer
from flce.plan.chunks import Block
from flce.plan.costs import Costs
from flce.plan.passes import Pass
from flce.plan.results import Shapes
from flce.plan.stages import Placed, Stage

_SINGLY_PACKED = 4  # the smaller buffers go together


def padded_sizes(shapes: Shapes) -> dict[str, int]:
    return {
        name: round_up(math.prod(shape) * dtype.itemsize, BUFFER_ALIGNMENT)
        for name, (shape, dtype) in shapes.items()
    }


def fullest_packing(sizes: dict[str, int], limit: int) -> tuple[int, list[str]]:
    """Return the bytes and the names of the buffers that fill `limit` best."""
    if (total := sum(sizes.values())) <= limit:
        return total, list(sizes)
    names = sorted(sizes, key=sizes.__getitem__, reverse=True)
    groups = [*([name] for name in names[:_SINGLY_PACKED]), names[_SINGLY_PACKED:]]
    packings: list[tuple[int, list[str]]] = [(0, [])]
    for group in groups:
        size = sum(sizes[name] for name in group)
        packings += [(used + size, some + group) for used, some in packings if used + size <= limit]
    return max(packings)


def place(step: Pass, costs: Costs, stages: Sequence[Stage]) -> Pass:
    """It must come last: a program's stages share the end of the workspace."""
    for stage in stages:
        if stage.keeps:
            _place_kept(step, costs, stage)
    start = step.workspace_bytes
    for stage in stages:
        step.stages.append(_place_stage(step, costs, stage, start))
        step.may_redo |= costs.may_redo(stage)
        step.launches += costs.launches(stage)
        step.products += costs.products(stage)
        step.seconds += costs.seconds(stage)
    step.block = Block(stages[0].tokens, stages[0].width)
    return step


def _place_kept(step: Pass, costs: Costs, stage: Stage) -> None:
    for name, (shape, dtype) in costs.kept(stage).items():
        if stage.kept_at is None:
            step.keep(name, dtype, *shape)
        elif name == "kept_exps":
            step.buffers[name] = Buffer(ROOM, dtype, shape, offset=stage.kept_at)
        else:
            step.scratch(name, dtype, *shape)


def _place_stage(step: Pass, costs: Costs, stage: Stage, workspace_start: int) -> Placed:
    shapes, temporary_bytes = costs.buffers(stage), costs.temporary_bytes(stage)
    step.uses_room |= bool(stage.room) or stage.kept_at is not None
    if step.route == "compile":  # whose steps must not write into a shared tensor
        own = {name: Buffer(f"{name} of a stage", x[1], x[0]) for name, x in shapes.items()}
        allocated = {own[name].owner: shape for name, shape in shapes.items()}
        return Placed(stage, step.buffers | own, allocated, temporary_bytes)
    # A program takes all its addresses at once. Elsewhere a stage's scratch ends with the stage.
    scratch = WORKSPACE if step.is_tiled else "scratch of a stage"
    ends = {ROOM: stage.room.start, scratch: workspace_start if scratch == WORKSPACE else 0}
    sizes, buffers = padded_sizes(shapes), dict(step.buffers)
    _, in_room = fullest_packing(sizes, len(stage.room)) if stage.room else (0, [])
    for name, (shape, dtype) in shapes.items():
        owner = ROOM if name in in_room else scratch
        buffers[name] = Buffer(owner, dtype, shape, offset=ends[owner])
        ends[owner] += sizes[name]
    if scratch == WORKSPACE:
        step.workspace_bytes = max(step.workspace_bytes, ends[scratch])
        return Placed(stage, buffers, {}, temporary_bytes)
    return Placed(stage, buffers, {scratch: ((ends[scratch],), torch.uint8)}, temporary_bytes)
