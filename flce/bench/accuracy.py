"""The error of a loss and its gradients, against plain PyTorch in a wider dtype."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from flce.bench.errors import BenchError
from flce.bench.measure import Step
from flce.bench.workloads import Inputs, Mode, loss_step

DRAWS = 16  # of gradients that are right only on average
_SLICE_BYTES = 2**30  # of logits

Function = Callable[..., Any]  # returns a tensor, or a tuple whose first one is the loss
Results = dict[str, Tensor]  # a scalar "loss", "output i", and input i's "gradient i", from 1


def loss_case(
    function: Function,
    reference: Function,
    inputs: Inputs,
    calibration: Step,
    mode: Mode = "full",
    **options: Any,
) -> dict[str, Any]:
    """Return the arguments of `gate` for `function(*inputs)`. `options` are those of `errors`."""
    return {
        "step": loss_step(function, inputs, mode),
        "calibration": calibration,
        "errors": functools.partial(errors, function, reference, inputs, mode, **options),
    }


def errors(
    function: Function,
    reference: Function,
    inputs: Inputs,
    mode: Mode = "full",
    *,
    sampled: bool = False,
    dtype: torch.dtype = torch.float32,
    per_token: Collection[int] | None = None,
) -> dict[str, float]:
    """Return the relative error of each output and gradient of `function(*inputs)`.

    Args:
        reference: The same function in plain PyTorch. It gets a slice of the tokens at a time,
            so a scalar must be a mean over the counted tokens. In place of indices it returns the
            scores that they rank, and the indices are judged by the scores that they pick.
        sampled: Also return the error of each gradient's mean over `DRAWS` calls.
        dtype: That of the reference's floating-point inputs.
        per_token: The inputs with one row a token. By default, those as long as the first.
    """
    if per_token is None:
        per_token = [at for at, x in enumerate(inputs) if x.shape[:1] == inputs[0].shape[:1]]
    ours = results_of(function, inputs, mode)
    indices = {name: x for name, x in ours.items() if not x.is_floating_point()}
    expected = reference_results(reference, inputs, per_token, mode, dtype, indices)
    if ours.keys() != expected.keys():
        raise BenchError(f"the function gives {list(ours)}, but its reference {list(expected)}")
    for name in indices:
        ours[name], expected[name] = expected[name].unbind(-1)
    found = relative_errors(ours, expected)
    if sampled:
        gradients = {name: x for name, x in ours.items() if name.startswith("gradient")}
        means = mean_of_draws(gradients, lambda: results_of(function, inputs, mode), DRAWS)
        found |= {f"{x}, mean of {DRAWS}": y for x, y in relative_errors(means, expected).items()}
    return found


def results_of(function: Function, inputs: Inputs, mode: Mode = "full") -> Results:
    """Return the outputs and, if `mode` has a backward, the gradients of the loss's sum."""
    with torch.set_grad_enabled(mode != "no-grad-forward"):
        outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    results = {f"output {at + 1}" if at or x.ndim else "loss": x for at, x in enumerate(outputs)}
    leaves = {f"gradient {at + 1}": x for at, x in enumerate(inputs) if x.requires_grad}
    if leaves and mode in ("full", "backward"):
        loss = outputs[0]
        gradients = torch.autograd.grad(loss, list(leaves.values()), torch.ones_like(loss))
        results.update(zip(leaves, gradients, strict=True))
    return {name: x.detach() for name, x in results.items()}


def reference_results(
    reference: Function,
    inputs: Inputs,
    per_token: Collection[int],
    mode: Mode = "full",
    dtype: torch.dtype = torch.float32,
    indices: Mapping[str, Tensor] | None = None,
) -> Results:
    """Run `reference` in `dtype` over slices of the tokens, since all the logits may not fit.

    An output that `indices` names becomes pairs: the score that an index picks, and the right one.
    """

    def widened(x: Tensor) -> Tensor:
        return x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x

    shared = {at: widened(x) for at, x in enumerate(inputs) if at not in per_token}
    summed = {f"gradient {at + 1}" for at in shared}
    parts: dict[str, list[Tensor]] = collections.defaultdict(list)
    for rows, share in _slices(inputs, per_token, _SLICE_BYTES // dtype.itemsize):
        sliced = tuple(
            shared[at] if at in shared else widened(x[rows]) for at, x in enumerate(inputs)
        )
        with _without_tf32():
            results = results_of(functools.partial(_weighted, reference, share), sliced, mode)
        for name, value in results.items():
            if not share:  # a mean of nothing may be NaN
                value = value.nan_to_num()
            if indices and name in indices:
                ids = indices[name][rows].reshape(len(value), -1).long()
                picked = value.gather(1, ids.clamp(0, value.shape[1] - 1))
                value = torch.stack([picked, value.topk(ids.shape[1]).values], -1)
            if parts[name] and (name in summed or not value.ndim):
                value = parts[name].pop() + value
            parts[name].append(value)
    return {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in parts.items()}


def _slices(
    inputs: Inputs, per_token: Collection[int], most_logits: int
) -> Iterator[tuple[slice, float]]:
    """Yield each slice of the tokens, with its share of the counted ones."""
    target = inputs[max(per_token)]
    counted = torch.ones(len(target))
    if not target.is_floating_point():
        counted = (target != -100).reshape(len(target), -1).sum(1).cpu()
    if not (total := int(counted.sum())):
        raise BenchError("every label of the workload is ignored; lower --ignored")
    classes = max(max(x.shape[at in per_token :], default=1) for at, x in enumerate(inputs))
    first = inputs[0]  # hidden states, logits or token ids, perhaps in sequences
    tokens_a_row = (first.shape[1:-1] if first.is_floating_point() else first.shape[1:]).numel()
    step = max(1, most_logits // (classes * tokens_a_row))
    for start in range(0, len(target), step):
        rows = slice(start, start + step)
        yield rows, int(counted[rows].sum()) / total


def _weighted(reference: Function, share: float, *inputs: Tensor) -> list[Tensor]:
    """Turn a slice's means into its part of the whole means."""
    outputs = reference(*inputs)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [x if x.ndim else x * share for x in outputs]


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def mean_of_draws(first: Results, draw: Callable[[], Results], draws: int) -> Results:
    totals = {name: x.to(torch.float32, copy=True) for name, x in first.items()}
    for _ in range(draws - 1):
        results = draw()
        for name, total in totals.items():
            total += results[name]
    return {name: total.div_(draws) for name, total in totals.items()}


def relative_errors(results: Results, expected: Results) -> dict[str, float]:
    """Return the norm of each difference, over that of the expected value."""
    norm = torch.linalg.vector_norm
    for name, x in results.items():
        if x.shape != (shape := expected[name].shape):
            raise BenchError(f"{name} has the shape {tuple(x.shape)}, not {tuple(shape)}")
    return {
        name: float(norm(x - expected[name]) / norm(expected[name])) for name, x in results.items()
    }
