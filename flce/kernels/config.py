"""The tile sizes of the kernels. It imports no Triton, so that any plan may read them."""

from typing import NamedTuple

from flce.integers import ceil_div, next_power_of_two


class GemmConfig(NamedTuple):
    """dgrad and wgrad make their outputs transposed, so H is padded only to `block_m`."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    logits_stages: int  # one fewer, since its epilogue needs that shared memory
    gradient_stages: int


GEMM = GemmConfig(128, 256, 64, num_warps=8, logits_stages=3, gradient_stages=4)
STRIP_BYTES = 32768  # of an output: what fits in shared memory beside four stages of operands
RECOMPUTE_GROUP_M = 16
MOST_SPLITS = 64
STEPS_TO_WRITE_A_TILE = 8
SUMMED_ROWS = 256  # that one program of a column sum takes
_GROUP_ELEMENTS = 2**23
# The FP8 products.
FP8_DEPTH = 128
# Their sums keep 14 bits and cut each term off there, so the error grows with a sum's length.
FP8_RUN_STEPS = 8  # of product 2
FP8_MOST_TOKENS = 8192  # of product 3
FP8_ROW_GROUPS = 16  # programs that share the rows of W or X
LARGE_TERMS = 64  # of a token's logit gradient at most, which stay out of FP8


def tiles_of(classes: range) -> slice:
    return slice(classes.start // GEMM.block_n, ceil_div(classes.stop, GEMM.block_n))


def logits_group_m(hidden: int) -> int:
    """Return how many tile rows of X stay in L2 while W streams past."""
    return min(max(16, ceil_div(_GROUP_ELEMENTS, GEMM.block_m * hidden)), 32)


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
