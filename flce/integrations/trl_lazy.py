"""Keep lazy logits away from the kernel of TRL's `selective_log_softmax`, which reads real ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flce.lazy.logits import LazyLogits
from flce.lazy.questions import logprobs_and_entropy


def with_lazy_logits(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(
        logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
    ) -> Any:
        if not isinstance(logits, LazyLogits):
            return kernel(logits, index, temperature=temperature, row_mask=row_mask)
        if row_mask is None:
            return logprobs_and_entropy(logits / temperature, index)
        skipped = row_mask == 0  # the index of such a row may be anything
        scores = logprobs_and_entropy(logits / temperature, index.masked_fill(skipped, 0))
        return tuple(each.masked_fill(skipped, 0) for each in scores)

    return call
