"""The forward of `linear_topk` in PyTorch."""

import torch
from torch import Tensor

from flce.backends.labels import assert_temperatures
from flce.backends.portable import cross_entropy as portable
from flce.backends.portable.chunks import ChunkedBackend, ChunkSteps, Scratch, nan_unless_finite
from flce.backends.portable.compiled import caller_for
from flce.operands import TokenResults, Transform
from flce.runtime.passes import Phase

_CHUNK_LOGITS = 2**25


def _largest_classes(logits: Tensor, k: int) -> Tensor:
    """`Tensor.topk` breaks ties as it likes. This gives them to the lower class."""
    logits = logits.nan_to_num(torch.inf, torch.inf, -torch.inf)
    least, vocab = logits.topk(k).values[:, -1:], logits.shape[1]
    from_the_end = vocab - torch.arange(vocab, dtype=torch.int32, device=logits.device)
    claims = from_the_end.where(logits == least, 0).masked_fill_(logits > least, vocab + 1)
    classes = claims.topk(k).indices.sort(1).values
    return classes.gather(1, logits.gather(1, classes).argsort(dim=1, descending=True, stable=True))


def _top_k(
    products: Tensor, temperatures: Tensor | None, transform: Transform, k: int
) -> TokenResults:
    transform = portable.in_columns(transform._replace(temperatures=temperatures))
    columns = torch.arange(products.shape[1], device=products.device)
    logits = portable.transformed(products, columns, transform)
    classes = _largest_classes(logits, k)
    peak = logits.gather(1, classes[:, :1])
    shifted = logits.sub_(peak).gather(1, classes)
    # The largest logit is left out of the sum, so that a confident token keeps its digits.
    rest = logits.exp_().scatter_(1, classes[:, :1], shifted[:, :1]).sum(1, keepdim=True)
    log_total = rest.log1p()
    return TokenResults(shifted - log_total, torch.cat([peak, log_total, log_total], 1), classes)


class _TopKSteps(ChunkSteps):
    def finish_softmax(self, classes: range) -> None:
        workspace, products = self.workspace, self.block(self.scratch.logits, classes)
        transform, temperatures = portable.split_transform(workspace.transform, self.tokens)
        if temperatures is not None:
            assert_temperatures(temperatures, None)
        self.project(self.rows, self.head.weight, classes, products)
        if transform.softcap is not None:
            products += nan_unless_finite(self.rows)[:, None]
        call, shared = caller_for(self.backend.name), (transform, self.options.top_k)
        results = call(_top_k, (products, temperatures), shared, None)
        portable.store(results, workspace.results, self.tokens)


class PortableTopK(ChunkedBackend):
    """Its plans have one "softmax" phase, over the whole vocabulary."""

    steps = _TopKSteps

    def can_slice(self, with_dgrad: bool) -> bool:
        return False

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        return self.tokens_for_logits(_CHUNK_LOGITS)

    def scratch(self, phase: Phase) -> Scratch:
        return super().scratch(phase)._replace(logits=self.block(phase, self.wide))
