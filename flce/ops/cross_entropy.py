"""Cross-entropy for callers that already hold logits."""

import dataclasses
import functools
import warnings
from typing import Any, Literal, overload

import torch
from torch import Tensor

from flce.backends import logits
from flce.operands import Criterion, TokenResults
from flce.ops import checks
from flce.ops.criterion import run_criterion
from flce.ops.operator import Dtypes, Forward, LossOperator, Tensors, as_rows
from flce.ops.reduction import LossStats
from flce.options import Backend, Options, Reduction


class _CrossEntropy(LossOperator[Options]):
    def stores(self, needed: list[bool], options: Options) -> bool:
        return False

    def forward(
        self, tensors: Tensors, options: Options, upstream: Tensor | None, wanted: Dtypes
    ) -> Forward:
        input, target, weight, token_weights = tensors
        checks.check_labels_on_cpu(target, input.shape[1], options.ignore_index)
        criterion = Criterion.of(target, weight, token_weights, options)
        return Forward(*logits.forward(input, criterion, options)[:3])

    def backward(
        self, tensors: Tensors, options: Options, state: Tensor, upstream: Tensor, wanted: Dtypes
    ) -> Tensors:
        input, target, weight, token_weights = tensors
        criterion = Criterion.of(target, weight, token_weights, options)
        return [logits.backward(input, criterion, options, state, upstream)]

    def traced_backward(
        self,
        tensors: Tensors,
        options: Options,
        state: Tensor,
        upstream: Tensor,
        needed: list[bool],
        floats: Tensor | None,
    ) -> Tensors:
        if not options.inplace_backward:
            return super().traced_backward(tensors, options, state, upstream, needed, floats)
        input = tensors[0].detach()
        arguments = (input, *tensors[1:], state, upstream, *self.values(options))
        if floats is None:
            _OVERWRITE(*arguments)
        else:
            _OVERWRITE_SCHEDULED(*arguments, floats)
        return [input]

    def backward_options(self, options: Options) -> Options:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks
        if not options.inplace_backward or hooks(False) is None:
            return options
        warnings.warn(
            "flce.cross_entropy gives the gradient a buffer of its own, despite inplace_backward: "
            "under activation checkpointing or other saved-tensor hooks, autograd would not "
            "notice that another operation's saved logits were overwritten",
            stacklevel=2,
        )
        return dataclasses.replace(options, inplace_backward=False)

    def empty_forward(self, tensors: Tensors, options: Options) -> Forward:
        return Forward(*TokenResults.empty(tensors[1], options)[:3])


OPERATOR = _CrossEntropy(
    "cross_entropy",
    Options,
    trained="Tensor input",
    constant="Tensor target, Tensor? weight, Tensor? token_weights",
)


def _overwrite_with_gradient(*arguments: Any) -> None:
    tensors, state, upstream, options = OPERATOR.split(arguments, read_floats=True)
    (gradient,) = OPERATOR.backward(tensors, options, state, upstream, ())
    if gradient.data_ptr() != tensors[0].data_ptr():  # the kernels had to copy this layout
        tensors[0].copy_(gradient)


def _overwriting_op(name: str, more: str, tags: list[torch.Tag]) -> Any:
    tensors = OPERATOR.tensor_schema.replace("Tensor", "Tensor(a!)", 1)
    schema = f"({tensors}, Tensor state, Tensor upstream, {OPERATOR.option_schema}{more}) -> ()"
    return torch.library.custom_op(
        f"flce::{name}", _overwrite_with_gradient, mutates_args=["input"], schema=schema, tags=tags
    )


_OVERWRITE = _overwriting_op("cross_entropy_backward_", "", [])
_OVERWRITE_SCHEDULED = _overwriting_op(
    "cross_entropy_backward_scheduled_", ", Tensor floats", [torch.Tag.cudagraph_unsafe]
)


_remembered_options = functools.lru_cache(maxsize=64, typed=True)(checks.make_options)


@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, return_stats: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, return_stats: Literal[True], **options: Any
) -> LossStats: ...
def cross_entropy(  # type: ignore[misc]
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    divisor: float | Tensor | None = None,
    return_stats: bool = False,
    inplace_backward: bool = False,
    backend: Backend = "auto",
) -> Tensor | LossStats:
    """Compute the cross-entropy of logits, reading them once each way.

    Args:
        input: Logits, `(..., V)`. Unlike in `F.cross_entropy`, the classes are always last.
        target: Class indices, `(...)`.
        inplace_backward: Write the gradient over the logits. Autograd then refuses any later use
            of their saved values, a second backward included.

    The other arguments, and the result, are those of `linear_cross_entropy`.
    """
    checks.check_classes("input", input)
    checks.check_criterion(input, input.shape[-1], target, weight, token_weights)
    divisor = checks.checked_divisor(divisor, reduction, input.device)
    values = {
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "z_loss": z_loss,
        "return_stats": return_stats,
        "inplace_backward": inplace_backward,
        "backend": backend,
    }
    if torch.compiler.is_compiling():
        options = checks.make_options(Options, input.dtype, **values)
    else:
        try:  # on narrow rows, building and checking the options takes as long as the kernel
            options = _remembered_options(Options, input.dtype, **values)
        except TypeError:  # an unhashable value, which the checks will name
            options = checks.make_options(Options, input.dtype, **values)
    if options.inplace_backward and torch._C._are_functorch_transforms_active():
        raise ValueError("inplace_backward must be False under torch.func's transforms, got True")
    return run_criterion(
        OPERATOR, [as_rows(input)], target, weight, token_weights, divisor, options
    )
