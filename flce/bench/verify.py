"""Compare a provider with eager PyTorch before it is timed."""

import torch
from torch import Tensor

from flce.bench.errors import BenchError
from flce.bench.workloads import Inputs, LossFunction, Operation, Workload, copy_of

# Wide enough for peers that round or approximate, and far too tight for a wrong gradient.
LARGEST_ERROR = 0.05
DRAWS = 16  # of a provider whose gradients are right only on average
_LOGITS_A_SLICE = 2**28


def results_of(function: LossFunction, inputs: Inputs) -> list[Tensor]:
    """Return the loss and its gradients. The inputs are copied, as some peers overwrite them."""
    inputs = copy_of(inputs)
    loss = function(*inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, leaves, torch.ones_like(loss))]


def eager_results(operation: Operation, workload: Workload, inputs: Inputs) -> list[Tensor]:
    """Run eager in float32 over slices of the tokens, since all the logits may not fit."""
    eager, counted = operation.providers["eager"](workload), inputs[-1] != -100
    wide = [x.detach().float() if x.is_floating_point() else x for x in inputs]
    differentiable = [at for at, tensor in enumerate(inputs) if tensor.requires_grad]
    gradients = {at: torch.zeros_like(wide[at]) for at in differentiable}
    losses, step = [], max(1, _LOGITS_A_SLICE // workload.vocab)
    for start in range(0, workload.tokens, step):
        rows = slice(start, start + step)
        parts = [rows if at in operation.per_token else slice(None) for at in range(len(inputs))]
        sliced = [
            x[part].requires_grad_(at in differentiable)
            for at, (x, part) in enumerate(zip(wide, parts, strict=True))
        ]
        loss = eager(*sliced)
        if not loss.ndim:  # a mean, over this slice's counted tokens
            if not counted[rows].any():
                continue
            loss = loss * counted[rows].sum() / counted.sum()
        losses.append(loss.detach())
        slice_gradients = torch.autograd.grad(loss.sum(), [sliced[at] for at in differentiable])
        for at, gradient in zip(differentiable, slice_gradients, strict=True):
            gradients[at][parts[at]] += gradient
    if not losses:
        raise BenchError("every label of the workload is ignored; lower --ignored")
    return [torch.cat(losses) if losses[0].ndim else torch.stack(losses).sum(), *gradients.values()]


def verify(function: LossFunction, inputs: Inputs, expected: list[Tensor], draws: int = 1) -> float:
    """Return one call's largest relative error among the loss and the gradients.

    Raise if the mean of `draws` calls is wrong.
    """
    results = results_of(function, inputs)
    of_one_call = _errors(results, expected)
    for _ in range(draws - 1):
        results = [
            x.float() + y for x, y in zip(results, results_of(function, inputs), strict=True)
        ]
    errors = _errors([x / draws for x in results], expected) if draws > 1 else of_one_call
    for at, error in enumerate(errors):
        if not error <= LARGEST_ERROR:
            what = f"gradient {at}" if at else "the loss"
            raise BenchError(f"disagrees with eager: {what} is off by {error:.2g} of its norm")
    return max(of_one_call)


def _errors(results: list[Tensor], expected: list[Tensor]) -> list[float]:
    return [
        float(torch.linalg.vector_norm(ours - theirs) / torch.linalg.vector_norm(theirs))
        for ours, theirs in zip(results, expected, strict=True)
    ]
