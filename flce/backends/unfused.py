"""The rowwise and portable routes: PyTorch's matrix products around a pair of row steps."""

from collections.abc import Iterator

import torch
from torch import Tensor

from flce.backends.plan import Block
from flce.backends.steps import RowSteps
from flce.integers import round_up
from flce.operands import Gradients, Problem, TokenResults

_ALIGNMENT = 64  # elements; cuBLAS is several times slower on an odd size or stride
_WIDENED_CLASSES = 4096  # rows of W that a product off CUDA holds in float32 at once


class UnfusedSchedules:
    def __init__(self, problem: Problem, steps: RowSteps) -> None:
        self.head, self.criterion = problem.head, problem.criterion
        self.transform, self.steps = problem.transform, steps
        self.wide_dtype = problem.options.loss_dtype
        self.vocab = problem.head.weight.shape[0]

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
        shape = (block.tokens, round_up(block.classes, _ALIGNMENT))
        logit_scratch, gradient_scratch = weight.new_empty(shape, dtype=logit_dtype), None
        if upstream is not None and logit_dtype != weight.dtype:
            gradient_scratch = weight.new_empty(shape)

        for start in range(0, self.head.input.shape[0], block.tokens):
            tokens = slice(start, start + block.tokens)
            # An ignored token may hold NaN, which a zero gradient would not keep out of dW.
            counted = criterion.target[tokens, None] != criterion.ignore_index
            inputs = self.head.input[tokens].where(counted, 0)
            input_sum = None
            if out.input is not None:
                input_sum = inputs.new_empty(inputs.shape, dtype=self.wide_dtype)
            for first in range(0, self.vocab, block.classes):
                area = (slice(len(inputs)), slice(min(block.classes, self.vocab - first)))
                logits = logit_scratch[area]
                for columns, classes in self._pieces(first, logits.shape[1]):
                    _multiply(inputs, weight[classes].T, logits[:, columns], add=False)
                if results is not None:
                    self.steps.statistics(logits, start, transform, criterion, results)
                if upstream is not None:
                    gradient = logits if gradient_scratch is None else gradient_scratch[area]
                    corner = (start, first)
                    self.steps.gradient(
                        logits,
                        gradient,
                        corner,
                        self.vocab,
                        softmax,
                        upstream,
                        transform,
                        criterion,
                    )
                    self._add_gradients(gradient, corner, inputs, out._replace(input=input_sum))
            if out.input is not None and input_sum is not None:
                out.input[tokens] = input_sum

    def _add_gradients(
        self, gradient: Tensor, corner: tuple[int, int], inputs: Tensor, out: Gradients
    ) -> None:
        first_token, first_class = corner
        for columns, classes in self._pieces(first_class, gradient.shape[1]):
            piece = gradient[:, columns]
            if out.input is not None:
                _multiply(piece, self.head.weight[classes], out.input, add=classes.start > 0)
            if out.weight is not None:
                _multiply(piece.T, inputs, out.weight[classes], add=first_token > 0)
            if out.bias is not None:
                out.bias[classes] += piece.sum(0, dtype=self.wide_dtype)

    def _pieces(self, first_class: int, width: int) -> Iterator[tuple[slice, slice]]:
        """Cut a block into one product each: its columns, and the classes that they are."""
        aligned = width - width % _ALIGNMENT
        step = (aligned or width) if self.head.weight.is_cuda else _WIDENED_CLASSES
        for start in range(0, width, step):
            stop = min(start + step, width)
            yield slice(start, stop), slice(first_class + start, first_class + stop)


def _multiply(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """out (+)= left @ right, summed in float32 or wider and rounded once."""
    beta = int(add)
    if left.dtype.itemsize > 2 or (out.is_cuda and out.dtype == left.dtype):
        out.addmm_(left, right, beta=beta)
    elif out.is_cuda:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, out=out)
    elif add:
        out += left.float() @ right.float()
    else:
        out.copy_(left.float() @ right.float())
