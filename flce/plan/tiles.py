"""The tiles of every kernel whose work they shape."""

import functools
from typing import NamedTuple

from flce.integers import ceil_div, next_power_of_two, round_up

# The GEMMs. Products 2 and 3 make their outputs transposed, so H is padded only to the short side.
TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 128, 256, 64
GEMM_WARPS = 8
LOGIT_STAGES, GRADIENT_STAGES = 3, 4  # product 1 needs the fourth's shared memory for its epilogue
STRIP_BYTES = 32768  # of an output: what fits in shared memory beside four stages of operands
SWEEP_BAND = 16
MOST_SPLITS = 64
STEPS_TO_WRITE_A_TILE = 8
SUMMED_ROWS = 256  # that one program of a column sum takes
_BAND_ELEMENTS = 2**23
_FULL_ENOUGH = 0.96
# The FP8 products.
FP8_DEPTH = 128
# Their sums keep 14 bits and cut each term off there, so the error grows with a sum's length.
FP8_RUN_STEPS = 8  # of product 2
FP8_MOST_TOKENS = 8192  # of product 3
FP8_ROW_GROUPS = 16  # programs that share the rows of W or X
LARGE_TERMS = 64  # of a token's logit gradient at most, which stay out of FP8


def tiles_of(classes: range) -> slice:
    return slice(classes.start // TILE_COLUMNS, ceil_div(classes.stop, TILE_COLUMNS))


def exp_band(hidden: int) -> int:
    """Return how many tile rows of X stay in L2 while W streams past."""
    return min(max(16, ceil_div(_BAND_ELEMENTS, TILE_ROWS * hidden)), 32)


def input_tiles(rows: int, hidden: int) -> int:
    """Return how many tiles product 2 has on a chunk, without split-K."""
    return ceil_div(hidden, TILE_ROWS) * ceil_div(rows, TILE_COLUMNS)


def fills_waves(rows: int, hidden: int, sms: int) -> bool:
    """Return whether product 2 keeps the SMs busy on a chunk, without split-K."""
    tiles = input_tiles(rows, hidden)
    return tiles >= _FULL_ENOUGH * round_up(tiles, sms)


@functools.lru_cache(maxsize=256)
def split_k_rows(rows: int, hidden: int, classes: int, sms: int) -> int:
    """Return the fewest rows of partial sums with which product 2 runs a chunk near its best."""
    rows = round_up(rows, TILE_COLUMNS)
    tiles = input_tiles(rows, hidden)
    steps = ceil_div(classes, TILE_DEPTH)
    costs = [
        ceil_div(tiles * splits, sms) * (ceil_div(steps, splits) + STEPS_TO_WRITE_A_TILE)
        for splits in range(1, MOST_SPLITS + 1)
    ]
    good_enough = 1.04 * min(costs)
    return rows * next(splits for splits, cost in enumerate(costs, 1) if cost <= good_enough)


def row_block(vocab: int, elements: int) -> tuple[int, int]:
    """Return the rows and columns that a row kernel takes at once: several narrow rows."""
    columns = min(next_power_of_two(vocab), elements)
    return min(elements // columns, 64), columns


class LaneBlock(NamedTuple):
    """What a program of the statistics kernel reads at once: each thread `steps` vectors."""

    steps: int
    rows: int
    lanes: int
    vector: int


def lane_block(vocab: int, vector: int, interpreted: bool) -> LaneBlock:
    vectors = next_power_of_two(ceil_div(vocab, vector))
    if interpreted:  # it pays for each operation, not for each element
        lanes = min(ceil_div(vectors, 4), 2048 // vector)
        return LaneBlock(2, min(8192 // (lanes * vector), 64), lanes, vector)
    lanes = min(max(vectors // 16, 8), 256)
    rows = 1 if lanes >= 32 else 128 // lanes
    return LaneBlock(min(ceil_div(vectors, lanes), 16 if vector == 1 else 4), rows, lanes, vector)
