"""Cross-entropy on logits, one loss a token."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce.bench.measure import Step
from flce.bench.peers import FLCE_BACKENDS, compiled, flce_providers, liger_module, peer
from flce.bench.workloads import (
    Inputs,
    Mode,
    Operation,
    Workload,
    along,
    random_labels,
    random_matrix,
    token_counts,
)

_MOST_LOGITS = 2**31
_BYTES_A_TOKEN = 8 + 4  # its label, and its loss or upstream value
_PASSES = {"forward": 1, "no-grad-forward": 1, "backward": 2, "full": 3}  # over the logits


def make_inputs(workload: Workload, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    logits = random_matrix(workload.tokens, workload.vocab, workload.dtype, generator)
    return logits.requires_grad_(), random_labels(workload, generator)


def copy_moving(source: Tensor, passes: int) -> Step:
    """Return device copies that read and write, together, `passes` times the source's bytes."""
    source = source.detach().flatten()
    out, half = torch.empty_like(source), len(source) // 2
    pairs = [(out, source)] * (passes // 2) + [(out[:half], source[:half])] * (passes % 2)
    return Step(lambda: [to.copy_(part) for to, part in pairs])


def floor(inputs: Inputs, mode: Mode) -> Step:
    return copy_moving(inputs[0], _PASSES[mode])


def _gigabytes(workload: Workload, mode: Mode) -> float:
    row = _PASSES[mode] * workload.vocab * workload.dtype.itemsize
    return workload.tokens * (row + _BYTES_A_TOKEN * (2 if mode == "full" else 1)) / 1e9


def eager(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, reduction="none")


def _vocabularies(base: Workload) -> list[Workload]:
    return [
        dataclasses.replace(base, vocab=vocab, tokens=min(base.tokens, _MOST_LOGITS // vocab))
        for vocab in (256 * 2**power for power in range(11))
    ]


CROSS_ENTROPY = Operation(
    name="cross_entropy",
    make_inputs=make_inputs,
    per_token=(0, 1),
    providers={
        **flce_providers(flce.cross_entropy, reduction="none"),
        "eager": lambda _: eager,
        "compile": lambda _: compiled(eager),
        "liger": liger_module("LigerCrossEntropyLoss", reduction="none"),
        "quack": peer("quack.cross_entropy:cross_entropy", reduction="none"),
    },
    opt_in=FLCE_BACKENDS,
    overwrite_inputs=frozenset({"liger"}),
    floor=floor,
    throughput_unit="GB/s",
    work=_gigabytes,
    sweeps={"V": _vocabularies, "N": along("tokens", token_counts())},
    default=Workload(32768, 0, 32768),
    uses_hidden=False,
)
