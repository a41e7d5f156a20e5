"""The comparison of per-token scores, and of gradients through them, with float64."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from harness import GRADIENT_BOUND, assert_near, poisoned_memory, reference_options

import flce
from flce import reference

SCORES = ["logprobs", "lse", "entropy"]


def random_upstreams(target, names=SCORES, tokens=None):
    """`tokens` is their shape, where a token has K targets."""
    shapes = {
        name: target.shape if name == "logprobs" else tokens or target.shape for name in names
    }
    return {name: torch.randn(shape, device=target.device) for name, shape in shapes.items()}


def with_k_targets(batch, count, ignored=0.2):
    """Return the batch with ids that repeat, and with some ignored ones among a counted token's."""
    if count is None:
        return batch
    own = batch.target[..., None]
    ids = torch.randint(len(batch.head), (*batch.target.shape, count), device=own.device)
    draws = torch.rand(ids.shape, device=own.device)
    ids = ids.where(draws < 0.7, own).masked_fill((draws < ignored) | (own == -100), -100)
    ids[..., -1] = batch.target
    return dataclasses.replace(batch, target=ids)


def scores_and_gradients(scores, leaves, upstreams):
    outputs = [scores[SCORES.index(name)] for name in upstreams]
    trained = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    gradients = torch.autograd.grad(outputs, trained, list(upstreams.values()))
    return [*(score.detach() for score in scores), *gradients]


def _reference(batch, dtype, upstreams, options):
    input, head, bias = leaves = batch.leaves(dtype)
    logits = F.linear(input, head, bias).to(torch.promote_types(dtype, torch.float32))
    masked = None if bias is None else bias.isneginf()
    options = reference_options(options, dtype)
    scores = reference.logprobs(logits, batch.target, masked=masked, **options)
    return scores_and_gradients(scores, leaves, upstreams)


def exact_scores(batch, upstreams, **options):
    return _reference(batch, torch.float64, upstreams, options)


def _assert_argmax(ours, expected, batch, dtype, options):
    """Only a logit that ties with the largest, once both are rounded to `dtype`, may stand in."""
    differs = ours != expected
    assert (expected[differs] >= 0).all()
    input, head, bias = (x if x is None else x.detach() for x in batch.leaves(torch.float64))
    products = input[differs] @ head.T
    logits, scale = products if bias is None else products + bias, options.get("logit_scale", 1.0)
    logits = reference.transform_logits(logits, scale, options.get("softcap"))
    best, own = (logits.gather(1, x[differs][:, None])[:, 0] for x in (expected, ours))
    sizes = torch.maximum(products.abs().amax(1) * scale, best.abs())
    assert (best - own <= max(torch.finfo(dtype).eps, 1e-5) * sizes).all()


def assert_scores(results, batch, route, upstreams, **options):
    exact, eager = (
        _reference(batch, dtype, upstreams, options) for dtype in (torch.float64, route.dtype)
    )
    wide = torch.promote_types(route.dtype, torch.float32)
    names = (*SCORES, "argmax", "dX", "dW", "dbias")
    for name, ours, expected, theirs in zip(names, results, exact, eager, strict=False):
        if name == "argmax":
            _assert_argmax(ours, expected, batch, wide, options)
        elif name in SCORES:
            assert ours.dtype == wide
            assert_near(ours, expected, GRADIENT_BOUND[wide], what=name)
        else:
            assert_near(ours, expected, GRADIENT_BOUND[route.dtype], theirs, name)


def run_scores(batch, backend, upstreams, frozen=False, **options):
    input, head, bias = leaves = batch.leaves()
    for leaf in filter(torch.is_tensor, (head, bias)):
        leaf.requires_grad_(not frozen)
    scores = flce.linear_logprobs(
        input, head, batch.target, linear_bias=bias, entropy=True, backend=backend, **options
    )
    return scores_and_gradients(scores, leaves, upstreams)


def weighted_sum(scores, *upstreams):
    """The objective whose gradient, for each score, is its upstream."""
    pairs = zip(scores, upstreams, strict=False)
    return sum((score * weights).sum() for score, weights in pairs if weights is not None)


def run_objective(batch, backend, upstreams, **options):
    input, head, bias = leaves = batch.leaves()
    loss, scores = flce.linear_objective(
        input, head, batch.target, weighted_sum, *map(upstreams.get, SCORES), linear_bias=bias,
        entropy=True, backend=backend, **options,
    )  # fmt: skip
    return [*scores, *torch.autograd.grad(loss, [leaf for leaf in leaves if leaf is not None])]


def _check(run, batch, route, upstreams=None, **options):
    upstreams = upstreams or random_upstreams(batch.target, tokens=batch.input.shape[:-1])
    with poisoned_memory():
        results = run(batch, route.backend, upstreams, **options)
    options.pop("frozen", None)
    assert_scores(results, batch, route, upstreams, **options)
    return results


check_scores = functools.partial(_check, run_scores)
check_objective = functools.partial(_check, run_objective)
