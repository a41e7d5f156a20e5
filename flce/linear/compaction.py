"""Put the counted tokens first, for the engines that run in PyTorch. Kernels do it themselves."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from flce.linear.counting import Bound
from flce.operands import Parts
from flce.plan.passes import Pass
from flce.plan.stages import Stage, cut

# What a "softmax" stage makes of each token, and the value for one that it never sees.
_RESULTS = {"token_loss": 0, "softmax": 0, "argmax": -1, "entropy": 0, "picked": 0, "softmaxes": 0}
_GRADIENTS = ("grad_output", "score_factors", "pick_gradient")
_BY_TOKEN = ("target", "token_weights", "temperatures", "picks", *_GRADIENTS, *_RESULTS)


def begin(step: Pass, parts: Parts) -> None:
    """Order the tokens, and give every one the results of an ignored token."""
    if not step.compacts:
        return
    parts["order"].copy_(_counted_first(step, parts, step.tokens))
    made = {"grad_input": 0} if "grad_output" in step.layouts else {"grad_input": 0, **_RESULTS}
    for name in made.keys() & parts.keys():
        parts[name].fill_(made[name])


def _counted_first(step: Pass, parts: Parts, chunk: int) -> Tensor:
    ignored = parts["target"] == step.options.ignore_index
    chunks = torch.arange(step.tokens, device=ignored.device) // chunk
    return (2 * chunks + ignored).argsort(stable=True)


class Compaction:
    """A stage's tokens. Without `max_counted`, they stay as and where they are."""

    def __init__(self, step: Pass, stage: Stage, parts: Parts, bound: Bound) -> None:
        self.parts, self.given, self.order = dict[str, Any](parts), parts, None
        self.chunks = cut(range(step.tokens), stage.tokens)
        if not step.compacts:
            return
        is_own = step.options.objective and stage.kind == "softmax"
        self.order = _counted_first(step, parts, stage.tokens) if is_own else parts["order"]
        for name in _BY_TOKEN:
            if parts.get(name) is not None and parts[name].ndim:
                self.parts[name] = parts[name][self.order]
        # The first chunk writes dW, and an objective sees every chunk.
        sizes = [max(bound.among(x, is_own), is_own or x.start == 0) for x in self.chunks]
        self.chunks = [x[:size] for x, size in zip(self.chunks, sizes, strict=True) if size]

    def tokens_at(self, places: slice) -> slice | Tensor:
        return places if self.order is None else self.order[places]

    def return_results(self, places: slice) -> None:
        for name in self._moved(_RESULTS):
            self.given[name][self.tokens_at(places)] = self.parts[name][places]

    def fetch_gradients(self, places: slice) -> None:
        for name in self._moved(_GRADIENTS):
            self.parts[name][places] = self.given[name][self.tokens_at(places)]

    def _moved(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.parts.get(name) is not self.given.get(name)]
