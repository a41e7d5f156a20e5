"""wgrad over sorted terms: a program adds up the rows of X for one block of classes.

It spreads the terms into a (classes, terms) matrix, so that tensor cores do the sum. As in dgrad,
all programs take one strip of columns at a time.

A frequent class has a term in nearly every token, and one program would take long over those. So
the terms are also cut into equal windows. A first launch sums each window that lies within one
block, as split-K does, and the block's program only adds those sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import load_wide, store_narrow
from flce.kernels.gemm.wgrad import SmoothingTerm
from flce.kernels.interpreter import INTERPRETED, dot, narrow, widen
from flce.kernels.sparse.sort import BLOCK_CLASSES, SortedTerms
from flce.operands import Array
from flce.runtime.launch import Launch

LEAST_WINDOW = tl.constexpr(256 if INTERPRETED else 4096)  # terms


class _Config(NamedTuple):
    terms: int
    columns: int
    warps: int
    stages: int

    def grid(self, programs: int, hidden: int) -> tuple[int, int]:
        return programs, ceil_div(hidden, self.columns)

    def constants(self) -> dict[str, int]:
        names = ("BLOCK_TERMS", "BLOCK_COLUMNS", "num_warps", "num_stages")
        return dict(zip(names, self, strict=True))


# Blocks are many, and one warp needs no barriers. Windows are few and long, so they load far ahead.
_BLOCKS, _WINDOWS = _Config(32, 128, 1, 3), _Config(128, 64, 4, 5)
_IN_FLOAT32, _BIAS = _Config(16, 128, 4, 2), _Config(256, 1, 4, 1)
if INTERPRETED:
    _BLOCKS = _WINDOWS = _IN_FLOAT32 = _Config(512, 128, 1, 1)


@triton.jit
def _window_size(terms: SortedTerms, classes: tl.tensor, windows: tl.tensor) -> tl.tuple:
    """Also return the number of terms."""
    count = tl.load(terms.starts + tl.cdiv(classes, BLOCK_CLASSES))
    return tl.maximum(tl.cdiv(count, windows), LEAST_WINDOW), count


@triton.jit
def _rounded_to_tf32(values: tl.tensor) -> tl.tensor:
    """The tensor cores would truncate, which is biased."""
    bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def _sum_terms(
    terms: SortedTerms,
    begin: tl.tensor,
    count: tl.tensor,
    gap_at: tl.tensor,  # after so many terms, it skips `gap` of them
    gap: tl.tensor,
    inputs: "tl.tensor | None",
    input_stride: tl.tensor,
    columns: tl.tensor,
    hidden: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, BLOCK_CLASSES)[:, None]
    total = tl.zeros((BLOCK_CLASSES, columns.shape[0]), tl.float32)
    for first in range(0, count, BLOCK_TERMS):
        own = first + tl.arange(0, BLOCK_TERMS)
        at, used = begin + own + tl.where(own < gap_at, 0, gap), own < count
        places, values = tl.load(terms.places + at, used, 0), tl.load(terms.terms + at, used, 0.0)
        spread = tl.where((places & (BLOCK_CLASSES - 1))[None, :] == rows, values[None, :], 0.0)
        if inputs is None:
            total += tl.sum(spread, 1)[:, None]
        else:
            starts = inputs + (places // BLOCK_CLASSES).to(tl.int64) * input_stride
            mask = used[:, None] & (columns < hidden)[None, :]
            gathered = tl.load(starts[:, None] + columns[None, :], mask, 0.0)
            if PRECISION == "bfloat16":
                total = dot(narrow(spread, tl.bfloat16), gathered, total)
            else:
                if PRECISION == "tf32":
                    spread = _rounded_to_tf32(spread)
                total = tl.dot(spread, widen(gathered), total, input_precision=PRECISION)
    return total


@triton.jit
def _window_sums(
    out: tl.tensor, window: tl.tensor, columns: tl.tensor, hidden: tl.tensor
) -> tl.tensor:
    rows = window * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    return out + rows[:, None] * hidden + columns[None, :]


@triton.jit(do_not_specialize=["classes", "windows", "input_stride"])
def _sum_windows(
    terms: SortedTerms,
    classes: tl.tensor,
    windows: tl.tensor,
    inputs: "tl.tensor | None",
    input_stride: tl.tensor,
    hidden: tl.tensor,
    sums: tl.tensor,
    sorted_blocks: tl.tensor,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    size, count = _window_size(terms, classes, windows)
    begin = tl.program_id(0) * size
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_whole = begin + size <= count
    first = tl.load(sorted_blocks + begin, is_whole, 0)
    if first == tl.load(sorted_blocks + begin + size - 1, is_whole, -1):
        total = _sum_terms(
            terms, begin, size, size, 0, inputs, input_stride // VECTOR * VECTOR, columns, hidden,
            PRECISION, BLOCK_TERMS,
        )  # fmt: skip
        tl.store(
            _window_sums(sums, tl.program_id(0), columns, hidden),
            total,
            (columns < hidden)[None, :],
        )


@triton.jit(do_not_specialize=["classes", "windows", "input_stride"])
def _sparse_wgrad(
    terms: SortedTerms,
    classes: tl.tensor,
    windows: tl.tensor,
    inputs: "tl.tensor | None",
    input_stride: tl.tensor,
    hidden: tl.tensor,
    sums: tl.tensor,
    smoothing: SmoothingTerm,  # None unless SMOOTHED
    out: tl.tensor,
    SMOOTHED: tl.constexpr,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    begin, end = tl.load(terms.starts + block), tl.load(terms.starts + block + 1)
    size = _window_size(terms, classes, windows)[0]
    first_window = tl.cdiv(begin, size)
    gap = tl.maximum(end // size - first_window, 0) * size
    total = _sum_terms(
        terms, begin, end - begin - gap, first_window * size - begin, gap, inputs,
        input_stride // VECTOR * VECTOR, columns, hidden, PRECISION, BLOCK_TERMS,
    )  # fmt: skip
    rows, valid = block * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES), (columns < hidden)[None, :]
    for window in tl.range(first_window, end // size, num_stages=1):
        total += load_wide(_window_sums(sums, window, columns, hidden), valid)
    if SMOOTHED:
        term = load_wide(smoothing.input_sum + columns[None, :], valid)
        if smoothing.weights is not None:
            term *= load_wide(smoothing.weights + rows, rows < classes)[:, None]
        total -= term
    out += rows.to(tl.int64)[:, None] * hidden + columns[None, :]
    store_narrow(out, total, (rows < classes)[:, None] & valid)


def sparse_wgrad(
    terms: SortedTerms,
    sorted_blocks: Array,  # only the first launch reads it
    inputs: Array | None,  # X, with dense rows; None stands for a column of ones
    sums: Array,  # scratch: (windows, BLOCK_CLASSES, H)
    smoothing: SmoothingTerm | None,
    out: Array,  # dW, or the bias gradient
    precision: str,  # "bfloat16", "tf32" or "ieee"
) -> tuple[Launch, Launch]:
    hidden, stride, windows, blocks = 1, 0, _BIAS, _BIAS
    if inputs is not None:
        hidden, stride = inputs.shape[1], inputs.stride(0)
        windows, blocks = (_IN_FLOAT32,) * 2 if precision == "ieee" else (_WINDOWS, _BLOCKS)
    arguments = (terms, len(out), len(sums), inputs, stride, hidden, sums)
    # Told this, Triton loads whole vectors, and compiles no kernel for the stride itself.
    constants = {"VECTOR": 16 if hidden % 16 == stride % 16 == 0 else 1, "PRECISION": precision}
    sum_windows = Launch(
        _sum_windows, windows.grid(len(sums), hidden), *arguments, sorted_blocks, **constants,
        **windows.constants(),
    )  # fmt: skip
    return sum_windows, Launch(
        _sparse_wgrad, blocks.grid(len(terms.starts) - 1, hidden), *arguments, smoothing, out,
        SMOOTHED=smoothing is not None, **constants, **blocks.constants(),
    )  # fmt: skip
