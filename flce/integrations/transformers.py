"""`patch` and `unpatch`: the fused loss inside any causal LM of `transformers`.

The model's own forward runs unchanged. Only its head is swapped for the length of the call, for one
that returns `LazyLogits`, so label shifts, auxiliary losses and logit scales stay the model's.
"""

import inspect
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flce.integrations.lazy_logits import FusionError, LazyLogits
from flce.options import Backend, ChunkSize

Model = TypeVar("Model", bound=nn.Module)
_ATTRIBUTE = "_flce_forward"


def patch(
    model: Model,
    *,
    loss_only: bool = False,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Model:
    """Make this model compute its training loss with `linear_cross_entropy`, and return it.

    In training mode, a call with labels then returns the same loss and no logits. Patching again
    replaces the options.

    Args:
        model: A causal LM of `transformers`, or a wrapper around one.
        loss_only: Do the same in evaluation mode, where the model otherwise gives real logits.

    The other arguments are those of `linear_cross_entropy`.
    """
    causal_lm = _find_causal_lm(model)
    _plain_head(causal_lm)
    if _ATTRIBUTE not in vars(causal_lm):
        causal_lm.forward = vars(causal_lm)[_ATTRIBUTE] = _FusedForward(causal_lm)
    forward = vars(causal_lm)[_ATTRIBUTE]
    forward.loss_only = loss_only
    forward.options = {
        "chunk_size": chunk_size,
        "accum_dtype": accum_dtype,
        "recompute": recompute,
        "backend": backend,
    }
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. One that is not patched stays as it is."""
    for module in model.modules():
        if _ATTRIBUTE not in vars(module):
            continue
        forward: Any = vars(module).pop(_ATTRIBUTE)
        forward.options = None  # it may live on inside a wrapper that was put around it later
        if module.forward == forward:
            del module.forward
            if forward.replaced is not None:
                module.forward = forward.replaced
    return model


def _find_causal_lm(model: nn.Module) -> Any:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        # Asked of the class, since wrappers pass on the attributes of what they wrap.
        if hasattr(type(module), "get_output_embeddings"):
            causal_lm: Any = module
            if causal_lm.get_output_embeddings() is not None:
                return causal_lm
    raise TypeError(
        f"model must be a transformers model with an LM head, got {type(model).__name__}"
    )


def _plain_head(causal_lm: Any) -> nn.Linear:
    head = causal_lm.get_output_embeddings()
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise FusionError(
            f"flce.patch needs the LM head to be a plain nn.Linear, got {kind} with a forward of "
            "its own; keep adapters, quantization and offloading off the head, or unpatch the model"
        )
    return head


class _FusedForward:
    """A model's `forward`. It is no hook because PEFT calls `forward` directly, and no closure so
    that the model still pickles."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.replaced = model, vars(model).get("forward")
        self.loss_only = False
        self.options: dict[str, Any] | None = None
        names = list(inspect.signature(model.forward).parameters)
        self.labels_at = names.index("labels") if "labels" in names else len(names)

    @property
    def __wrapped__(self) -> Any:  # trainers read the signature to pick their inputs
        return self.replaced or type(self.model).forward.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, forward = self.model, self.__wrapped__
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if self.options is None or not (model.training or self.loss_only):
            return forward(*args, **kwargs)
        if labels is None:
            if model.training and torch.is_grad_enabled():
                warnings.warn(
                    "flce.patch: a training call without labels computes the full logits. "
                    "Trainer withholds them under label_smoothing_factor or compute_loss_func.",
                    stacklevel=2,
                )
            return forward(*args, **kwargs)

        lazy_head = _LazyHead(self.options)
        lazy_head.install(model)
        try:
            output = forward(*args, **kwargs)
        finally:
            lazy_head.remove()
        if not lazy_head.called:
            raise FusionError(
                f"{type(model).__name__} makes its logits without calling its LM head, so "
                "flce.patch cannot fuse its loss; call flce.unpatch(model)"
            )
        return _without_logits(output)


class _LazyHead:
    """The head's `forward` for one call. torch.compile cannot trace the swap, and breaks there."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.called = options, False

    @torch._disable_dynamo
    def install(self, model: nn.Module) -> None:
        # Looked up on every call: resizing the embeddings or adding an adapter replaces it.
        self.head = _plain_head(model)
        vars(self.head)["forward"] = self

    @torch._disable_dynamo
    def remove(self) -> None:
        del vars(self.head)["forward"]

    def __call__(self, input: Tensor) -> Any:
        self.called = True
        return LazyLogits.of(input, self.head, self.options)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, LazyLogits) else value for value in output)
    return type(output)(
        **{name: value for name, value in output.items() if not isinstance(value, LazyLogits)}
    )
