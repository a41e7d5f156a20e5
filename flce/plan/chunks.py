"""How much of the logits a step covers. Every size follows from shapes and options alone."""

from typing import NamedTuple

import torch

from flce.integers import ceil_div, round_up
from flce.options import BaseOptions, Options
from flce.plan.devices import HOPPER_SMS, Device
from flce.plan.routes import Route
from flce.plan.tiles import TILE_COLUMNS, TILE_ROWS, fills_waves, split_k_rows

# Each chunk rounds a 16-bit dW once more. Eight keep the error under 5e-3.
MOST_NARROW_CHUNKS = 8

_SCRATCH_LOGITS = 2**28
_LEAN_SCRATCH_LOGITS = 2**26
# How far a chunk may grow to fill its waves: the usual one, one that was evened, and any.
_USUAL_GROWTH, _EVENED_GROWTH, _MOST_GROWN_LOGITS = 1.75, 1.25, 2**30
_CHEAP_SPLITS = 2  # of product 2; avoiding so few is not worth a larger chunk
# The portable steps hold a few float32 copies of a block. A CPU is at full speed on small ones.
_PORTABLE_TOKENS, _PORTABLE_CPU_TOKENS, _PORTABLE_SWEEP_CLASSES = 1024, 256, 1024
_SWEEP_TOKENS = 8192


class Sizes(NamedTuple):
    tokens: int
    hidden: int
    classes: int  # this rank's


class Block(NamedTuple):
    tokens: int
    classes: int


def forward_block(
    sizes: Sizes,
    route: Route,
    device: Device,
    holds_logits: bool,
    weight_dtype: torch.dtype | None,  # of a dW that this pass makes
    options: Options,
) -> Block:
    """Plan the forward pass: chunks of tokens, each against the whole vocabulary."""
    # Ranks meet in every chunk, so all of them must cut the same ones.
    widest = sizes._replace(classes=options.largest_shard or sizes.classes)
    if route in ("torch", "compile"):
        tokens = _PORTABLE_CPU_TOKENS if device.kind == "cpu" else _PORTABLE_TOKENS
    else:
        tokens = _quickest_tokens(widest, route, device.sms, weight_dtype, options)
    if options.recompute and holds_logits:
        tiles = max(1, round(_LEAN_SCRATCH_LOGITS / widest.classes / TILE_COLUMNS))
        tokens = min(tokens, tiles * TILE_COLUMNS)
    return Block(_tokens_a_chunk(widest, options, tokens), sizes.classes)


def _quickest_tokens(
    sizes: Sizes, route: Route, sms: int, weight_dtype: torch.dtype | None, options: BaseOptions
) -> int:
    # Every chunk reads W twice and rewrites dW. A narrow head has less work to hide that, and
    # beside a very wide one's dW the scratch is small.
    total, hidden, vocab = sizes
    least = 2048 if 2048 <= hidden < 8192 else 4096
    if route == "cublas" and weight_dtype is not None:  # which has its logits to move as well
        least = max(least, min(4096, total // 2))
    tokens = max(least, min(_SCRATCH_LOGITS // vocab // 2048 * 2048, 16384))
    if weight_dtype is None:
        return evened(total, tokens)

    def in_whole_waves(tokens: int, most: float) -> int:
        """Never grow to all the tokens, which would hold all the logits."""
        larger = range(tokens, min(int(most) + 1, total), TILE_COLUMNS) if route == "fused" else ()
        return next((each for each in larger if fills_waves(each, hidden, sms)), tokens)

    if split_k_rows(tokens, hidden, vocab, sms) > _CHEAP_SPLITS * tokens:
        tokens = in_whole_waves(tokens, min(_USUAL_GROWTH * tokens, _MOST_GROWN_LOGITS / vocab))
    # Larger chunks are quicker than a float32 dW, and up to here leaner too.
    if tokens < _fewer_chunks(total) <= tokens + 2 * hidden:
        tokens = _fewer_chunks(total)
    # A wide dW peaks when it is rounded. Until then, the rounded copy's room is free.
    summed_in = weight_sum_dtype(weight_dtype, ceil_div(total, tokens), options)
    if summed_in != weight_dtype or options.compute_dtype == torch.float16:
        tokens = max(tokens, hidden)
    even = evened(total, tokens)
    return in_whole_waves(even, min(_EVENED_GROWTH * even, tokens))


def evened(total: int, tokens: int) -> int:
    """Return the size of as many chunks, but even."""
    return round_up(ceil_div(total, ceil_div(total, tokens)), TILE_COLUMNS)


def _fewer_chunks(total: int) -> int:
    """Return a chunk size with which dW can add up in 16 bits."""
    return round_up(ceil_div(total, MOST_NARROW_CHUNKS), 1024)


def sweep_block(sizes: Sizes, route: Route, options: Options) -> Block:
    """Plan a pass that makes the logits again: long chunks against slices of the vocabulary."""
    # A slice of dW, and if it can a chunk of dX, should be whole waves of tiles.
    wave = HOPPER_SMS * TILE_COLUMNS // ceil_div(sizes.hidden, TILE_ROWS)
    fits = _SWEEP_TOKENS // 2 <= wave <= _SWEEP_TOKENS
    tokens = wave // TILE_COLUMNS * TILE_COLUMNS if fits else _SWEEP_TOKENS
    classes = max(1, round(_LEAN_SCRATCH_LOGITS / tokens / wave)) * wave
    if route in ("torch", "compile"):
        classes = _PORTABLE_SWEEP_CLASSES
    return Block(
        _tokens_a_chunk(sizes, options, max(tokens, _fewer_chunks(sizes.tokens))),
        min(sizes.classes, max(1, classes // TILE_COLUMNS) * TILE_COLUMNS),
    )


def distillation_block(sizes: Sizes, route: Route, options: BaseOptions) -> Block:
    """Plan the chunks of `linear_jsd`, which holds two float32 blocks of logits."""
    logits = _SCRATCH_LOGITS // 2 if route == "cublas" else _LEAN_SCRATCH_LOGITS // 2
    tokens = max(128, logits // sizes.classes // 128 * 128)
    return Block(_tokens_a_chunk(sizes, options, min(tokens, _SWEEP_TOKENS)), sizes.classes)


def row_chunk(tokens: int, vocab: int, route: Route) -> Block:
    """Cut rows that are already in memory, so that a portable step's copies stay small."""
    most = tokens if route == "fused" else max(1, _LEAN_SCRATCH_LOGITS // 2 // vocab)
    return Block(min(tokens, most), vocab)


def weight_sum_dtype(dtype: torch.dtype, chunks: int, options: BaseOptions) -> torch.dtype:
    """Return the dtype in which to add up a dW that is wanted in `dtype`."""
    if options.accum_dtype is not None:
        return options.accum_dtype
    return dtype if chunks <= MOST_NARROW_CHUNKS else torch.promote_types(dtype, torch.float32)


def given_tokens(sizes: Sizes, options: BaseOptions) -> int | None:
    """Return the tokens of a chunk, if `chunk_size` sets them."""
    return options.chunk_size and min(sizes.tokens, options.chunk_size)


def _tokens_a_chunk(sizes: Sizes, options: BaseOptions, default: int) -> int:
    return given_tokens(sizes, options) or min(sizes.tokens, default)
