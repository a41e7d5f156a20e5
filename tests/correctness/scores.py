"""The comparison of per-token scores, and of gradients through them, with float64."""

import torch
import torch.nn.functional as F
from harness import GRADIENT_BOUND, assert_near, reference_options

from flce import reference

SCORES = ["logprobs", "lse", "entropy"]


def random_upstreams(target, names=SCORES):
    return {name: torch.randn(target.shape, device=target.device) for name in names}


def scores_and_gradients(scores, leaves, upstreams):
    outputs = [scores[SCORES.index(name)] for name in upstreams]
    trained = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    gradients = torch.autograd.grad(outputs, trained, list(upstreams.values()))
    return [*(score.detach() for score in scores), *gradients]


def _reference(batch, dtype, upstreams, options):
    input, head, bias = leaves = batch.leaves(dtype)
    logits = F.linear(input, head, bias).to(torch.promote_types(dtype, torch.float32))
    scores = reference.logprobs(logits, batch.target, **reference_options(options, dtype))
    return scores_and_gradients(scores, leaves, upstreams)


def assert_scores(results, batch, route, upstreams, **options):
    exact, eager = (
        _reference(batch, dtype, upstreams, options) for dtype in (torch.float64, route.dtype)
    )
    wide = torch.promote_types(route.dtype, torch.float32)
    rounds_logits = route.name == "cublas" and route.dtype != wide
    names = (*SCORES, "argmax", "dX", "dW", "dbias")
    for name, ours, expected, theirs in zip(names, results, exact, eager, strict=False):
        if name == "argmax":  # rounded logits can tie
            assert ((ours == expected) | (ours == theirs)).all()
        elif name in SCORES and not rounds_logits:
            assert ours.dtype == wide
            assert_near(ours, expected, GRADIENT_BOUND[wide], what=name)
        else:
            assert_near(ours, expected, GRADIENT_BOUND[route.dtype], theirs, name)
