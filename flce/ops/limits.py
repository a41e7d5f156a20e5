"""The largest sizes that a call may have. docs/memory.md lists them for users.

The argument checks apply them. A traced call, where a comparison would become a guard, is checked
when it runs.
"""

import math

import torch
from torch import Tensor

from flce.operands import Operands
from flce.options import BaseOptions

# A column sum takes 256 rows a program, along a dimension of the grid that holds 65535.
MOST_TOKENS = MOST_CLASSES = 16_000_000
MOST_HIDDEN = 2**17
# A first call also compiles for nine chunks, which must stay within `MOST_TOKENS`.
MOST_CHUNK_TOKENS = 2**20
MOST_TARGETS_A_TOKEN = 2**20
MOST_TOP_K = 1024  # one program holds a token's candidates in registers
# Kernels count tokens, classes and their own programs in 32 bits.
MOST_INDICES = 2**30


def check_limit(what: str, size: int, limit: int) -> None:
    if not isinstance(size, torch.SymInt) and size > limit:
        raise ValueError(f"{what} must be at most {limit}, which is flce's limit, got {size}")


def check_rows(input: Tensor, weight: Tensor | None = None) -> None:
    """Without a head's weight, the rows are logits."""
    if torch.compiler.is_compiling():
        return
    *rows, width = input.shape
    if weight is None:
        check_limit("the number of tokens", math.prod(rows), MOST_INDICES)
        check_limit("the number of classes", width, MOST_INDICES)
    else:
        check_limit("the number of tokens", math.prod(rows), MOST_TOKENS)
        check_limit("the number of classes", weight.shape[0], MOST_CLASSES)
        check_limit("the hidden size", width, MOST_HIDDEN)


def check_k_targets(target: Tensor) -> None:
    if not torch.compiler.is_compiling():
        check_limit("the number of targets a token", target.shape[-1], MOST_TARGETS_A_TOKEN)
        check_limit("the number of targets", target.numel(), MOST_INDICES)


def check_top_k(input: Tensor, k: int) -> None:
    check_limit("k", k, MOST_TOP_K)
    if not torch.compiler.is_compiling():
        check_limit("k times the number of tokens", k * math.prod(input.shape[:-1]), MOST_INDICES)


def check_samples(input: Tensor, samples: int, k_targets: int) -> None:
    if not torch.compiler.is_compiling():
        terms = math.prod(input.shape[:-1]) * (1 + samples + k_targets)
        check_limit("the number of samples and targets of all tokens", terms, MOST_INDICES)


def check_shards(sizes: list[int]) -> None:
    """Every rank must refuse, or the others would wait for it."""
    check_limit("the number of classes in a shard", max(sizes), MOST_CLASSES)
    check_limit("the number of classes in all shards", sum(sizes), MOST_INDICES)


def check_traced(operands: Operands, options: BaseOptions) -> None:
    check_rows(operands.input, operands.linear_weight)
    check_top_k(operands.input, options.top_k)
    if operands.teacher_input is not None:
        check_rows(operands.teacher_input, operands.teacher_weight)
    if operands.gather_ids is not None:
        check_k_targets(operands.gather_ids)
    if samples := options.grad_samples:
        ids = operands.gather_ids
        check_samples(operands.input, samples, 0 if ids is None else ids.shape[-1])
