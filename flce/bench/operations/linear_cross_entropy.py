"""The LM head and its cross-entropy."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce import _compat
from flce.bench.errors import BenchError
from flce.bench.measure import Step
from flce.bench.peers import (
    FLCE_BACKENDS,
    FLCE_BUDGETS,
    budget_providers,
    compiled,
    flce_providers,
    peer,
)
from flce.bench.workloads import (
    Inputs,
    LossFunction,
    Mode,
    Operation,
    Workload,
    along,
    random_labels,
    random_matrix,
    token_counts,
)
from flce.integers import ceil_div, round_up

_LARGE_CHUNK = 4096
_MOST_FLOOR_LOGITS = 2**33
_QUACK_DEFAULT_CHUNK = 4096
_CHUNK_COUNTS = (4, 8, 16, 32, 64)
_CUBLAS: dict[str, dict[str, Any]] = {
    "flce-cublas": {},
    "flce-cublas-count": {"max_counted": "count"},
    "flce-cublas-least": {"max_scratch": "least"},
}
_LIGER = "liger_kernel.transformers.functional:liger_fused_linear_cross_entropy"
_LIGER_CUTEDSL = (
    "liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90"
    ":LigerFusedLinearCrossEntropySM90Function.apply"
)


def make_inputs(workload: Workload, device: torch.device) -> Inputs:
    """Return hidden states, a head, and labels. The logits have unit variance, or a third."""
    generator = torch.Generator(device).manual_seed(0)
    input = random_matrix(workload.tokens, workload.hidden, workload.dtype, generator)
    head = random_matrix(workload.vocab, workload.hidden, workload.dtype, generator)
    if workload.weights == "linear":
        head.uniform_(-1, 1, generator=generator)
    head *= workload.hidden**-0.5
    return input.requires_grad_(), head.requires_grad_(), random_labels(workload, generator)


def _padded_operands(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return X and W, with V padded so that cuBLAS avoids its slow unaligned kernels."""
    input, head = inputs[0].detach(), inputs[1].detach()
    padding = round_up(len(head), 64) - len(head)
    return input, F.pad(head, (0, 0, 0, padding)) if padding else head


def softmax_floor(inputs: Inputs, mode: Mode) -> Step:
    """Return the bare GEMMs, fed a real softmax gradient."""
    if mode in ("forward", "no-grad-forward"):
        return floor(inputs, mode)
    (input, head), labels = _padded_operands(inputs), inputs[-1].clamp_min(0)
    gradient, step = input.new_empty(len(input), len(head)), max(1, 2**28 // len(head))
    for rows, own, out in zip(*(x.split(step) for x in (input, labels, gradient)), strict=True):
        softmax = (rows @ head.T).softmax(1, dtype=torch.float32)
        softmax[torch.arange(len(own), device=own.device), own] -= 1
        out.copy_(softmax if input.dtype == torch.float16 else softmax / len(input))

    def backward() -> tuple[Tensor, Tensor]:
        return gradient @ head, gradient.T @ input

    def full() -> None:
        for rows in input.split(
            _MOST_FLOOR_LOGITS // len(head)
        ):  # one GEMM, unless memory is short
            rows @ head.T
        backward()

    return Step(backward if mode == "backward" else full)


def floor(inputs: Inputs, mode: Mode) -> Step:
    """Return the gate's calibration: the bare GEMMs, with the logits reused as their gradient.

    Such a gradient draws more power, so this is about 2% slower than `softmax_floor`. Stored
    baselines are ratios to it.
    """
    input, head = _padded_operands(inputs)
    logits: list[Tensor] = []

    def forward() -> None:
        logits.append(input @ head.T)

    def backward() -> tuple[Tensor, Tensor]:
        gradient = logits.pop()
        return gradient @ head, gradient.T @ input

    def full() -> None:
        forward()
        backward()

    if mode == "backward":
        return Step(backward, prepare=forward)
    return Step(full if mode == "full" else lambda: input @ head.T)


def teraflop(workload: Workload, mode: Mode, other_gemms: int = 0) -> float | None:
    # Providers move GEMMs between forward and backward, so neither alone has a rate.
    gemms = {"full": 3, "no-grad-forward": 1}.get(mode)
    one_gemm = 2 * workload.tokens * workload.hidden * workload.vocab / 1e12
    return gemms and (gemms + other_gemms) * one_gemm


def eager(input: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, head), target)


