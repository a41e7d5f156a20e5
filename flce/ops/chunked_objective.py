"""An objective inside a pass, which needs a chunk's gradients before it knows the later scores.

So each chunk but the last makes a trial: it calls the objective on all rows, with placeholders for
those to come, and takes the gradients of its own. The last chunk's call has the true scores. If it
gives an earlier token another gradient than its trial did, the head's gradients are made again.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flce.operands import Exchange, Results
from flce.ops.autograd import Call
from flce.ops.linear_logprobs import TokenScores, as_pass_gradients
from flce.ops.objective import Differentiator, Evaluation, PerRow
from flce.ops.run import counted_tokens, is_capturing

_BITS = {4: torch.int32, 8: torch.int64}


class ChunkedObjective:
    """A pass calls this for each chunk, with its tokens in one dimension."""

    evaluation: Evaluation  # on the true scores

    def __init__(
        self,
        differentiate: Differentiator,
        per_row: PerRow,
        call: Call,
        attach: Callable[[Results], TokenScores],  # joins the true scores to the caller's graph
    ) -> None:
        self.differentiate, self.per_row, self.attach = differentiate, per_row, attach
        self.operands, self.options = call.operands, call.options
        self.shape = self.operands.input.shape[:-1]

    def __call__(self, tokens: range, exchange: Exchange) -> None:
        if tokens.stop < self.shape.numel():
            own = slice(tokens.start, tokens.stop)
            self._write(self._trial(own, exchange), own, exchange)
            return
        results = (*_scores_of(exchange, slice(None)), exchange.results.softmax)
        *scores, softmax = map(self._by_row, results)
        attached = self.attach(Results(*scores)._replace(softmax=softmax))
        self.evaluation = self.differentiate(attached, self.per_row)
        self._write(self.evaluation.gradients, slice(None), exchange, compared=tokens.start)

    def _by_row(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.view(*self.shape, *tensor.shape[1:])

    @functools.cached_property
    def _known(self) -> TokenScores:
        """The scores so far. Placeholders are possible values, and show which tokens count."""
        operands, options = self.operands, self.options
        counted = counted_tokens(operands, options)
        assert counted is not None
        ones = counted.flatten().to(options.loss_dtype)
        of_ids = ones
        if operands.gather_ids is not None:
            of_ids = (
                operands.gather_ids.flatten(0, -2).long().ne(options.ignore_index).to(ones.dtype)
            )
        entropy = ones.clone() if options.entropy else None
        return TokenScores((0 - of_ids).contiguous(), ones, entropy, ones.long() - 1)

    def _trial(self, own: slice, exchange: Exchange) -> list[Tensor | None]:
        for whole, part in zip(self._known, _scores_of(exchange, own), strict=True):
            if whole is not None and part is not None:
                whole[own] = part
        given = [*map(self._by_row, self._known), *self.per_row]
        device, count = self.operands.input.device, len(TokenScores._fields)
        # Every call draws the same random numbers, and only the last one uses them up.
        same_draws = torch.random.fork_rng(
            [] if device.type == "cpu" else [device], not is_capturing(device),
            device_type=device.type,
        )  # fmt: skip
        with torch.enable_grad(), same_draws:
            given = _Provisional.apply(*self.operands[:3], *given)
            try:
                scores, per_row = TokenScores(*given[:count]), [*map(_copy, given[count:])]
                return self.differentiate(scores, per_row).gradients
            except Exception:  # placeholders may be the cause; otherwise the last call raises too
                return [None] * 3

    def _write(
        self, gradients: list[Tensor | None], own: slice, exchange: Exchange, compared: int = 0
    ) -> None:
        """Write some tokens' gradients. The first `compared` tokens have those of a trial."""
        flat = (
            None if x is None else x.flatten(0, len(self.shape) - 1)[own] for x in gradients[:3]
        )
        targets, entropy = exchange.targets, exchange.results.entropy
        values = as_pass_gradients(
            tuple(flat), exchange.grad_output[own], None if entropy is None else entropy[own],
            targets and targets.ids[own], self.options.ignore_index,
        )  # fmt: skip
        buffers = (exchange.grad_output, exchange.score_factors, targets and targets.gradient)
        for buffer, value in zip(buffers, values, strict=True):
            if buffer is None:
                continue
            # With K targets, `grad_output` is a sum whose bits may follow the number of tokens.
            if compared and not (targets and buffer is exchange.grad_output):
                differs = _differ(buffer[:compared], None if value is None else value[:compared])
                exchange.excess_error[:compared].masked_fill_(differs, math.inf)
            buffer[own] = 0 if value is None else value


def _differ(used: Tensor, true: Tensor | None) -> Tensor:
    """Compare each token's bits, since an ignored one may have NaN both times."""
    bits = _BITS[used.itemsize]
    differs = used.view(bits) != (0 if true is None else true.view(bits))
    return differs.any(1) if differs.ndim > 1 else differs


def _copy(tensor: Tensor | None) -> Tensor | None:
    """An objective may overwrite its arguments, unless they are expanded."""
    return tensor if tensor is None or 0 in tensor.stride() else tensor.clone()


def _scores_of(exchange: Exchange, tokens: slice) -> TokenScores:
    """They have the bits that the pass will return."""
    (loss, softmax, argmax, entropy, _), targets = exchange.results, exchange.targets
    assert argmax is not None
    return TokenScores(
        0 - loss[tokens] if targets is None else targets.logprobs[tokens],
        softmax[tokens, 0] + softmax[tokens, 1],
        None if entropy is None else entropy[tokens],
        argmax[tokens],
    )


class _Provisional(torch.autograd.Function):
    """Joins a trial's arguments to the head, so that a term taken out of it cannot go unnoticed."""

    @staticmethod
    def forward(ctx: Any, *head_and_given: Any) -> tuple[Tensor | None, ...]:
        given = head_and_given[3:]
        outputs = tuple(None if x is None else x.detach() for x in given)
        pairs = zip(given[3:], outputs[3:], strict=True)
        ctx.mark_non_differentiable(*[y for x, y in pairs if x is not None and not x.requires_grad])
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "a term was kept from an early call of flce.linear_objective's objective, in which "
            "some scores are placeholders; only the last call's terms have a gradient. Add the "
            "term to what the objective returns"
        )
