"""How much of the logits a step covers. Every size follows from shapes and options alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from flce.backends.routes import Route
from flce.integers import ceil_div, next_power_of_two, round_up
from flce.operands import GradientDtypes, Head, Problem
from flce.options import BaseOptions, Options, ShardedOptions

# Each chunk rounds a 16-bit dW once more. Eight keep the error under 5e-3.
MOST_NARROW_CHUNKS = 8

_SCRATCH_LOGITS = 2**28
_LEAN_SCRATCH_LOGITS = 2**26
# The portable steps hold a few float32 copies of a block. A CPU is at full speed on small ones.
_PORTABLE_TOKENS, _PORTABLE_CPU_TOKENS, _PORTABLE_SWEEP_CLASSES = 1024, 256, 1024
_SWEEP_TOKENS = 8192
_HOPPER_PROCESSORS = 132


class Block(NamedTuple):
    tokens: int
    classes: int


def forward_block(problem: Problem, route: Route, wanted: GradientDtypes) -> Block:
    """Plan the forward pass: chunks of tokens, each against the whole vocabulary."""
    (total, hidden), classes = problem.head.input.shape, problem.head.weight.shape[0]
    options = problem.options
    # Ranks meet in every chunk, so all of them must cut the same ones.
    vocab = options.largest_shard if isinstance(options, ShardedOptions) else classes
    if route in ("torch", "compile"):
        tokens = _PORTABLE_CPU_TOKENS if problem.head.weight.is_cpu else _PORTABLE_TOKENS
    else:
        tokens = _quickest_tokens(total, hidden, vocab, wanted.weight, options)
    holds_logits = route != "fused" or wanted.input is not None
    if options.recompute and holds_logits:
        tokens = min(tokens, max(1, round(_LEAN_SCRATCH_LOGITS / vocab / 256)) * 256)
    return Block(_tokens_a_chunk(total, hidden, vocab, options, tokens), classes)


def _quickest_tokens(
    total: int, hidden: int, vocab: int, weight_dtype: torch.dtype | None, options: BaseOptions
) -> int:
    # Every chunk reads W twice and rewrites dW. A narrow head has less work to hide that, and
    # beside a very wide one's dW the scratch is small.
    least = 2048 if 2048 <= hidden < 8192 else 4096
    tokens = max(least, min(_SCRATCH_LOGITS // vocab // 2048 * 2048, 16384))
    if weight_dtype is not None:
        # Larger chunks are quicker than a float32 dW, and up to here leaner too.
        if tokens < _fewer_chunks(total) <= tokens + 2 * hidden:
            tokens = _fewer_chunks(total)
        # A wide dW peaks when it is rounded. Until then, the rounded copy's room is free.
        summed_in = weight_sum_dtype(weight_dtype, ceil_div(total, tokens), options)
        if summed_in != weight_dtype or options.compute_dtype == torch.float16:
            tokens = max(tokens, hidden)
    return round_up(ceil_div(total, ceil_div(total, tokens)), 256)  # as many chunks, but even


def _fewer_chunks(total: int) -> int:
    """Return a chunk size with which dW can add up in 16 bits."""
    return round_up(ceil_div(total, MOST_NARROW_CHUNKS), 1024)


def sweeps_in_forward(route: Route, options: Options) -> bool:
    """The fused forward rounds p, then subtracts the smoothing. Too much of it would cancel p."""
    return route == "fused" and options.label_smoothing > 0.5


def sweep_block(problem: Problem, route: Route) -> Block:
    """Plan a recomputing backward pass: long chunks of tokens against slices of the vocabulary."""
    total, (vocab, hidden) = problem.head.input.shape[0], problem.head.weight.shape
    # A slice of dW, and if it can a chunk of dX, should be whole waves of 256 x 128 tiles.
    wave = _HOPPER_PROCESSORS * 256 // ceil_div(hidden, 128)
    tokens = wave // 256 * 256 if _SWEEP_TOKENS // 2 <= wave <= _SWEEP_TOKENS else _SWEEP_TOKENS
    classes = max(1, round(_LEAN_SCRATCH_LOGITS / tokens / wave)) * wave
    if route in ("torch", "compile"):
        classes = _PORTABLE_SWEEP_CLASSES
    return Block(
        _tokens_a_chunk(total, hidden, vocab, problem.options, max(tokens, _fewer_chunks(total))),
        min(vocab, max(256, classes // 256 * 256)),
    )


def distillation_tokens(student: Head, route: Route, options: BaseOptions) -> int:
    """Plan the chunks of `linear_jsd`, which holds two float32 blocks of logits."""
    logits = _SCRATCH_LOGITS // 2 if route == "rowwise" else _LEAN_SCRATCH_LOGITS // 2
    total, (vocab, hidden) = student.input.shape[0], student.weight.shape
    tokens = max(128, logits // vocab // 128 * 128)
    return _tokens_a_chunk(total, hidden, vocab, options, min(tokens, _SWEEP_TOKENS))


def row_chunks(matrix: Tensor, route: Route) -> list[tuple[int, Tensor]]:
    """Cut rows that are already in memory, so that a portable step's copies stay small."""
    tokens, vocab = matrix.shape
    if route == "rowwise":
        return [(0, matrix)] if tokens else []
    step = max(1, _LEAN_SCRATCH_LOGITS // 2 // vocab)
    return [(start, matrix[start : start + step]) for start in range(0, tokens, step)]


def weight_sum_dtype(dtype: torch.dtype, chunks: int, options: BaseOptions) -> torch.dtype:
    """Return the dtype in which to add up a dW that is wanted in `dtype`."""
    if options.accum_dtype is not None:
        return options.accum_dtype
    return dtype if chunks <= MOST_NARROW_CHUNKS else torch.promote_types(dtype, torch.float32)


def _tokens_a_chunk(total: int, hidden: int, vocab: int, options: BaseOptions, default: int) -> int:
    if options.least_memory:
        return min(total, next_power_of_two(ceil_div(total, ceil_div(vocab, hidden))))
    return min(total, options.chunk_size or default)
