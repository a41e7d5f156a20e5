"""Argument checks. Each error names the argument and what was given."""

import functools
import math
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor

from flce.ops import limits
from flce.ops.sharded_heads import check_whole
from flce.options import (
    Backend,
    BaseOptions,
    DivergenceOptions,
    Options,
    Reduction,
    fp8_refusal,
)
from flce.plan.sampled import samples_to_draw

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
OptionsT = TypeVar("OptionsT", Options, DivergenceOptions)
_LARGEST_INTEGER = 2**62  # an operator's integers have 64 bits
_REDUCTIONS, _BACKENDS = get_args(Reduction), get_args(Backend)
_PRECISIONS = (None, "fp8", "sampled")
_SAMPLES = tuple(2**power for power in range(4, 13))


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


def check_head(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    names: tuple[str, str, str] = ("input", "linear_weight", "linear_bias"),
    device: torch.device | None = None,
) -> tuple[torch.dtype, bool]:
    """Return the dtype that `F.linear` would compute in, and whether autocast chooses it."""
    input_name, weight_name, bias_name = names
    check_tensor(input_name, input, FLOATS, device)
    for name, parameter in ((weight_name, weight), (bias_name, bias)):
        if isinstance(parameter, Tensor):
            check_whole(name, parameter)
    check_tensor(weight_name, weight, FLOATS, input.device)
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(
            f"{weight_name} must have shape (vocabulary, hidden) and not be empty, "
            f"got {tuple(weight.shape)}"
        )
    if input.ndim == 0 or input.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{input_name} must have shape (..., {weight.shape[1]}) to match {weight_name}'s "
            f"{tuple(weight.shape)}, got {tuple(input.shape)}"
        )
    limits.check_rows(input, weight)
    if bias is not None:
        check_tensor(bias_name, bias, FLOATS, input.device, weight.shape[:1])
    autocast = _autocast_dtype(input)
    dtype = _cast_by(autocast, input)
    # The bias is added in float32 anyway, so a 16-bit head may have a wide one.
    for name, tensor, also in ((weight_name, weight, dtype), (bias_name, bias, torch.float32)):
        allowed = (dtype,) if dtype == torch.float64 else (dtype, also)
        if tensor is not None and _cast_by(autocast, tensor) not in allowed:
            raise TypeError(
                f"{name} must have the dtype of {input_name}, {input.dtype}, got {tensor.dtype}"
            )
    return dtype, autocast is not None


def check_classes(name: str, value: Tensor) -> None:
    """Check a tensor whose last dimension is the classes."""
    check_tensor(name, value, FLOATS)
    if value.ndim == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name} must have shape (..., classes), got {tuple(value.shape)}")
    limits.check_rows(value)


def check_target(target: Tensor, input: Tensor) -> None:
    check_tensor("target", target, _INTEGERS, input.device, input.shape[:-1])


def has_k_targets(target: Tensor, input: Tensor) -> bool:
    """Check a target that may have one more dimension than the tokens."""
    check_tensor("target", target, _INTEGERS, input.device)
    tokens, has_more = input.shape[:-1], target.ndim == input.ndim
    if (target.shape[:-1] if has_more else target.shape) != tokens:
        raise ValueError(
            f"target must have shape {tuple(tokens)}, or one more dimension of K ids a token, "
            f"got {tuple(target.shape)}"
        )
    if has_more and target.shape[-1] == 0:
        raise ValueError(f"target must hold at least one id a token, got {tuple(target.shape)}")
    if has_more:
        limits.check_k_targets(target)
    return has_more


def pop_temperatures(values: dict[str, Any], input: Tensor) -> Tensor | None:
    """Take a tensor `temperature` out of the options, and return it with one value a token."""
    if not isinstance(values.get("temperature"), Tensor):
        return None
    temperatures: Tensor = values.pop("temperature")
    check_tensor("temperature", temperatures, FLOATS, input.device)
    _check_constant("temperature", temperatures)
    tokens, own = input.shape[:-1], temperatures.shape
    fits = len(own) == len(tokens) and all(
        a == b or a == 1 for a, b in zip(own, tokens, strict=True)
    )
    if not fits and len(own) > 0:
        raise ValueError(
            f"temperature must have shape {tuple(tokens)}, with perhaps a 1 for any size, "
            f"got {tuple(own)}"
        )
    return temperatures.detach().expand(tokens)


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def _cast_by(autocast: torch.dtype | None, tensor: Tensor) -> torch.dtype:
    return tensor.dtype if autocast is None or tensor.dtype == torch.float64 else autocast


