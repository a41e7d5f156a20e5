"""Argument checks. Each error names the argument and what was given."""

import math
from typing import Any, get_args

import torch
from torch import Tensor

from flce.options import Backend, Options, Reduction

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_REDUCTIONS, _BACKENDS = get_args(Reduction), get_args(Backend)


def check_tensor(
    name: str,
    value: Any,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    shape: tuple[int, ...] | None = None,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if value.dtype not in dtypes:
        allowed = ", ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have one of the dtypes {allowed}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {value.device}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def check_head(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> torch.dtype:
    """Return the dtype of the matrix products: what `F.linear` would compute in."""
    check_tensor("input", input, FLOATS)
    check_tensor("linear_weight", linear_weight, FLOATS, input.device)
    if linear_weight.ndim != 2 or linear_weight.numel() == 0:
        raise ValueError(
            "linear_weight must have shape (vocabulary, hidden) and not be empty, "
            f"got {tuple(linear_weight.shape)}"
        )
    if input.ndim == 0 or input.shape[-1] != linear_weight.shape[1]:
        raise ValueError(
            f"input must have shape (..., {linear_weight.shape[1]}) to match linear_weight's "
            f"{tuple(linear_weight.shape)}, got {tuple(input.shape)}"
        )
    if linear_bias is not None:
        check_tensor("linear_bias", linear_bias, FLOATS, input.device, linear_weight.shape[:1])
    dtype = _after_autocast(input)
    for name, tensor in (("linear_weight", linear_weight), ("linear_bias", linear_bias)):
        if tensor is not None and _after_autocast(tensor) != dtype:
            raise TypeError(
                f"{name} must have the input's dtype, {input.dtype}, got {tensor.dtype}"
            )
    return dtype


def _after_autocast(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    if tensor.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def check_criterion(
    input: Tensor, vocab: int, target: Tensor, weight: Tensor | None, token_weights: Tensor | None
) -> None:
    check_tensor("target", target, _INTEGERS, input.device, input.shape[:-1])
    if weight is not None:
        check_tensor("weight", weight, FLOATS, input.device, (vocab,))
        _check_constant("weight", weight)
    if token_weights is not None:
        dtypes = (*FLOATS, *_INTEGERS, torch.bool)
        check_tensor("token_weights", token_weights, dtypes, input.device, target.shape)
        _check_constant("token_weights", token_weights)


def _check_constant(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient, but got a tensor that requires one; detach it")


def check_divisor(divisor: float | Tensor | None, reduction: str, device: torch.device) -> None:
    if divisor is None:
        return
    if reduction != "mean":
        raise ValueError(f"divisor needs reduction='mean', got reduction={reduction!r}")
    if not isinstance(divisor, Tensor):
        check_positive("divisor", divisor)
        return
    check_tensor("divisor", divisor, (*FLOATS, *_INTEGERS), device)
    if divisor.numel() != 1:
        raise ValueError(f"divisor must hold one number, got shape {tuple(divisor.shape)}")
    _check_constant("divisor", divisor)


def check_labels_on_cpu(target: Tensor, vocab: int, ignore_index: int) -> None:
    """On a GPU this would wait for the device, so the kernels assert instead."""
    if target.device.type == "cpu":
        bad = target[((target < 0) | (target >= vocab)) & (target != ignore_index)]
        if bad.numel():
            raise IndexError(
                f"target must hold classes in [0, {vocab}) or ignore_index ({ignore_index}), "
                f"got {int(bad[0])}"
            )


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {value!r}")


def check_positive(name: str, value: float) -> None:
    _check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def check_fraction(name: str, value: float) -> None:
    _check_number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def check_options(options: Options) -> None:
    _check_choice("reduction", options.reduction, _REDUCTIONS)
    _check_choice("backend", options.backend, _BACKENDS)
    if not _is_integer(options.ignore_index):
        raise TypeError(f"ignore_index must be an integer, got {options.ignore_index!r}")
    check_fraction("label_smoothing", options.label_smoothing)
    check_positive("logit_scale", options.logit_scale)
    if options.softcap is not None:
        check_positive("softcap", options.softcap)
    _check_number("z_loss", options.z_loss)
    if not 0 <= options.z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {options.z_loss}")
    check_flag("return_stats", options.return_stats)
    check_flag("recompute", options.recompute)
    _check_chunk_size(options.chunk_size)
    _check_accum_dtype(options.accum_dtype, options.compute_dtype)


def _check_chunk_size(chunk_size: Any) -> None:
    if chunk_size is None or (_is_integer(chunk_size) and chunk_size > 0):
        return
    error = ValueError if _is_integer(chunk_size) or isinstance(chunk_size, str) else TypeError
    raise error(f"chunk_size must be a positive integer, 'auto' or None, got {chunk_size!r}")


def _check_accum_dtype(accum_dtype: Any, compute_dtype: torch.dtype) -> None:
    if accum_dtype is None:
        return
    if not isinstance(accum_dtype, torch.dtype):
        raise TypeError(f"accum_dtype must be a torch.dtype or None, got {accum_dtype!r}")
    # float16 lacks the range to sum gradients that the loss scale has not reached yet.
    allowed = [torch.float64 if compute_dtype == torch.float64 else torch.float32]
    if compute_dtype == torch.bfloat16:
        allowed.append(torch.bfloat16)
    if accum_dtype not in allowed:
        raise ValueError(
            f"accum_dtype must be None or one of {allowed} for {compute_dtype} products, "
            f"got {accum_dtype}"
        )
