"""Sort a sparse logit gradient's terms by blocks of classes, for wgrad.

The sort is stable, so each sum of wgrad has a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flce.integers import ceil_div
from flce.kernels.interpreter import INTERPRETED
from flce.operands import Array, SparseGradient
from flce.runtime.launch import Call, Launch, Step

BLOCK_CLASSES = tl.constexpr(16)  # the fewest rows of a tensor core's tile
_BLOCK = tl.constexpr(16384 if INTERPRETED else 1024)


class SortScratch(NamedTuple):
    """Each has one number for every slot of every token."""

    blocks: Array  # of the slot's class; an unused slot's comes after them all
    sorted_blocks: Array
    order: Array  # int64


class SortedTerms(NamedTuple):
    places: Array  # int32: token * BLOCK_CLASSES + the class within its block
    terms: Array
    starts: Array  # int32: each block's first term, and then the number of terms


@triton.jit(do_not_specialize=["count", "unused"])
def _class_blocks(
    gradient: SparseGradient, count: tl.tensor, unused: tl.tensor, out: tl.tensor
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    is_used = tl.load(gradient.terms + at, at < count, 0.0) != 0.0
    blocks = tl.load(gradient.classes + at, at < count, 0) // BLOCK_CLASSES
    tl.store(out + at, tl.where(is_used, blocks, unused), at < count)


def _sort(scratch: SortScratch, starts: Tensor) -> None:
    torch.sort(scratch.blocks, stable=True, out=(scratch.sorted_blocks, scratch.order))
    every_block = torch.arange(len(starts), dtype=scratch.blocks.dtype, device=starts.device)
    torch.searchsorted(scratch.sorted_blocks, every_block, out_int32=True, out=starts)


@triton.jit(do_not_specialize=["slots", "block_count"])
def _reorder_terms(
    gradient: SparseGradient,
    slots: tl.tensor,
    order: tl.tensor,
    block_count: tl.tensor,
    out: SortedTerms,
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    used = at < tl.load(out.starts + block_count)
    source = tl.load(order + at, used, 0).to(tl.int32)
    in_block = tl.load(gradient.classes + source, used, 0) % BLOCK_CLASSES
    tl.store(out.places + at, source // slots * BLOCK_CLASSES + in_block, used)
    tl.store(out.terms + at, tl.load(gradient.terms + source, used, 0.0), used)


def sort_terms(gradient: SparseGradient, scratch: SortScratch, out: SortedTerms) -> list[Step]:
    count, blocks = len(scratch.order), len(out.starts) - 1
    grid = (ceil_div(count, _BLOCK.value),)
    return [
        Launch(_class_blocks, grid, gradient, count, blocks, scratch.blocks),
        Call(_sort, (scratch, out.starts)),
        Launch(_reorder_terms, grid, gradient, gradient.terms.shape[1], scratch.order, blocks, out),
    ]