def dtype_under_autocast(tensor: Tensor) -> torch.dtype:
    return _cast_by(_autocast_dtype(tensor), tensor)


def check_criterion(
    input: Tensor, vocab: int, target: Tensor, weight: Tensor | None, token_weights: Tensor | None
) -> None:
    check_target(target, input)
    if weight is not None:
        check_tensor("weight", weight, FLOATS, input.device, (vocab,))
        _check_constant("weight", weight)
    check_token_weights(token_weights, input)


def check_token_weights(token_weights: Tensor | None, input: Tensor) -> None:
    if token_weights is not None:
        dtypes = (*FLOATS, *_INTEGERS, torch.bool)
        check_tensor("token_weights", token_weights, dtypes, input.device, input.shape[:-1])
        _check_constant("token_weights", token_weights)


def _check_constant(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient, but got a tensor that requires one; detach it")


def split_divisor(
    divisor: Any, reduction: str, device: torch.device
) -> tuple[Tensor | None, float | None]:
    """Check the divisor, and return it as one of a tensor and a number."""
    if divisor is None:
        return None, None
    if reduction != "mean":
        raise ValueError(f"divisor needs reduction='mean', got reduction={reduction!r}")
    if not isinstance(divisor, Tensor):
        divisor = plain(divisor)
        check_positive("divisor", divisor)
        return None, divisor
    check_tensor("divisor", divisor, (*FLOATS, *_INTEGERS), device)
    if divisor.numel() != 1:
        raise ValueError(f"divisor must hold one number, got shape {tuple(divisor.shape)}")
    _check_constant("divisor", divisor)
    return divisor, None


def plain(value: Any) -> Any:
    """Return a NumPy scalar as Python's own number, flag or string."""
    if type(value) in (float, int, bool, str) or value is None:
        return value
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def plain_values(**values: Any) -> dict[str, Any]:
    return {name: plain(value) for name, value in values.items()}


def make_options(kind: type[OptionsT], compute_dtype: torch.dtype, **given: Any) -> OptionsT:
    """Return the checked options that a public function's arguments stand for."""
    if not torch.compiler.is_compiling():
        try:  # building and checking them would take a small call as long as its kernels
            return _remembered_options(kind, compute_dtype, **given)
        except TypeError:  # an unhashable value, which the checks will name if it is wrong
            pass
    return _build_options(kind, compute_dtype, **given)


def head_options(
    input: Tensor, weight: Tensor, k_targets: int, compute_dtype: torch.dtype, **given: Any
) -> Options:
    """Return the options of a head's cross-entropy, with the number of samples to draw."""
    options = make_options(Options, compute_dtype, **given)
    if not options.sampled:
        return options
    samples = samples_to_draw(options, options.vocab or len(weight), weight.shape[1], k_targets)
    if samples:
        limits.check_samples(input, samples, k_targets)
    return make_options(Options, compute_dtype, **{**given, "grad_samples": samples})


def _build_options(kind: Any, compute_dtype: torch.dtype, **given: Any) -> Any:
    values = plain_values(**given)
    if values.get("ignore_index", 0) is None:
        del values["ignore_index"]
    if isinstance(values.get("chunk_size"), str) and values["chunk_size"] == "auto":
        values.update(chunk_size=None, least_memory=True)
    values.update(_budget(values.pop("max_scratch", None)))
    values.update(_counting(values.pop("max_counted", None)))
    _check_choice("grad_precision", precision := values.pop("grad_precision", None), _PRECISIONS)
    options = kind(compute_dtype, **values, fp8=precision == "fp8", sampled=precision == "sampled")
    _check_base_options(options)
    if isinstance(options, DivergenceOptions):
        if options.fp8:
            raise fp8_refusal("a divergence's gradient GEMMs have no FP8 form")
        if options.sampled:
            raise ValueError("grad_precision='sampled' serves cross-entropies, not a divergence")
        _check_divergence_options(options)
    else:
        _check_cross_entropy_options(options)
    return options


_remembered_options: Any = functools.lru_cache(maxsize=256, typed=True)(_build_options)


def check_backend_without_head(options: BaseOptions) -> None:
    if options.backend == "cublas":
        raise ValueError("backend must not be 'cublas' where there is no head; use 'triton'")


def check_pytorchs_options(options: Any) -> None:
    if options is not None:
        raise TypeError(
            "options must be None: in place of PyTorch's, pass chunk_size and accum_dtype; "
            f"got {options!r}"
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


def _check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _check_base_options(options: BaseOptions) -> None:
    _check_choice("reduction", options.reduction, _REDUCTIONS)
    _check_choice("backend", options.backend, _BACKENDS)
    if not is_integer(options.ignore_index):
        raise TypeError(f"ignore_index must be an integer, got {options.ignore_index!r}")
    check_positive("temperature", options.temperature)
    check_flag("return_stats", options.return_stats)
    check_flag("recompute", options.recompute)
    _check_chunk_size(options.chunk_size)
    _check_accum_dtype(options.accum_dtype, options.compute_dtype)
    if options.grad_samples is not None:
        _check_grad_samples(options.grad_samples, options.sampled)


def _check_grad_samples(samples: Any, is_sampled: bool) -> None:
    if not (is_integer(samples) and samples in _SAMPLES):
        error = ValueError if is_integer(samples) else TypeError
        raise error(f"grad_samples must be a power of two from 16 to 4096 or None, got {samples!r}")
    if not is_sampled:
        raise ValueError(f"grad_samples={samples} needs grad_precision='sampled'")


def _check_transform(prefix: str, logit_scale: float, softcap: float | None) -> None:
    check_positive(f"{prefix}logit_scale", logit_scale)
    if softcap is not None:
        check_positive(f"{prefix}softcap", softcap)


def _check_divergence_options(options: DivergenceOptions) -> None:
    check_fraction("beta", options.beta)
    check_fraction("cross_entropy_weight", options.cross_entropy_weight)
    _check_transform("student_", options.student_logit_scale, options.student_softcap)
    _check_transform("teacher_", options.teacher_logit_scale, options.teacher_softcap)


def check_teacher_dtype(teacher_name: str, options: DivergenceOptions) -> None:
    if (options.teacher_dtype == torch.float64) != (options.compute_dtype == torch.float64):
        raise TypeError(
            f"{teacher_name} must be float64 exactly when the student is, "
            f"got {options.teacher_dtype} beside {options.compute_dtype}"
        )


def check_same_vocabulary(student: int, teacher: int) -> None:
    if student != teacher:
        larger, rows = ("student", teacher) if student > teacher else ("teacher", student)
        raise ValueError(
            f"student_weight and teacher_weight must have the same vocabulary, got {student} and "
            f"{teacher} rows. If the extra rows are padding, slice the larger head and any bias "
            f"of it: {larger}_weight[:{rows}] makes no copy"
        )


def _check_cross_entropy_options(options: Options) -> None:
    check_fraction("label_smoothing", options.label_smoothing)
    _check_transform("", options.logit_scale, options.softcap)
    _check_number("z_loss", options.z_loss)
    if not 0 <= options.z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {options.z_loss}")
    check_flag("inplace_backward", options.inplace_backward)
    check_flag("entropy", options.entropy)


def _check_chunk_size(chunk_size: Any) -> None:
    if chunk_size is None:
        return None
    if is_integer(chunk_size) and chunk_size > 0:
        return limits.check_limit("chunk_size", chunk_size, limits.MOST_CHUNK_TOKENS)
    error = ValueError if is_integer(chunk_size) or isinstance(chunk_size, str) else TypeError
    raise error(f"chunk_size must be a positive integer, 'auto' or None, got {chunk_size!r}")


def _budget(max_scratch: Any) -> dict[str, Any]:
    if max_scratch is None or (isinstance(max_scratch, str) and max_scratch == "least"):
        return {"least_scratch": max_scratch is not None}
    is_number = is_integer(max_scratch) or isinstance(max_scratch, float)
    if not (is_number and 0 <= max_scratch < math.inf):
        error = ValueError if is_number or isinstance(max_scratch, str) else TypeError
        raise error(f"max_scratch must be a number of bytes, 'least' or None, got {max_scratch!r}")
    return {"max_scratch": min(int(max_scratch), _LARGEST_INTEGER)}


def _counting(max_counted: Any) -> dict[str, Any]:
    if max_counted is None or (isinstance(max_counted, str) and max_counted == "count"):
        return {"counting": "" if max_counted is None else "read"}
    if not (is_integer(max_counted) and 0 <= max_counted <= _LARGEST_INTEGER):
        error = ValueError if is_integer(max_counted) or isinstance(max_counted, str) else TypeError
        raise error(f"max_counted must be a number of tokens, 'count' or None, got {max_counted!r}")
    return {"counting": "promised", "max_counted": max_counted}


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
            f"accum_dtype must be None or one of {allowed} for {compute_dtype} GEMMs, "
            f"got {accum_dtype}"
        )
