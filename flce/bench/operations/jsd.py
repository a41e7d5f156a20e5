"""The Jensen-Shannon divergence at beta = 1/2: of log-probabilities, and of two heads."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce.bench.measure import Step
from flce.bench.operations import linear_cross_entropy
from flce.bench.operations.cross_entropy import copy_moving
from flce.bench.peers import (
    FLCE_BACKENDS,
    FLCE_BUDGETS,
    budget_providers,
    compiled,
    flce_providers,
    liger_module,
)
from flce.bench.workloads import (
    Inputs,
    LossFunction,
    Mode,
    Operation,
    Provider,
    Workload,
    along,
    random_labels,
    random_matrix,
    token_counts,
)


def make_inputs(workload: Workload, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    log_q, log_p = (
        random_matrix(workload.tokens, workload.vocab, workload.dtype, generator).log_softmax(1)
        for _ in range(2)
    )
    return log_q.requires_grad_(), log_p, random_labels(workload, generator)


def floor(inputs: Inputs, mode: Mode) -> Step:
    """Return copies of as many bytes as two reads and, for a gradient, one write."""
    return copy_moving(inputs[0], {"full": 3, "backward": 1}.get(mode, 2))


def _gigabytes(workload: Workload, mode: Mode) -> float | None:
    passes = {"full": 3, "no-grad-forward": 2}.get(mode)
    return passes and passes * workload.tokens * workload.vocab * workload.dtype.itemsize / 1e9


def eager(log_q: Tensor, log_p: Tensor, target: Tensor | None) -> Tensor:
    log_m = torch.logaddexp(log_q, log_p) - math.log(2)
    losses = (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(1) / 2
    if target is None:
        return losses.mean()
    counted = target != -100
    return (losses * counted).sum() / counted.sum()


def _labelled_only_if_needed(build: Provider, workload: Workload) -> LossFunction:
    """Leave out labels that ignore nothing: Liger would wait for the device to count them."""
    function = build(workload)
    if workload.ignored:
        return function
    return functools.wraps(function, updated=())(lambda *inputs: function(*inputs[:-1], None))


def _providers(ours: LossFunction, plain: LossFunction, liger_class: str) -> dict[str, Provider]:
    builders = {
        **flce_providers(ours),
        "eager": lambda _: plain,
        "compile": lambda _: compiled(plain),
        "liger": liger_module(liger_class),
    }
    return {
        name: functools.partial(_labelled_only_if_needed, build) for name, build in builders.items()
    }


JSD = Operation(
    name="jsd",
    make_inputs=make_inputs,
    per_token=(0, 1, 2),
    providers=_providers(flce.jsd, eager, "LigerJSD"),
    opt_in=FLCE_BACKENDS,
    floor=floor,
    throughput_unit="GB/s",
    work=_gigabytes,
    sweeps={
        "V": along("vocab", [2**power for power in range(12, 18)]),
        "N": along("tokens", token_counts()),
    },
    default=Workload(8192, 0, 32768, torch.float32),
    uses_hidden=False,
)


def make_linear_inputs(workload: Workload, device: torch.device) -> Inputs:
    input, head, target = linear_cross_entropy.make_inputs(workload, device)
    # Rolled copies are a teacher with the same statistics and unrelated logits.
    return input, head, input.detach().roll(1, 1), head.detach().roll(1, 0), target


def linear_floor(
    inputs: Inputs, mode: Mode, floor: Callable[[Inputs, Mode], Step] = linear_cross_entropy.floor
) -> Step:
    """Return the teacher's logits GEMM, followed by the student's GEMMs."""
    student = floor(inputs, mode)
    teacher = linear_cross_entropy.floor(inputs[2:], "forward")
    return student if mode == "backward" else Step(lambda: (teacher(), student()))


def linear_eager(
    input: Tensor, head: Tensor, teacher_input: Tensor, teacher_head: Tensor, target: Tensor | None
) -> Tensor:
    log_q = F.linear(input, head).log_softmax(1, dtype=torch.float32)
    log_p = F.linear(teacher_input, teacher_head).log_softmax(1, dtype=torch.float32)
    return eager(log_q, log_p, target)


LINEAR_JSD = Operation(
    name="fused_linear_jsd",
    make_inputs=make_linear_inputs,
    per_token=(0, 2, 4),
    providers=_providers(flce.linear_jsd, linear_eager, "LigerFusedLinearJSD")
    | budget_providers(flce.linear_jsd),
    opt_in=FLCE_BACKENDS | FLCE_BUDGETS,
    floor=linear_floor,
    published_floor=functools.partial(linear_floor, floor=linear_cross_entropy.softmax_floor),
    throughput_unit="TFLOP/s",
    work=functools.partial(linear_cross_entropy.teraflop, other_gemms=1),
    sweeps={
        **linear_cross_entropy.LINEAR_CROSS_ENTROPY.sweeps,
        "N": along("tokens", [count // 4 | count % 2 for count in token_counts()]),
    },
    default=Workload(4096, 4096, 128256),
)
