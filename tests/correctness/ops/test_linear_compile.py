"""torch.compile around the loss, the "compile" backend inside it, and the operators' contracts."""

import pytest
import torch
from harness import (
    COMPILED,
    CUBLAS_HALF,
    DEVICE,
    FAST_ROUTES,
    FUSED,
    FUSED_HALF,
    assert_results,
    check,
    check_operators,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
)
from torch._dynamo.utils import counters

import flce
from flce.ops import linear_cross_entropy as op


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@torch._dynamo.config.patch(error_on_recompile=True)
def check_compiled_whole(route, names, compiler):
    @torch.compile(backend=compiler, fullgraph=True, dynamic=True)
    def step(input, head, bias, target, options):
        return flce.linear_cross_entropy(
            input, head, target, linear_bias=bias, backend=route.backend, **options
        )

    for tokens in (20, 37, 150):
        batch = make_batch(route.dtype, (2, tokens), bias="bias" in names)
        options = loss_options(names, batch.target, 300)
        upstream = options.pop("upstream", torch.tensor(2.5, device=DEVICE))
        leaves = batch.leaves()
        results = loss_and_gradients(step(*leaves, batch.target, options), leaves, upstream)
        assert_results(results, batch, route, upstream, **options)


@on_routes(*FAST_ROUTES, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize(
    "names",
    [[], ["none", "token_weights"], ["bias", "weight", "softcap", "z_loss", "divisor"]],
    ids="+".join,
)
def test_traces_whole_and_once_for_every_n(route, names):
    check_compiled_whole(route, names, "aot_eager")


@on_routes(FUSED)
@pytest.mark.parametrize("names", [[], ["recompute"]], ids="+".join)
def test_runs_under_inductor(route, names):
    check_compiled_whole(route, names, "inductor")


def test_the_module_and_its_stats_trace_whole(route):
    module = flce.LinearCrossEntropyLoss(return_stats=True, z_loss=0.1, backend=route.backend)
    batch = make_batch(route.dtype)
    arguments = (*batch.leaves()[:2], batch.target)
    traced = torch.compile(module, backend="aot_eager", fullgraph=True)(*arguments)
    assert all(map(torch.equal, traced, module(*arguments)))


@on_routes(COMPILED)
def test_the_compile_backend_compiles_its_steps_once(route):
    before = counters["stats"]["unique_graphs"]
    for tokens in (48, 1, 33, 300, 65):
        check(make_batch(route.dtype, tokens, ignored=0), route, chunk_size=64)
    assert counters["stats"]["unique_graphs"] - before == 2


@on_routes(*FAST_ROUTES, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_opcheck(route, reduction):
    batch = make_batch(route.dtype, 9, 16, 40, bias=True)
    options = {"reduction": reduction, "return_stats": True, "backend": route.backend}
    input, head, bias = batch.leaves()
    check_operators(
        op.OPERATOR, op.check(input, head, batch.target, bias, None, None, None, **options)
    )


def test_meta_tensors_give_shapes():
    input, head = (torch.empty(rows, 8, device="meta", requires_grad=True) for rows in (4, 6))
    target = torch.empty(4, dtype=torch.int64, device="meta")
    flce.linear_cross_entropy(input, head, target).backward()
    assert (input.grad.shape, head.grad.shape) == ((4, 8), (6, 8))
