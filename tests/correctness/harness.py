"""Routes to test on, inputs to test with, and the comparison with float64 and eager PyTorch."""

import contextlib
import dataclasses
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import flce
from flce import reference
from flce.ops.autograd import wanted_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Relative error of a whole gradient. Its worst element, against its largest, may have twice this.
GRADIENT_BOUND = {
    torch.bfloat16: 6e-3,
    torch.float16: 1e-3,
    torch.float32: 1e-5,
    torch.float64: 1e-12,
}
EXECUTION_OPTIONS = (
    "max_scratch",
    "max_counted",
    "grad_precision",
    "grad_samples",
    "chunk_size",
    "accum_dtype",
    "recompute",
    "backend",
    "inplace_backward",
)


class Route(NamedTuple):
    name: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def backend(self):
        return "triton" if self.name == "fused" else self.name

    @property
    def row_backend(self):
        """For the functions without a head."""
        return "triton" if self.name == "cublas" else self.backend


FUSED = Route("fused", torch.bfloat16)
FUSED_HALF = Route("fused", torch.float16)
CUBLAS = Route("cublas", torch.float32)
CUBLAS_BF16 = Route("cublas", torch.bfloat16)
CUBLAS_HALF = Route("cublas", torch.float16)
PORTABLE = Route("torch", torch.float32)
PORTABLE_BF16 = Route("torch", torch.bfloat16)
PORTABLE_HALF = Route("torch", torch.float16)
COMPILED = Route("compile", torch.bfloat16)
FAST_ROUTES = [FUSED, CUBLAS, PORTABLE]
ALL_DTYPES = [
    FUSED_HALF,
    *FAST_ROUTES,
    CUBLAS_HALF,
    CUBLAS_BF16,
    *(Route("torch", dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
]
UNFUSED_DTYPES = ALL_DTYPES[2:]

both_schedules = pytest.mark.parametrize(
    "recompute", [False, True], ids=["precompute", "recompute"]
)


def on_routes(*routes):
    return pytest.mark.parametrize("route", routes, ids=str, indirect=True)


@dataclasses.dataclass
class Batch:
    input: torch.Tensor
    head: torch.Tensor
    target: torch.Tensor
    bias: torch.Tensor | None = None

    def leaves(self, dtype=None):
        """Return fresh leaves. They share memory and strides with the batch unless cast."""
        tensors = (self.input, self.head, self.bias)
        return [None if t is None else t.detach().to(dtype).requires_grad_() for t in tensors]


def make_batch(dtype, tokens=70, hidden=48, vocab=300, bias=False, ignored=0.25):
    shape = tokens if isinstance(tokens, tuple) else (tokens,)
    target = torch.randint(vocab, shape, device=DEVICE)
    return Batch(
        torch.randn(*shape, hidden, device=DEVICE).to(dtype),
        (torch.randn(vocab, hidden, device=DEVICE) * 2 / hidden**0.5).to(dtype),
        target.masked_fill(torch.rand(shape, device=DEVICE) < ignored, -100),
        (3 * torch.randn(vocab, device=DEVICE)).to(dtype) if bias else None,
    )


def sliced(tensor):
    return torch.stack([tensor, tensor.flip(0)], -1)[..., 0]


def padded(tensor):
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


LAYOUTS = [sliced, padded, misaligned, transposed, expanded]


@contextlib.contextmanager
def poisoned_memory():
    """Fill every `torch.empty` with NaN, so that a value nothing wrote shows in the result."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def loss_and_gradients(loss, leaves, upstream=None):
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss.dtype)
    present = [leaf for leaf in leaves if leaf is not None]
    return [loss.detach(), *torch.autograd.grad(loss, present, upstream)]


def run_flce(batch, backend, upstream=None, **options):
    input, head, bias = leaves = batch.leaves()
    with poisoned_memory():
        loss = flce.linear_cross_entropy(
            input, head, batch.target, linear_bias=bias, backend=backend, **options
        )
        return loss_and_gradients(loss, leaves, upstream)


def planned(batch, backend, **options):
    input, head, bias = batch.leaves()
    options.pop("upstream", None)
    return flce.explain(input, head, batch.target, linear_bias=bias, backend=backend, **options)


def reference_options(options, dtype):
    kept = {name: value for name, value in options.items() if name not in EXECUTION_OPTIONS}
    if kept.get("weight") is not None:
        kept["weight"] = kept["weight"].to(dtype)
    return kept


def run_reference(batch, dtype, upstream=None, **options):
    """Eager PyTorch as trainers use it: the head in `dtype`, the loss in float32 or wider."""
    input, head, bias = leaves = batch.leaves(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    logits = F.linear(input, head, bias).to(wide)
    options = reference_options(options, wide)
    if bias is not None and bias.isneginf().any():
        options["masked"] = bias.isneginf()
    loss = reference.cross_entropy(logits, batch.target, **options)
    return loss_and_gradients(loss, leaves, upstream)


def relative_errors(actual, expected):
    """Return the error by norm and by largest element, each against the tensor's own scale."""
    error, expected = (actual.double() - expected.double()).flatten(), expected.double().flatten()
    if not error.any():
        return 0.0, 0.0
    return float(error.norm() / expected.norm()), float(error.abs().max() / expected.abs().max())


def assert_near(actual, expected, bound, eager=None, what="result"):
    """Allow `bound`, or twice the error of `eager` where that is given and larger."""
    assert actual.shape == expected.shape, what
    limits = [bound, 2 * bound]
    if eager is not None:
        own = relative_errors(eager, expected)
        limits = [max(limit, 2 * error) for limit, error in zip(limits, own, strict=True)]
    errors = relative_errors(actual, expected)
    assert errors[0] <= limits[0], f"{what}: error {errors[0]:.2e} by norm, over {limits[0]:.2e}"
    assert errors[1] <= limits[1], f"{what}: error {errors[1]:.2e} at worst, over {limits[1]:.2e}"


def assert_results(results, batch, route, upstream=None, **options):
    """Compare a loss and its gradients with float64."""
    dtype = route.dtype
    exact = run_reference(batch, torch.float64, upstream, **options)
    eager = run_reference(batch, dtype, upstream, **options)
    loss_dtype = torch.promote_types(dtype, torch.float32)
    assert results[0].dtype == loss_dtype
    assert_near(results[0], exact[0], GRADIENT_BOUND[loss_dtype], what="loss")
    names = ("dX", "dW", "dbias")
    for name, ours, expected, theirs in zip(names, results[1:], exact[1:], eager[1:], strict=False):
        assert_near(ours, expected, GRADIENT_BOUND[dtype], theirs, name)


def assert_bare_bound(results, batch, bound, upstream=None, loss_bound=None, **options):
    """Hold a loss and its gradients to `bound` of float64, with no allowance for eager's error."""
    exact = run_reference(batch, torch.float64, upstream, **options)
    assert len(results) == len(exact)
    assert_near(results[0], exact[0], bound if loss_bound is None else loss_bound, what="loss")
    for name, ours, expected in zip(("dX", "dW", "dbias"), results[1:], exact[1:], strict=False):
        assert_near(ours, expected, bound, what=name)


def check(batch, route, upstream=None, **options):
    results = run_flce(batch, route.backend, upstream, **options)
    assert [r.dtype for r in results[1:]] == [t.dtype for t in batch.leaves() if t is not None]
    assert_results(results, batch, route, upstream, **options)
    return results


def check_operators(operator, call):
    """Run `opcheck` on a loss's custom operator, forward and backward."""
    operands, options, _ = call
    values, wanted = (
        [getattr(options, x) for x in operator.option_names],
        wanted_gradients(operands),
    )
    torch.library.opcheck(operator.op, (*operands, list(wanted), *values))

    results = operator(operands, wanted, options)
    operands = operands._make(x if x is None else x.detach() for x in operands)
    operands = operands._replace(
        softmax=results.softmax, samples=results.samples, grad_output=torch.ones_like(results.loss)
    )
    if operands.gather_ids is not None:
        ones = operands.grad_output
        operands = operands._replace(
            grad_output=ones.sum(-1), gather_logprobs=results.loss.detach(), gather_gradient=ones
        )
    for gradients in {wanted, (*wanted[:2], False)}:
        torch.library.opcheck(operator.op, (*operands, list(gradients), *values))


class Products(TorchDispatchMode):
    """Lists what each pass of a head makes: "loss", "input", "weight" and "bias"."""

    def __init__(self):
        super().__init__()
        self.passes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **kwargs or {})
        if operator.namespace == "flce":
            named = zip(
                ["loss", "input", "weight", "bias"], [outputs[0], *outputs[-3:]], strict=True
            )
            self.passes.append(" ".join(name for name, x in named if x.is_floating_point()))
        return outputs


def loss_options(names, target, vocab):
    """Return a value for each named option, strong enough that losing it fails a comparison."""
    values = {
        "weight": lambda: {"weight": torch.rand(vocab, device=DEVICE) * 2 + 0.1},
        "sum": lambda: {"reduction": "sum"},
        "none": lambda: {"reduction": "none", "upstream": torch.randn(target.shape, device=DEVICE)},
        "label_smoothing": lambda: {"label_smoothing": 0.3},
        "logit_scale": lambda: {"logit_scale": 1.7},
        "softcap": lambda: {"softcap": 4.0},
        "z_loss": lambda: {"z_loss": 0.02},
        "token_weights": lambda: {"token_weights": torch.rand(target.shape, device=DEVICE) * 2},
        "divisor": lambda: {"divisor": 11},
        "recompute": lambda: {"recompute": True},
        "bias": dict,  # part of the batch
    }
    return {key: value for name in names for key, value in values[name]().items()}


def compatible(names):
    return len({"sum", "none", "divisor"} & set(names)) <= 1


LOSS_OPTIONS = [
    "weight",
    "sum",
    "none",
    "label_smoothing",
    "logit_scale",
    "softcap",
    "z_loss",
    "token_weights",
    "divisor",
]