def _auto_chunker(chunks: int, _: Workload) -> LossFunction:
    options = {"auto_chunker.enable": True, "auto_chunker.num_chunk": chunks}
    function, confirmed = compiled(eager, **options), False

    def loss(*inputs: Tensor) -> Tensor:
        nonlocal confirmed
        if confirmed:
            return function(*inputs)
        before = _compat.auto_chunked_graphs()
        # A graph from the cache would not say whether it was chunked.
        with _compat.without_autograd_cache():
            result = function(*inputs)
        if _compat.auto_chunked_graphs() == before:
            raise BenchError("declines to chunk this shape")
        confirmed = True
        return result

    return loss


def _liger_large_chunks(workload: Workload) -> LossFunction:
    # Liger's chunk is next_pow2(N / ceil(V / (budget * H))): find the budget for _LARGE_CHUNK.
    chunks = ceil_div(workload.tokens, _LARGE_CHUNK)
    budget = ceil_div(workload.vocab, chunks * workload.hidden)
    return peer(_LIGER, chunk_mem_const=budget)(workload)


def _over_cublas(_: Workload, **options: Any) -> LossFunction:
    return functools.partial(flce.linear_cross_entropy, backend="cublas", **options)


def _torch_chunked(_: Workload) -> LossFunction:
    if not hasattr(F, "linear_cross_entropy"):
        raise ImportError("F.linear_cross_entropy needs PyTorch 2.13")
    return functools.partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())


def _quack(chunk_size: int, workload: Workload) -> LossFunction:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    # Its quickest pipeline raises on a chunk of H tokens, once padded to 128.
    if chunk_size == workload.hidden:
        chunk_size += 128
    loss = functools.partial(chunked_linear_cross_entropy, chunk_size=chunk_size)
    if round_up(workload.tokens % chunk_size, 128) == workload.hidden:
        return functools.partial(loss, use_scaled_exp=False)
    return loss


LINEAR_CROSS_ENTROPY = Operation(
    name="fused_linear_cross_entropy",
    make_inputs=make_inputs,
    per_token=(0, 2),
    providers={
        **flce_providers(flce.linear_cross_entropy),
        **budget_providers(flce.linear_cross_entropy),
        "flce-recompute": lambda _: functools.partial(flce.linear_cross_entropy, recompute=True),
        "flce-chunk-8192": lambda _: functools.partial(flce.linear_cross_entropy, chunk_size=8192),
        "flce-fp8": lambda _: functools.partial(flce.linear_cross_entropy, grad_precision="fp8"),
        "flce-sampled": lambda _: functools.partial(
            flce.linear_cross_entropy, grad_precision="sampled"
        ),
        **{name: functools.partial(_over_cublas, **options) for name, options in _CUBLAS.items()},
        "eager": lambda _: eager,
        "compile": lambda _: compiled(eager),
        **{f"auto-chunker-{n}": functools.partial(_auto_chunker, n) for n in _CHUNK_COUNTS},
        "liger": peer(_LIGER),
        "liger-large-chunks": _liger_large_chunks,
        "liger-cutedsl": peer(_LIGER_CUTEDSL),
        "torch-chunked": _torch_chunked,
        "cut-cross-entropy": peer("cut_cross_entropy:linear_cross_entropy"),
        "quack": functools.partial(_quack, _QUACK_DEFAULT_CHUNK),
        "quack-chunk-8192": functools.partial(_quack, 8192),
    },
    opt_in=FLCE_BACKENDS
    | FLCE_BUDGETS
    | set(_CUBLAS)
    | {"flce-chunk-8192", "flce-fp8", "flce-sampled", "liger-cutedsl", "quack-chunk-8192"}
    | {f"auto-chunker-{n}" for n in _CHUNK_COUNTS if n != 8},
    sampling=frozenset({"flce-sampled"}),
    floor=floor,
    published_floor=softmax_floor,
    throughput_unit="TFLOP/s",
    work=teraflop,
    sweeps={
        "N": along("tokens", token_counts()),
        "H": along("hidden", [576, 768, 1024, 2048, 3584, 4096, 8192]),
        "V": along("vocab", [32000, 50257, 100352, 128256, 152064, 256000, 262144]),
    },
    default=Workload(16384, 4096, 128256),
)
