"""Upstream gradients, frozen parts, layouts, autocast and ordinary training patterns."""

import dataclasses
import itertools

import pytest
import torch
from harness import (
    ALL_DTYPES,
    CUBLAS_HALF,
    DEVICE,
    FUSED,
    GRADIENT_BOUND,
    LAYOUTS,
    PORTABLE,
    Products,
    Route,
    assert_near,
    assert_results,
    check,
    expanded,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    poisoned_memory,
    run_flce,
    run_reference,
)
from torch.autograd import forward_ad

import flce
from flce import reference


def loss_of(batch, leaves, route, **options):
    input, head, bias = leaves
    return flce.linear_cross_entropy(
        input, head, batch.target, linear_bias=bias, backend=route.backend, **options
    )


@pytest.mark.parametrize("hidden", [10, 16])
def test_each_token_has_its_own_upstream_gradient(route, hidden):
    if hidden == 10 and route == FUSED:
        route = Route("cublas", route.dtype)  # rows of 20 bytes
    upstream = torch.tensor([0, 3, -1, 0.01, 2, 0.5, 7, 1], device=DEVICE)
    batch = make_batch(route.dtype, 8, hidden, 15, ignored=0)
    assert not check(batch, route, upstream, reduction="none")[1][0].any()


@on_routes(*ALL_DTYPES)
def test_backward_scales_correctly_each_time(route):
    batch = make_batch(route.dtype, bias=True)
    leaves = batch.leaves()
    loss = loss_of(batch, leaves, route)
    factors = [torch.tensor(factor, device=DEVICE) for factor in (2.5, 1.0, -10 / 3)]
    runs = [torch.autograd.grad(factor * loss, leaves, retain_graph=True) for factor in factors]
    for factor, gradients in zip(factors, runs, strict=True):
        assert_results([loss.detach(), *gradients], batch, route, factor)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nothing_is_mutated_and_the_loss_is_an_ordinary_tensor(route, reduction):
    batch = make_batch(route.dtype, bias=True)
    options = loss_options(["weight", "token_weights"], batch.target, 300)
    leaves = batch.leaves()
    loss = loss_of(batch, leaves, route, reduction=reduction, **options)
    upstream = torch.full_like(loss, 4.0)
    given = [*leaves, batch.target, *options.values(), upstream]
    before = [tensor.clone() for tensor in given]
    loss /= 4
    loss.backward(upstream)
    assert all(map(torch.equal, given, before))
    results = [4 * loss.detach(), *(leaf.grad for leaf in leaves)]
    assert_results(results, batch, route, reduction=reduction, **options)
    fresh = make_batch(route.dtype)
    untouched = fresh.input.clone(), fresh.head.clone()
    run_flce(fresh, route.backend, reduction=reduction)
    assert all(map(torch.equal, (fresh.input, fresh.head), untouched))


def test_autograd_takes_the_precomputed_gradients_without_a_copy(route):
    batch = make_batch(route.dtype, bias=True)
    leaves = batch.leaves()
    loss = loss_of(batch, leaves, route)
    addresses = [gradient.data_ptr() for gradient in loss.grad_fn.precomputed.gradients]
    (2.5 * loss).backward()
    assert [leaf.grad.data_ptr() for leaf in leaves] == addresses


def test_forward_mode_raises_instead_of_dropping_the_tangent(route):
    batch = make_batch(route.dtype)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(batch.input, torch.ones_like(batch.input))
        with pytest.raises(NotImplementedError, match="jvp"):
            loss_of(batch, (dual, batch.head, None), route)


def test_double_backward_raises(route):
    batch = make_batch(route.dtype)
    leaves = batch.leaves()
    with pytest.raises(RuntimeError, match="does not support double backward"):
        torch.autograd.grad(loss_of(batch, leaves, route), leaves[0], create_graph=True)


