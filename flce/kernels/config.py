"""The tile sizes of the kernels. This module imports no Triton, so any plan may read them."""

from typing import Literal, NamedTuple

from flce.integers import ceil_div, next_power_of_two


class GemmConfig(NamedTuple):
    """dgrad and wgrad compute their outputs transposed, so H is padded only to `block_m`."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


# What the logits GEMM stores of each tile:
#   "exps"    E
#   "shares"  E over the tile's own sum, which float16 can hold. See `tile_shares`
#   "logs"    the logarithm of E, for sampling. See `tile_logs`
#   "logits"  the transformed logits in float32, for a job without targets
Stored = Literal["exps", "shares", "logs", "logits"]

GEMM = GemmConfig(128, 256, 64, num_warps=8, num_stages=4)
# The registers hold a tile of each side. A sixth stage fits, and is slower.
KL_GEMM = GEMM._replace(block_n=128, num_stages=5)
# With the entropy, the logits GEMM stores whole tiles, in the memory of its last stage.
ENTROPY_STAGES = GEMM.num_stages - 1
# The epilogue subtile that fits in shared memory beside four pipeline stages of operands.
STRIP_BYTES = 32768
RECOMPUTE_GROUP_M = 16
MOST_SPLITS = 64  # of dgrad's split-K
STEPS_TO_WRITE_A_TILE = 8  # the cost of an epilogue, in mainloop iterations
SUMMED_ROWS = 256  # the rows that one program of a column sum adds up
_GROUP_ELEMENTS = 2**23
FP8_DEPTH = 128  # BLOCK_K of the FP8 GEMMs
# FP8 tensor cores truncate each term to a 14-bit accumulator, so the error grows with K.
FP8_RUN_STEPS = 8  # the most mainloop iterations before dgrad promotes its accumulator
FP8_MOST_TOKENS = 8192  # the longest K of wgrad
FP8_ROW_GROUPS = 16  # programs that share the rows of W or X
LARGE_TERMS = 64  # the most elements of a token's logit gradient that stay out of FP8


def tiles_of(classes: range) -> slice:
    return slice(classes.start // GEMM.block_n, ceil_div(classes.stop, GEMM.block_n))


def logits_group_m(hidden: int) -> int:
    """Return GROUP_M: how many row tiles of X stay in L2 while W streams past."""
    return min(max(16, ceil_div(_GROUP_ELEMENTS, GEMM.block_m * hidden)), 32)


def kl_group_m(hidden: int) -> int:
    """Likewise, for both sides' hidden sizes together. Its narrow tiles ask more of L2."""
    return min(max(4, _GROUP_ELEMENTS // (2 * KL_GEMM.block_m * hidden)), 32)


def row_block(vocab: int, elements: int) -> tuple[int, int]:
    """Return the rows and columns of a row kernel's block. Short rows share one block."""
    columns = min(next_power_of_two(vocab), elements)
    return min(elements // columns, 64), columns


class LaneBlock(NamedTuple):
    """The block that the statistics kernel loads at once. Each thread loads `steps` vectors."""

    steps: int
    rows: int
    lanes: int
    vector: int


def lane_block(vocab: int, vector: int, interpreted: bool) -> LaneBlock:
    vectors = next_power_of_two(ceil_div(vocab, vector))
    if interpreted:  # the interpreter's time goes by operations, not by elements
        lanes = min(ceil_div(vectors, 4), 2048 // vector)
        return LaneBlock(2, min(8192 // (lanes * vector), 64), lanes, vector)
    lanes = min(max(vectors // 16, 8), 256)
    rows = 1 if lanes >= 32 else 128 // lanes
    return LaneBlock(min(ceil_div(vectors, lanes), 16 if vector == 1 else 4), rows, lanes, vector)
