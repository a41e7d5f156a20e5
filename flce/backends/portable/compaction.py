"""Put the counted tokens first, under `max_counted`. The tiled backends have a kernel for it."""

import torch
from torch import Tensor

from flce.integers import split
from flce.runtime.passes import PassPlan, Phase, Run
from flce.runtime.workspace import Workspace, map_arrays


def order_tokens(plan: PassPlan, workspace: Workspace) -> None:
    """Also give every token the results of an ignored one, since no chunk may hold it."""
    workspace.order.copy_(_counted_first(plan, workspace, len(workspace.order)))
    made = [] if plan.problem.is_backward else _results(workspace)
    for tensor in (workspace.gradients.input, *made):
        if tensor is not None:
            tensor.fill_(-1 if tensor is workspace.results.argmax else 0)


def _counted_first(plan: PassPlan, workspace: Workspace, chunk: int) -> Tensor:
    ignored = workspace.target == plan.problem.options.ignore_index
    chunks = torch.arange(len(ignored), device=ignored.device) // chunk
    return (2 * chunks + ignored).argsort(stable=True)


def _results(workspace: Workspace) -> list[Tensor | None]:
    """Return what a "softmax" phase makes of each token."""
    logprobs = workspace.targets and workspace.targets.logprobs
    return [*workspace.results, logprobs, workspace.softmaxes]


def _upstream(workspace: Workspace) -> list[Tensor | None]:
    factors = workspace.criterion and workspace.criterion.score_factors
    return [workspace.grad_output, factors, workspace.targets and workspace.targets.gradient]


def _inputs(workspace: Workspace) -> list[Tensor | None]:
    criterion, transform, targets = workspace.criterion, workspace.transform, workspace.targets
    weights, temperatures = (
        criterion and criterion.token_weights,
        transform and transform.temperatures,
    )
    return [workspace.target, weights, temperatures, targets and targets.ids]


class Compaction:
    """A phase's tokens. Without `max_counted`, they stay as and where they are."""

    def __init__(self, plan: PassPlan, phase: Phase, workspace: Workspace, run: Run) -> None:
        self.plan, self.run, self.given, self.workspace = plan, run, workspace, workspace
        self.chunks, self.order = split(range(run.tokens), run.tokens_a_chunk(phase)), None
        if not plan.backend.compacts:
            return
        is_own = plan.problem.options.objective and phase.kind == "softmax"
        self.order = (
            _counted_first(plan, workspace, run.chunk_tokens) if is_own else workspace.order
        )
        by_token = (*_inputs(workspace), *_upstream(workspace), *_results(workspace))
        moved = {id(x): x[self.order] for x in by_token if x is not None}
        self.workspace = map_arrays(lambda x: moved.get(id(x), x), workspace)
        # The first chunk writes dW, and an objective sees every chunk.
        sizes = [
            max(run.counted_in(chunk, at if is_own else None), is_own or at == 0)
            for at, chunk in enumerate(self.chunks)
        ]
        self.chunks = [chunk[:size] for chunk, size in zip(self.chunks, sizes, strict=True) if size]

    def tokens_at(self, places: slice) -> slice | Tensor:
        return places if self.order is None else self.order[places]

    def return_results(self, places: slice) -> None:
        for given, own in zip(_results(self.given), _results(self.workspace), strict=True):
            if given is not None and own is not None and own is not given:
                given[self.tokens_at(places)] = own[places]

    def fetch_upstream(self, places: slice) -> None:
        for given, own in zip(_upstream(self.given), _upstream(self.workspace), strict=True):
            if given is not None and own is not None and own is not given:
                own[places] = given[self.tokens_at(places)]