@pytest.mark.parametrize("names", [["label_smoothing"], ["recompute"], ["none"]], ids="+".join)
@pytest.mark.parametrize("trained", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_frozen_parts(route, trained, names):
    batch = make_batch(route.dtype, bias=True)
    options = loss_options(names, batch.target, 300)
    upstream = options.pop("upstream", None)
    leaves = [leaf.requires_grad_(flag) for leaf, flag in zip(batch.leaves(), trained, strict=True)]
    with poisoned_memory():
        loss_of(batch, leaves, route, **options).backward(upstream)
    exact = run_reference(batch, torch.float64, upstream, **options)
    for leaf, expected in zip(leaves, exact[1:], strict=True):
        if leaf.requires_grad:
            assert_near(leaf.grad, expected, GRADIENT_BOUND[route.dtype])
        else:
            assert leaf.grad is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_made_without_grad_mode(route, mode):
    batch = make_batch(route.dtype, bias=True)
    with mode():
        loss = loss_of(batch, batch.leaves(), route)
        with Products() as products:
            loss_of(batch, batch.leaves(), route)
    assert products.passes == ["loss"]
    assert not loss.requires_grad
    assert_near(loss, run_reference(batch, torch.float64)[0], 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("part", ["input", "head", "vectors"])
def test_layouts(route, layout, part):
    batch = make_batch(route.dtype, (4, 12), bias=True)
    batch.target[0, 0] = 1
    options = loss_options(["weight", "token_weights", "none"], batch.target, 300)
    if part == "vectors":
        batch.target, batch.bias = layout(batch.target), layout(batch.bias)
        options.update({k: layout(v) for k, v in options.items() if isinstance(v, torch.Tensor)})
    else:
        batch = dataclasses.replace(batch, **{part: layout(getattr(batch, part))})
    results = run_flce(batch, route.backend, **options)
    if (part, layout) == ("head", expanded):
        # Equal rows of W make dX zero, which has no relative error.
        exact = run_reference(batch, torch.float64, **options)
        assert_near(results[2], exact[2], GRADIENT_BOUND[route.dtype])
    else:
        assert_results(
            results,
            batch,
            Route(planned(batch, route.backend, **options).route, route.dtype),
            **options,
        )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_narrow_labels(route, dtype):
    batch = make_batch(route.dtype, vocab=200, ignored=0)
    batch.target[0] = 156  # the bits of -100 in a byte
    narrow = dataclasses.replace(batch, target=batch.target.to(dtype))
    assert all(map(torch.equal, run_flce(narrow, route.backend), run_flce(batch, route.backend)))


def test_one_token_without_leading_dimensions(route):
    check(make_batch(route.dtype, (), ignored=0), route, reduction="none")


@on_routes(FUSED, CUBLAS_HALF, Route("torch", torch.bfloat16))
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_autocast_gives_gradients_in_each_tensors_dtype(route, bias, recompute):
    narrow = make_batch(route.dtype, bias=bias)
    leaves = narrow.leaves(torch.float32)
    if bias:
        leaves[0] = narrow.leaves()[0]  # as a layer under autocast hands it on
    with torch.autocast(DEVICE, route.dtype):
        loss = loss_of(narrow, leaves, route, recompute=recompute, chunk_size=32)
        assert flce.explain(*leaves[:2], narrow.target, backend=route.backend).route == route.name
    results = loss_and_gradients(loss, leaves)
    assert [r.dtype for r in results[1:]] == [leaf.dtype for leaf in leaves if leaf is not None]
    assert_results(results, narrow, route)


@pytest.mark.parametrize("divisor", [8, torch.tensor(8)], ids=["number", "tensor"])
def test_micro_batches_add_up_to_the_joined_batch(route, divisor):
    batch = make_batch(route.dtype, 16, ignored=0)
    batch.target[1:9] = -100  # 1 and 7 counted tokens
    divisor = divisor.to(DEVICE) if isinstance(divisor, torch.Tensor) else divisor
    input, head, _ = leaves = batch.leaves()
    loss = sum(
        flce.linear_cross_entropy(rows, head, labels, divisor=divisor, backend=route.backend)
        for rows, labels in zip(input.chunk(2), batch.target.chunk(2), strict=True)
    )
    assert_results(loss_and_gradients(loss, leaves), batch, route)


def test_a_head_tied_to_the_embedding_and_adapted_by_lora(route):
    batch = make_batch(route.dtype)
    ids = torch.randperm(300, device=DEVICE)[:70]
    factors = [(torch.randn(s, device=DEVICE) * 0.1).to(route.dtype) for s in [(300, 4), (4, 48)]]

    def results(dtype, function, **options):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (batch.head, *factors)]
        embedding, up, down = leaves
        loss = function(embedding[ids], embedding + up @ down, batch.target, **options)
        return loss_and_gradients(loss, leaves)

    ours = results(route.dtype, flce.linear_cross_entropy, backend=route.backend)
    exact, eager = (
        results(dtype, reference.linear_cross_entropy) for dtype in (torch.float64, route.dtype)
    )
    for actual, expected, theirs in zip(ours, exact, eager, strict=True):
        assert_near(actual, expected, GRADIENT_BOUND[route.dtype], theirs)


@on_routes(PORTABLE)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradients_match_finite_differences(route, reduction):
    batch = make_batch(torch.float64, 5, 3, 7, bias=True)
    names = ["weight", "label_smoothing", "logit_scale", "softcap", "z_loss", "token_weights"]
    options = loss_options(names, batch.target, 7)
    assert torch.autograd.gradcheck(
        lambda *leaves: loss_of(batch, leaves, route, reduction=reduction, **options),
        batch.leaves(),
        nondet_tol=1e-12,  # a second backward takes the other schedule
    )
