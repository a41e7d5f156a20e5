"""What a pass returns, on any route. The shapes here may be a compiler's symbols."""

from collections.abc import Mapping
from typing import Any

import torch

from flce.operands import GRADIENTS, Wanted
from flce.options import BaseOptions, DivergenceOptions, Options
from flce.plan.spec import Shaped

Shapes = dict[str, tuple[tuple[Any, ...], torch.dtype]]
_TRAINED = ("input", "linear_weight", "linear_bias")


def stores_gradients(has_head: bool, wanted: Wanted, options: Any, with_budget: bool) -> bool:
    """Return whether forward makes the gradients, so that backward only has to scale them."""
    if not any(wanted) or options.checkpoint == "forward":
        return False
    if isinstance(options, DivergenceOptions):
        # In float16, gradients made ahead of the loss scale would underflow.
        return options.reduction != "none" and options.compute_dtype != torch.float16
    if options.has_picks:  # a row of dX then has K gradients to wait for
        return False
    if with_budget and options.compute_dtype == torch.float16:  # it would store them in float32
        return False
    # A row of dX belongs to one token, so that token's own grad_output can still scale it.
    only_input = not any(wanted[1:])
    return has_head and (only_input or not (options.recompute or options.reduction == "none"))


def result_shapes(
    operands: Mapping[str, Shaped], wanted: Wanted, options: BaseOptions, stores: bool | None = None
) -> Shapes:
    """Return the members of `Results` that a pass makes: backward's, if given a grad_output.

    Only a call that nothing traces may store its gradients, or not, by its number of tokens.
    """
    if "grad_output" in operands:
        return gradient_shapes(operands, wanted)
    tokens, wide = tuple(operands["input"].shape[:-1]), options.loss_dtype
    reduced = tokens if options.reduction == "none" else ()
    if stores is None:
        stores = stores_gradients("linear_weight" in operands, wanted, options, options.has_budget)
    shapes: Shapes = {"loss": (reduced, wide)}
    if "picks" in operands:
        shapes["loss"] = (tuple(operands["picks"].shape), wide)
    if stores or options.reduction == "mean":
        shapes["scale"] = ((), wide)
    if isinstance(options, Options):
        shapes["softmax"] = ((*tokens, 3), wide)
        if options.return_stats or options.scores:
            shapes |= {"lse": (tokens, wide), "argmax": (tokens, torch.int64)}
        if options.return_stats:
            shapes |= {"z_loss": (reduced, wide), "counted": ((), torch.int64)}
        if options.entropy:
            shapes["entropy"] = (tokens, wide)
    if not stores:
        return shapes
    gradients = gradient_shapes(operands, wanted)
    if options.compute_dtype != torch.float16:
        return shapes | gradients
    # No one scale is safe for a float16 sum before the loss scale is known.
    widened = {name: (shape, wide) for name, (shape, _) in gradients.items()}
    return {**shapes, **widened, "unit": ((), wide)}


def gradient_shapes(operands: Mapping[str, Shaped], wanted: Wanted) -> Shapes:
    return {
        gradient: (tuple(operands[name].shape), operands[name].dtype)
        for gradient, name, is_wanted in zip(GRADIENTS, _TRAINED, wanted, strict=True)
        if is_wanted
    }
