"""The operators over a linear head: its loss, and its per-token scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flce.backends import linear
from flce.operands import Criterion, GradientDtypes, Head, Problem, TokenResults
from flce.ops import checks
from flce.ops.operator import Dtypes, Forward, LossOperator, Tensors
from flce.options import Options

LSE_COLUMN, ENTROPY_COLUMN = 3, 4  # of the scores' state, after those of `TokenResults.softmax`


def _problem(tensors: Tensors, options: Options) -> Problem:
    input, linear_weight, linear_bias, target, weight, token_weights = tensors
    criterion = Criterion.of(target, weight, token_weights, options)
    return Problem(Head(input, linear_weight, linear_bias), criterion, options)


class LinearOperator(LossOperator[Options]):
    def __init__(self, name: str, options_type: type[Options]) -> None:
        super().__init__(
            name,
            options_type,
            trained="Tensor input, Tensor linear_weight, Tensor? linear_bias",
            constant="Tensor target, Tensor? weight, Tensor? token_weights",
        )

    def stores(self, needed: list[bool], options: Options) -> bool:
        # A row of dX belongs to one token, so that token's upstream value can still scale it.
        only_input = not (needed[1] or needed[2])
        return only_input or not (options.recompute or options.reduction == "none")

    def forward(
        self, tensors: Tensors, options: Options, upstream: Tensor | None, wanted: Dtypes
    ) -> Forward:
        problem = _problem(tensors, options)
        checks.check_labels_on_cpu(problem.criterion.target, problem.vocab, options.ignore_index)
        results, stored, unit = linear.forward(problem, upstream, GradientDtypes(*wanted))
        return Forward(results.loss, self.state(results), results.argmax, unit, stored)

    def backward(
        self, tensors: Tensors, options: Options, state: Tensor, upstream: Tensor, wanted: Dtypes
    ) -> Tensors:
        problem = _problem(tensors, options)
        return linear.backward(problem, state, upstream, GradientDtypes(*wanted))

    def flops(self, shapes: Sequence[Any], gradients: Sequence[bool]) -> int:
        return 2 * shapes[0][0] * shapes[1].numel() * (1 + sum(gradients[:2]))

    def empty_forward(self, tensors: Tensors, options: Options) -> Forward:
        results = TokenResults.empty(tensors[3], options)
        return Forward(results.loss, self.state(results), results.argmax)

    def state(self, results: TokenResults) -> Tensor:
        return results.softmax


class ScoresOperator(LinearOperator):
    """Its state also holds lse and the entropy, and gradients come back through those."""

    differentiable_state = True

    def state(self, results: TokenResults) -> Tensor:
        shift, log_total, nll = results.softmax.unbind(1)
        entropy = torch.zeros_like(nll) if results.entropy is None else results.entropy
        return torch.stack([shift, log_total, nll, shift + log_total, entropy], 1)

    def backward(
        self, tensors: Tensors, options: Options, state: Tensor, upstream: Tensor, wanted: Dtypes
    ) -> Tensors:
        problem = _problem(tensors, options)
        if upstream.ndim == 2:
            upstream, of_state = upstream[:, 0], upstream[:, 1:]
            of_lse, of_entropy = of_state[:, LSE_COLUMN], of_state[:, ENTROPY_COLUMN]
            # The gradient of lse is p, and that of the entropy is -p * (entropy + log(p)).
            factors = torch.stack([of_lse - of_entropy * state[:, ENTROPY_COLUMN], -of_entropy], 1)
            criterion = problem.criterion._replace(score_factors=factors * options.logit_scale)
            problem = problem._replace(criterion=criterion)
        softmax = state[:, :LSE_COLUMN].contiguous()
        return linear.backward(problem, softmax, upstream, GradientDtypes(*wanted))
