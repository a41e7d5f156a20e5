"""K targets a token, in PyTorch. `kernels.gemm.gathered_targets` has the same steps as kernels.

A token's first counted id is the target of every other step. The other ids only gather from the
softmax, and scatter K elements into its gradient.
"""

from typing import Any

import torch
from torch import Tensor

from flce.backends.labels import assert_labels
from flce.backends.portable import cross_entropy as portable
from flce.operands import Criterion, GatheredTargets, TokenResults, Transform

BYTES_A_TARGET = 160  # a bound on the temporaries of `ChunkTargets`


def first_targets(targets: GatheredTargets, criterion: Criterion, vocab: int) -> None:
    """Check every id, and fill the criterion's target."""
    assert_labels(targets.ids, vocab, criterion.ignore_index)
    first = (targets.ids != criterion.ignore_index).byte().argmax(1, keepdim=True)
    criterion.target.copy_(targets.ids.gather(1, first)[:, 0])


class ChunkTargets:
    """The targets of some tokens. Classes are numbered as in the whole vocabulary."""

    def __init__(
        self, targets: GatheredTargets, tokens: slice, transform: Transform, criterion: Criterion
    ) -> None:
        self.targets, self.tokens, self.criterion = targets, tokens, criterion
        self.ids, self.logprobs = targets.ids[tokens], targets.logprobs[tokens]
        self.counted = self.ids != criterion.ignore_index
        self.is_first_target = self.ids == criterion.target[tokens, None]
        self.transform = portable.in_columns(transform.of_tokens(tokens))
        self.is_first_slice = True

    def columns(self, classes: range) -> tuple[Tensor, Tensor]:
        columns = self.ids - classes.start
        in_slice = self.counted & (columns >= 0) & (columns < len(classes))
        return columns.where(in_slice, 0), in_slice

    def read_logits(self, products: Tensor, classes: range, first_row: int) -> None:
        """Until `finish`, the log-probabilities hold logits. `first_row` is this rank's."""
        columns, in_slice = self.columns(classes)
        logits = portable.transformed(
            products.gather(1, columns), columns + first_row, self.transform
        )
        self.logprobs.copy_(logits.where(in_slice, 0 if self.is_first_slice else self.logprobs))
        self.is_first_slice = False

    def finish(self, results: TokenResults) -> None:
        shift, log_total, _ = results.softmax[self.tokens].split(1, 1)
        logprobs = (self.logprobs - shift - log_total).clamp_max_(0)
        logprobs = torch.where(self.is_first_target, 0 - results.loss[self.tokens, None], logprobs)
        self.logprobs.copy_(logprobs.where(self.counted, 0))

    def scatter_gradients(
        self, gradient: Tensor, classes: range, softmax: Tensor, grad_output: Tensor
    ) -> Tensor:
        """Correct a gradient that was made as if all of grad_output were the first target's.

        Return how that changes what rounding took from each row's sum.
        """
        columns, in_slice = self.columns(classes)
        right, written, scale, is_first = self.gradients(softmax, grad_output)
        old, rewritten = gradient.gather(1, columns), in_slice & is_first
        new = (right * scale).to(gradient.dtype).where(rewritten, old)
        # Every other place repeats one that is rewritten, so that no two disagree on an element.
        places = torch.arange(rewritten.shape[1], device=rewritten.device)
        places = places.where(rewritten, rewritten.byte().argmax(1, keepdim=True))
        gradient.scatter_(1, columns.gather(1, places), new.gather(1, places))
        return ((right * scale - new) + (old - written * scale)).where(rewritten, 0).sum(1)

    def gradients(self, softmax: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor, Any, Tensor]:
        """Return four things of each id.

        They are its logit's gradient; that gradient if all of grad_output were the first target's;
        the scale that both still lack; and whether this is the id's first place.
        """
        own, is_first = self._merged_repeats()
        of_all, logprobs = grad_output[self.tokens, None], self.logprobs
        probability, complement = logprobs.exp(), -logprobs.expm1()
        right = (of_all - own) * probability - own * complement
        written = of_all * torch.where(self.is_first_target, -complement, probability)
        if self.criterion.score_factors is not None:
            constant, of_log = self.criterion.score_factors[self.tokens].split(1, 1)
            of_scores = probability * (constant + of_log * logprobs.where(probability > 0, 0))
            right, written = right + of_scores, written + of_scores
        lse = softmax[self.tokens, :2].sum(1, keepdim=True)
        slope = portable.softcap_slope(logprobs + lse, self.transform)
        scale = portable.given(self.transform.scale, 1.0) * (1.0 if slope is None else slope)
        return right, written, scale, is_first

    def _merged_repeats(self) -> tuple[Tensor, Tensor]:
        """Return the summed gradient of each id, and whether this is the id's first place."""
        assert self.targets.gradient is not None
        ids, (ordered, places) = self.ids.contiguous(), self.ids.sort(dim=1, stable=True)
        first, after = (torch.searchsorted(ordered, ids, right=side) for side in (False, True))
        own = self.targets.gradient[self.tokens]
        sums = torch.nn.functional.pad(own.gather(1, places).cumsum(1), (1, 0))
        total = own.where(after == first + 1, sums.gather(1, after) - sums.gather(1, first))
        return total, places.gather(1, first) == torch.arange(ids.shape[1], device=ids.device)
