"""Elementwise functions that the kernels share, accurate to a few float32 roundings."""

import triton
import triton.language as tl

from flce.kernels.interpreter import fast_reciprocal, narrow, widen
from flce.operands import FLOAT16_UNDERFLOW, Transform

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
# A shift never goes below this, so that a masked logit gives exp(-inf), not exp(-inf + inf).
LOWEST = tl.constexpr(-3.4028234663852886e38)
_FLOAT16_UNDERFLOW = tl.constexpr(FLOAT16_UNDERFLOW)


@triton.jit
def exp(values: tl.tensor) -> tl.tensor:
    return tl.exp2(values * LOG2_E)


@triton.jit
def finite_exponent(values: tl.tensor) -> tl.tensor:
    """Clamp where `exp` is 0 anyway, so that exp(x) * x is 0 for a masked logit, not NaN."""
    return tl.maximum(values, -200.0)


@triton.jit
def log1p(values: tl.tensor) -> tl.tensor:
    rounded = 1.0 + values
    return tl.where(rounded == 1.0, values, tl.log(rounded) * (values / (rounded - 1.0)))


@triton.jit
def one_minus_exp(values: tl.tensor) -> tl.tensor:
    series = 1.0 + values * (1 / 2 + values * (1 / 6 + values * (1 / 24 + values * (1 / 120))))
    return tl.where(values > -0.125, -values * series, 1.0 - exp(values))


@triton.jit
def tanh(values: tl.tensor) -> tl.tensor:
    # The hardware's tanh has only 11 bits. Under a softcap of 30, a logit would be off by 0.015.
    square = values * values
    near_zero = values + values * square * (square * (2 / 15) - 1 / 3)
    elsewhere = 1.0 - 2.0 * fast_reciprocal(1.0 + tl.exp2(values * (2 * LOG2_E)))
    return tl.where(square < 1 / 64, near_zero, elsewhere)


@triton.jit
def transform_logits(
    logits: tl.tensor, classes: tl.tensor, valid: tl.tensor, transform: Transform
) -> tl.tensor:
    """Apply the bias, the scale and the softcap. `tempered` applies the temperatures."""
    if transform.bias is not None:
        bias = widen(tl.load(transform.bias + classes, mask=valid, other=0.0))
        logits += bias
    if transform.scale is not None:
        logits *= transform.scale
    if transform.softcap is not None:
        logits = transform.softcap * tanh(logits * (1.0 / transform.softcap))
        if transform.bias is not None:  # a masked class stays masked
            logits += tl.where(bias == -INFINITY, bias, 0.0)
    return logits


@triton.jit
def transform_stored_logits(
    logits: tl.tensor, classes: tl.tensor, valid: tl.tensor, transform: Transform
) -> tl.tensor:
    """Like `transform_logits`, but a softcap does not hide a logit that overflowed."""
    transformed = transform_logits(logits, classes, valid, transform)
    if transform.softcap is not None:
        transformed = tl.where(logits == INFINITY, logits - logits, transformed)
    return transformed


@triton.jit
def tempered(
    values: tl.tensor, transform: Transform, tokens: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Divide each token's value or row by that token's temperature, if there is one."""
    if transform.temperatures is not None:
        inverse = 1.0 / tl.load(transform.temperatures + tokens, mask=mask, other=1.0)
        values *= inverse[:, None] if len(values.shape) > len(inverse.shape) else inverse
    return values


@triton.jit
def untempered(
    values: tl.tensor, transform: Transform, tokens: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Undo `tempered` under a softcap, since `through_softcap` needs the capped logits."""
    if transform.temperatures is not None and transform.softcap is not None:
        temperatures = tl.load(transform.temperatures + tokens, mask=mask, other=1.0)
        values *= (
            temperatures[:, None] if len(values.shape) > len(temperatures.shape) else temperatures
        )
    return values


@triton.jit
def through_softcap(gradient: tl.tensor, logits: tl.tensor, transform: Transform) -> tl.tensor:
    """Backpropagate through the softcap: multiply by its slope at the capped `logits`."""
    if transform.softcap is not None:
        ratio = logits * (1.0 / transform.softcap)
        slope = 1.0 - ratio * ratio
        if transform.bias is not None:  # a masked class gets a slope of 0
            slope = tl.maximum(slope, 0.0)
        gradient *= slope
    return gradient


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as float32, with 0 where masked."""
    return widen(tl.load(pointers, mask=mask, other=0))


@triton.jit
def without_underflow(residual: tl.tensor) -> tl.tensor:
    """See `FLOAT16_UNDERFLOW`."""
    return tl.where(tl.abs(residual) <= _FLOAT16_UNDERFLOW, 0.0, residual)


@triton.jit
def store_narrow(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Round to the pointers' dtype, store, and return the residual."""
    stored = narrow(values, pointers.dtype.element_ty)
    tl.store(pointers, stored, mask=mask)
    residual = values - widen(stored)
    if stored.dtype == tl.float16:
        residual = without_underflow(residual)
    return tl.where(mask, residual, 0.0)
