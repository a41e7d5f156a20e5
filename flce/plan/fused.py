"""The scratch and the launches of a pass on the fused route."""

import torch

from flce.integers import ceil_div, round_up
from flce.plan.chunks import Sizes
from flce.plan.passes import Pass
from flce.plan.tiles import SUMMED_ROWS, TILE_COLUMNS, TILE_ROWS, split_k_rows

FACTORS_A_ROW = 6
_FLOAT = torch.float32


def plan_scratch(step: Pass, sizes: Sizes) -> None:
    rows, has = round_up(step.block.tokens, TILE_ROWS), step.buffers.__contains__
    step.scratch("order", torch.int64, sizes.tokens)
    step.scratch("counted_tokens", torch.int32)
    step.scratch("rows", torch.bfloat16, rows, sizes.hidden)
    step.scratch("row_labels", torch.int32, rows)
    step.scratch("target_logit", _FLOAT, rows)
    if step.schedule != "loss":
        step.logits("logit_gradient", torch.bfloat16, rows, step.block.classes)
    partial_rows = 0
    if has("grad_input"):
        partial_rows = split_k_rows(rows, sizes.hidden, step.block.classes, step.spec.device.sms)
        step.scratch("splits", torch.int32)
    column_sums = [(rows, step.block.classes)] if has("grad_bias") else []
    plan = _plan_sweep if step.schedule == "sweep" else _plan_forward
    shared_floats = plan(step, sizes, rows, column_sums)

    # One region serves in turn: the tiles' statistics, the column sums, and product 2.
    most_sums = max((ceil_div(n, SUMMED_ROWS) * width for n, width in column_sums), default=0)
    if step.schedule == "sweep":  # whose product 2 goes on through all slices
        step.scratch("column_sums", _FLOAT, most_sums)
        most_sums = 0
    shared = step.scratch(
        "shared", _FLOAT, max(shared_floats, most_sums, partial_rows * sizes.hidden)
    )
    step.buffers.setdefault("column_sums", shared)
    if partial_rows:
        step.buffers["partials"] = shared.recast(_FLOAT, (partial_rows, sizes.hidden))


def tile_statistics(step: Pass) -> list[str]:
    """Return the members of the kernels' `TileStatistics` that a forward pass keeps."""
    wanted = {
        "peak": True,
        "exp_sum": True,
        "logit_sum": bool(step.options.label_smoothing),
        "argmax": "argmax" in step.buffers,
        "moment": "entropy" in step.buffers,
        "capped_sum": "grad_input" in step.buffers and bool(step.options.softcap),
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def shard_statistics(step: Pass) -> list[str]:
    """Return those that each rank sends the others."""
    return [*(name for name in tile_statistics(step) if name != "capped_sum"), "shift"]


def _plan_forward(step: Pass, sizes: Sizes, rows: int, column_sums: list[tuple[int, int]]) -> int:
    has, a_chunk = step.buffers.__contains__, 3  # gather, product 1, finish the rows
    if step.options.shards:
        step.scratch("own_statistics", _FLOAT, len(shard_statistics(step)), rows)
        step.scratch(
            "all_statistics", _FLOAT, step.options.shards, len(shard_statistics(step)), rows
        )
        a_chunk += 1
    if step.schedule == "stored":
        step.scratch("row_scale", _FLOAT, rows)
        a_chunk += has("grad_input") + has("grad_weight") + 2 * has("grad_bias")
        a_chunk += has("grad_input") or has("grad_weight")  # finish the inputs
    if has("grad_input"):
        step.scratch("rounding", _FLOAT, 1, rows)
    if step.schedule == "stored" and step.options.label_smoothing:
        step.scratch("uniform", _FLOAT, rows)
        if has("grad_input"):
            step.scratch("weight_sum", _FLOAT, sizes.hidden)
            column_sums.append((sizes.classes, sizes.hidden))
            step.launches += 2
        if has("grad_weight"):
            step.scratch("input_sum", _FLOAT, sizes.hidden)
            column_sums.append((rows, sizes.hidden))
            a_chunk += 2
    step.launches += 1 + step.chunks * a_chunk
    return len(tile_statistics(step)) * ceil_div(sizes.classes, TILE_COLUMNS) * rows


def _plan_sweep(step: Pass, sizes: Sizes, rows: int, _: list[tuple[int, int]]) -> int:
    has = step.buffers.__contains__
    step.scratch("row_factors", _FLOAT, rows, FACTORS_A_ROW)
    if has("grad_input"):
        step.scratch("rounding", _FLOAT, ceil_div(step.block.classes, TILE_COLUMNS), rows)
    if has("grad_bias"):
        step.scratch("live", _FLOAT, rows)
    a_slice = 1 + has("grad_input") + has("grad_weight") + 2 * has("grad_bias")
    slices = ceil_div(sizes.classes, step.block.classes)
    step.launches += 1 + step.chunks * (2 + slices * a_slice + has("grad_input"))
    return 0
