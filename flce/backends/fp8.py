"""`grad_precision="fp8"`: the fused backend with another dgrad and wgrad over the same E."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from flce.backends.base import BYTES_A_SECOND, HeadBackend
from flce.backends.fused import FusedBackend, FusedSteps
from flce.backends.tiled import MOST_ROUNDED_SMOOTHING, Scratch
from flce.integers import ceil_div, round_up
from flce.kernels.config import (
    FP8_DEPTH,
    FP8_MOST_TOKENS,
    FP8_ROW_GROUPS,
    GEMM,
    LARGE_TERMS,
    SUMMED_ROWS,
)
from flce.kernels.fp8.dgrad import fp8_dgrad
from flce.kernels.fp8.large_terms import LargeTerms, take_large_terms
from flce.kernels.fp8.operands import Centring, narrow_columns
from flce.kernels.fp8.tail import ClassTail, narrow_tail
from flce.kernels.fp8.wgrad import add_large_weight_terms, fp8_wgrad
from flce.kernels.gemm.dgrad import SplitK
from flce.operands import Array
from flce.options import fp8_refusal
from flce.runtime.passes import Phase
from flce.runtime.workspace import Buffer, floats

_LEAST_HIDDEN = 1025  # under it, rounding E to FP8 takes most of what the GEMMs save
_SHARE_OF_BFLOAT16_TIME = 0.55
_LARGE_TERM_BYTES = 24  # that a token's large terms move in one GEMM, for each of H
_SORT_BYTES_A_SLOT, _SORT_BYTES = 24, 2**20  # bounds on what PyTorch's sort allocates


class Operand(NamedTuple):
    """W or a chunk of X, centred, scaled and transposed into e4m3."""

    values: Array
    centres_and_scales: Array

    @property
    def centring(self) -> Centring:
        return Centring(self.centres_and_scales[0], self.centres_and_scales[1])


class Fp8Scratch(NamedTuple):
    large: LargeTerms
    column_ranges: Array
    weight: Operand | None = None  # for dgrad
    # For wgrad:
    inputs: Operand | None = None
    tail: ClassTail | None = None
    sorted_classes: Array = None
    sorted_places: Array = None


class Fp8Steps(FusedSteps):
    def finish_softmax(self, classes: range) -> None:
        """Whatever needs E in bfloat16, or X without its row scales, happens here."""
        super().finish_softmax(classes)
        scratch, own, exps = self.scratch, self.scratch.own.fp8, self.exps(classes)
        self.bias_gradient(exps, classes)
        self.large = LargeTerms._make(
            x[: round_up(self.chunk.size, GEMM.block_m)] for x in own.large
        )
        if own.inputs is not None:
            self._narrow(scratch.rows.inputs, False, own.inputs)
        if own.weight is not None and not self.adds:
            self._narrow(self.head.weight, True, own.weight)
        softmax, excess_error = self.workspace.results.softmax, self.workspace.excess_error
        self.steps += [
            take_large_terms(
                self.chunk, scratch.rows, self.statistics, softmax, scratch.row_scale, exps,
                self.large, excess_error, self.transform.softcap is not None, self.has_objective,
            ),
            narrow_tail(
                self.chunk, exps, len(classes), self.large.limit, scratch.row_scale,
                self.phase.with_dgrad, own.tail, excess_error,
            ),
        ]  # fmt: skip

    def _narrow(self, matrix: Array, all_rows: bool, out: Operand) -> None:
        ranges = self.scratch.own.fp8.column_ranges
        self.steps += narrow_columns(self.chunk, matrix, all_rows, ranges, out.centring, out.values)

    def dgrad_gemm(self, exps: Array, weight: Array) -> None:
        narrowed = self.scratch.own.fp8.weight
        self.steps += fp8_dgrad(
            self.chunk, exps, self.large, weight, narrowed.values, narrowed.centring, self.split_k,
            self.sms,
        )  # fmt: skip

    def dgrad_sums(self) -> SplitK:
        return self.split_k._replace(splits=None)

    def wgrad(self, classes: range) -> None:
        own, out, inputs = self.scratch.own.fp8, self.out.weight, self.scratch.rows.inputs
        if out is None:
            return
        self.steps.append(
            fp8_wgrad(
                self.chunk, self.exps(classes), own.tail, own.inputs.values, own.inputs.centring,
                out, self.adds, self.smoothing_term(classes), self.sms,
            )
        )  # fmt: skip
        self.steps += add_large_weight_terms(
            self.large, own.sorted_classes, own.sorted_places, inputs, out, self.sms
        )


class Fp8Backend(FusedBackend):
    """Its plans have one "softmax" phase, over the whole vocabulary."""

    steps = Fp8Steps
    roundings_a_chunk = 2  # it adds a chunk's tail and its large terms in turn

    def refuse_unserved(self, precomputes: bool) -> None:
        options = self.options
        if options.label_smoothing > MOST_ROUNDED_SMOOTHING:
            raise fp8_refusal(f"label_smoothing is over {MOST_ROUNDED_SMOOTHING}")
        if options.least_scratch or options.least_memory:
            option = "max_scratch='least'" if options.least_scratch else "chunk_size='auto'"
            raise fp8_refusal(f"it takes more memory than the default, which contradicts {option}")
        if (options.chunk_size or 0) > FP8_MOST_TOKENS:
            raise fp8_refusal(f"a chunk_size over {FP8_MOST_TOKENS} would lose accuracy")
        if self.problem.row_tokens > FP8_MOST_TOKENS:
            raise fp8_refusal(f"a row of over {FP8_MOST_TOKENS} tokens would lose accuracy")
        if not precomputes:
            cause = "recompute=True" if options.recompute else "each token has its own grad_output"
            if options.scores:
                cause += " (as in linear_logprobs, and in linear_objective under a compiler)"
            raise fp8_refusal(f"it needs the gradients made in forward, and {cause}")

    def paying_phases(self, exact: HeadBackend, usual: Phase) -> Iterator[Phase]:
        """Yield the phases that should beat the exact backend's usual one, the quickest first."""
        if self.hidden < _LEAST_HIDDEN or self.options.has_k_targets:
            return
        count = ceil_div(self.chunks(usual), self.roundings_a_chunk)
        count = max(count, ceil_div(self.tokens, FP8_MOST_TOKENS))
        evens = (round_up(ceil_div(self.tokens, count * x), GEMM.block_n) for x in (1, 2, 4, 8))
        choices = [self.given_chunk] if self.given_chunk else [min(self.tokens, x) for x in evens]
        near = (
            [x for x in self.softmax_chunks([each]) if x <= FP8_MOST_TOKENS] for each in choices
        )
        for tokens in dict.fromkeys(map(max, near)):
            phase = next(iter(self.variants(usual._replace(tokens=tokens))))
            if is_quicker(self.seconds(phase), exact.seconds(usual)):
                yield phase

    def fp8_remark(self) -> str:
        return "the gradient GEMMs run in FP8, and again in bfloat16 if they miss its bound"

    def may_redo(self, phase: Phase) -> bool:
        return phase.kind == "softmax"

    @property
    def error_terms(self) -> int:
        return self.tokens + ceil_div(self.classes, FP8_DEPTH)  # one more for each strip of classes

    def scratch(self, phase: Phase) -> Scratch:
        rows, hidden = round_up(phase.tokens, GEMM.block_m), self.hidden
        padded, slots = round_up(self.classes, FP8_DEPTH), (rows * LARGE_TERMS,)

        def operand(count: int) -> Operand:
            return Operand(Buffer(torch.float8_e4m3fn, (hidden, count)), floats(2, hidden))

        listed = Buffer(torch.int32, (rows, LARGE_TERMS)), floats(rows, LARGE_TERMS)
        own = Fp8Scratch(
            LargeTerms(*listed, floats(rows), floats(rows)), floats(FP8_ROW_GROUPS, 3, hidden),
            operand(padded) if phase.with_dgrad else None,
        )  # fmt: skip
        if self.wants_weight:
            own = own._replace(
                inputs=operand(rows), tail=ClassTail(floats(), floats(padded)),
                sorted_classes=Buffer(torch.int32, slots), sorted_places=Buffer(torch.int64, slots),
            )  # fmt: skip
        # The bias gradient comes first here, while the statistics are still in `shared`.
        sums = floats(ceil_div(rows, SUMMED_ROWS) * self.classes, when=self.wants_bias)
        scratch = super().scratch(phase)
        return scratch._replace(column_sums=sums, own=scratch.own._replace(fp8=own))

    def temporary_bytes(self, phase: Phase) -> int:
        slots = round_up(phase.tokens, GEMM.block_m) * LARGE_TERMS
        return self.wants_weight * (_SORT_BYTES + _SORT_BYTES_A_SLOT * slots)

    def estimated_launches(self, phase: Phase) -> int:
        a_chunk = 2 + phase.with_dgrad + 4 * self.wants_weight
        return (
            super().estimated_launches(phase) + 2 * phase.with_dgrad + self.chunks(phase) * a_chunk
        )

    def gpu_seconds(self, phase: Phase) -> float:
        gemms = phase.with_dgrad + self.wants_weight
        moved = self.tokens * (self.classes * (2 + gemms) + gemms * _LARGE_TERM_BYTES * self.hidden)
        moved += phase.with_dgrad * 5 * self.classes * self.hidden
        return super().gpu_seconds(phase) + moved / BYTES_A_SECOND

    def _slice_seconds(self, phase: Phase, classes: int) -> float:
        both = super()._slice_seconds(phase, classes)
        logits = super()._slice_seconds(phase._replace(with_dgrad=False), classes)
        return logits + _SHARE_OF_BFLOAT16_TIME * (both - logits)

    def _wgrad_seconds(self, phase: Phase, classes: int) -> float:
        return _SHARE_OF_BFLOAT16_TIME * super()._wgrad_seconds(phase, classes)


def is_quicker(seconds: float, usual_seconds: float) -> bool:
    return seconds < 0.98 * usual_seconds
