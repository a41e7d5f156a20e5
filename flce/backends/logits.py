"""The two passes of cross-entropy on logits that the caller holds."""

import torch
from torch import Tensor

from flce.backends.heads import dense_rows
from flce.backends.plan import row_chunks
from flce.backends.routes import choose_row_route
from flce.backends.steps import row_steps
from flce.operands import Criterion, TokenResults, Transform
from flce.options import Options


def forward(logits: Tensor, criterion: Criterion, options: Options) -> TokenResults:
    route, logits = choose_row_route(logits.device, options), dense_rows(logits)
    transform = Transform.of(None, options.logit_scale, options.softcap)
    results = TokenResults.empty(criterion.target, options)
    with torch.cuda.device_of(logits):
        for start, rows in row_chunks(logits, route):
            row_steps(route).statistics(rows, start, transform, criterion, results)
    return results


def backward(
    logits: Tensor, criterion: Criterion, options: Options, softmax: Tensor, upstream: Tensor
) -> Tensor:
    route, logits = choose_row_route(logits.device, options), dense_rows(logits)
    transform = Transform.of(None, options.logit_scale, options.softcap)
    in_place, vocab = options.inplace_backward, logits.shape[1]
    out = logits.detach() if in_place else logits.new_empty(logits.shape)
    with torch.cuda.device_of(logits):
        chunks = zip(row_chunks(logits, route), row_chunks(out, route), strict=True)
        for (start, rows), (_, out_rows) in chunks:
            row_steps(route).gradient(
                rows, rows if in_place else out_rows, (start, 0), vocab, softmax, upstream,
                transform, criterion,
            )  # fmt: skip
    if in_place:
        torch.autograd.graph.increment_version(logits)  # autograd cannot see a kernel's writes
    return out
