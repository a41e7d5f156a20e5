"""K targets a token, on a block of logits. `kernels.gemm.picks` has the same steps in kernels.

A token's first counted id, its lead, is the target of every other step. The rest only read the
softmax, and mend K elements of its gradient.
"""

import torch
from torch import Tensor

from flce.operands import Criterion, Picks, TokenResults, Transform
from flce.rowwise import portable
from flce.rowwise.labels import assert_labels


def lead_targets(picks: Picks, criterion: Criterion, vocab: int) -> None:
    """Check every id, and fill the criterion's target."""
    assert_labels(picks.ids, vocab, criterion.ignore_index)
    first = (picks.ids != criterion.ignore_index).byte().argmax(1, keepdim=True)
    criterion.target.copy_(picks.ids.gather(1, first)[:, 0])


class ChunkPicks:
    """The picks of some tokens. Classes are numbered as in the whole vocabulary."""

    def __init__(
        self, picks: Picks, tokens: slice, transform: Transform, criterion: Criterion
    ) -> None:
        self.picks, self.tokens, self.criterion = picks, tokens, criterion
        self.ids, self.logprobs = picks.ids[tokens], picks.logprobs[tokens]
        self.counted = self.ids != criterion.ignore_index
        self.is_lead = self.ids == criterion.target[tokens, None]
        self.transform = portable.in_columns(transform.of_tokens(tokens))
        self.is_first_slice = True

    def _columns(self, classes: range) -> tuple[Tensor, Tensor]:
        columns = self.ids - classes.start
        held = self.counted & (columns >= 0) & (columns < len(classes))
        return columns.where(held, 0), held

    def read_logits(self, products: Tensor, classes: range, first_row: int) -> None:
        """Until `finish`, the log-probabilities hold logits. `first_row` is this rank's."""
        columns, held = self._columns(classes)
        logits = portable.transformed(
            products.gather(1, columns), columns + first_row, self.transform
        )
        self.logprobs.copy_(logits.where(held, 0 if self.is_first_slice else self.logprobs))
        self.is_first_slice = False

    def finish(self, results: TokenResults) -> None:
        shift, log_total, _ = results.softmax[self.tokens].split(1, 1)
        logprobs = (self.logprobs - shift - log_total).clamp_max_(0)
        logprobs = torch.where(self.is_lead, 0 - results.loss[self.tokens, None], logprobs)
        self.logprobs.copy_(logprobs.where(self.counted, 0))

    def mend(
        self, gradient: Tensor, classes: range, softmax: Tensor, grad_output: Tensor
    ) -> Tensor:
        """Mend a gradient that was made as if all of grad_output were the lead's.

        Return how that changes what rounding took from each row's sum.
        """
        (columns, held), (own, is_first) = self._columns(classes), self._merged_repeats()
        of_all, logprobs = grad_output[self.tokens, None], self.logprobs
        probability, complement = logprobs.exp(), -logprobs.expm1()
        right = (of_all - own) * probability - own * complement
        written = of_all * torch.where(self.is_lead, -complement, probability)
        if self.criterion.score_factors is not None:
            constant, of_log = self.criterion.score_factors[self.tokens].split(1, 1)
            of_scores = probability * (constant + of_log * logprobs.where(probability > 0, 0))
            right, written = right + of_scores, written + of_scores
        lse = softmax[self.tokens, :2].sum(1, keepdim=True)
        slope = portable.softcap_slope(logprobs + lse, self.transform)
        scale = portable.given(self.transform.scale, 1.0) * (1.0 if slope is None else slope)
        old, mended = gradient.gather(1, columns), held & is_first
        new = (right * scale).to(gradient.dtype).where(mended, old)
        # Every other place repeats one that is mended, so that no two disagree on an element.
        places = torch.arange(mended.shape[1], device=mended.device)
        places = places.where(mended, mended.byte().argmax(1, keepdim=True))
        gradient.scatter_(1, columns.gather(1, places), new.gather(1, places))
        return ((right * scale - new) + (old - written * scale)).where(mended, 0).sum(1)

    def _merged_repeats(self) -> tuple[Tensor, Tensor]:
        """Return the summed gradient of each id, and whether this is the id's first place."""
        assert self.picks.gradient is not None
        ids, (ordered, places) = self.ids.contiguous(), self.ids.sort(dim=1, stable=True)
        first, after = (torch.searchsorted(ordered, ids, right=side) for side in (False, True))
        own = self.picks.gradient[self.tokens]
        sums = torch.nn.functional.pad(own.gather(1, places).cumsum(1), (1, 0))
        total = own.where(after == first + 1, sums.gather(1, after) - sums.gather(1, first))
        return total, places.gather(1, first) == torch.arange(ids.shape[1], device=ids.device)
