"""The rowwise and portable routes: PyTorch's matrix products around a pair of row steps."""

import functools

from torch import Tensor

from flce.backends import products
from flce.backends.plan import Block
from flce.backends.steps import RowSteps
from flce.operands import Gradients, Problem, TokenResults


class UnfusedSchedules:
    def __init__(self, problem: Problem, steps: RowSteps) -> None:
        self.head, self.criterion = problem.head, problem.criterion
        self.transform, self.steps = problem.transform, steps
        self.wide_dtype = problem.options.loss_dtype
        self.vocab = problem.head.weight.shape[0]

    @functools.cached_property
    def typical_row(self) -> Tensor:
        return products.typical_row(self.head.weight)

    def forward(
        self, block: Block, results: TokenResults, upstream: Tensor | None, out: Gradients
    ) -> None:
        self._run(block, results, results.softmax, upstream, out)

    def backward(self, block: Block, softmax: Tensor, upstream: Tensor, out: Gradients) -> None:
        self._run(block, None, softmax, upstream, out)

    def _run(
        self,
        block: Block,
        results: TokenResults | None,  # to fill, which takes blocks as wide as the vocabulary
        softmax: Tensor,
        upstream: Tensor | None,
        out: Gradients,
    ) -> None:
        weight, transform, criterion = self.head.weight, self.transform, self.criterion
        logit_dtype = self.wide_dtype if self.steps.wide_logits else weight.dtype
        logit_scratch = products.empty_logits(weight, *block, logit_dtype)
        gradient_scratch = None
        if upstream is not None and logit_dtype != weight.dtype:
            gradient_scratch = products.empty_logits(weight, *block, weight.dtype)

        for start in range(0, self.head.input.shape[0], block.tokens):
            tokens = slice(start, start + block.tokens)
            inputs = products.counted_rows(self.head.input, criterion, tokens)
            with products.summing_input_gradient(out, tokens, self.wide_dtype) as sums:
                for first in range(0, self.vocab, block.classes):
                    area, corner = (slice(len(inputs)), slice(self.vocab - first)), (start, first)
                    logits = logit_scratch[area]
                    products.project(inputs, weight, first, logits)
                    if results is not None:
                        self.steps.statistics(logits, start, transform, criterion, results)
                    if upstream is None:
                        continue
                    gradient = logits if gradient_scratch is None else gradient_scratch[area]
                    rounding = self.steps.gradient(
                        logits, gradient, corner, self.vocab, softmax, upstream, transform,
                        criterion,
                    )  # fmt: skip
                    products.add_gradients(gradient, corner, inputs, weight, sums)
                    if rounding is not None and sums.input is not None:
                        sums.input.addr_(rounding, self.typical_row)
