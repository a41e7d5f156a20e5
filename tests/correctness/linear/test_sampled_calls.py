"""grad_precision="sampled" in real programs: seeds, checkpoints, compilers, graphs and shards."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    CUBLAS_BF16,
    CUBLAS_HALF,
    DEVICE,
    FAST_ROUTES,
    FUSED,
    FUSED_HALF,
    PORTABLE,
    Batch,
    assert_near,
    assert_results,
    check_operators,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    poisoned_memory,
    relative_errors,
    run_flce,
    run_reference,
)
from sampled import (
    FEW_SAMPLES,
    KEEPS_ALL,
    assert_square_root_law,
    batch_of_large_terms,
    copies_of,
    errors_of_the_mean,
    many_copies,
    with_ids_among_unmasked,
)
from scores import assert_scores, random_upstreams, run_scores, scores_and_gradients
from shards import SIZES, joined, loss_of, own_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flce
from flce.ops import linear_cross_entropy as op


def seeded(seed, batch, route, **options):
    torch.manual_seed(seed)
    return run_flce(batch, route.backend, **options, **FEW_SAMPLES)


def test_a_seed_fixes_the_bits_whatever_the_chunks(route):
    batch = make_batch(route.dtype, 150, bias=True)
    first, again, other = (seeded(seed, batch, route) for seed in (1, 1, 2))
    assert all(map(torch.equal, first, again))
    assert [torch.equal(*pair) for pair in zip(first, other, strict=True)] == [True] + [False] * 3
    for ours, expected in zip(seeded(1, batch, route, chunk_size=64), first, strict=True):
        assert_near(ours, expected, 1e-2)  # cuBLAS may round a smaller GEMM otherwise


def test_a_second_backward_sees_the_same_draw(route):
    batch = make_batch(route.dtype)
    input, head, _ = batch.leaves()
    loss = flce.linear_cross_entropy(
        input, head, batch.target, backend=route.backend, **FEW_SAMPLES
    )
    first, second = (
        torch.autograd.grad(x * loss, (input, head), retain_graph=True) for x in (1, 4)
    )
    torch.testing.assert_close([4 * x for x in first], list(second), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_sees_the_same_draw_and_the_same_later_dropout(route, reentrant):
    batch, results = make_batch(route.dtype), []

    def loss(input, head):
        options = {"reduction": "none", "backend": route.backend, **FEW_SAMPLES}
        return F.dropout(flce.linear_cross_entropy(input, head, batch.target, **options)).sum()

    for run in (loss, lambda *leaves: checkpoint(loss, *leaves, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaves = batch.leaves()[:2]
        run(*leaves).backward()
        results.append([leaf.grad for leaf in leaves])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_it_keeps_only_its_lists_until_backward(route):
    batch, saved = make_batch(route.dtype, vocab=3000), []
    input, head, _ = batch.leaves()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        flce.linear_cross_entropy(input, head, batch.target, backend=route.backend, **FEW_SAMPLES)
    own = [x for x in saved if not any(x is y for y in (input, head, batch.target))]
    assert sorted(x.untyped_storage().nbytes() for x in own) == [4, 70 * 3 * 4, 70 * 2 * 17 * 4]


def test_the_module_samples(route):
    batch, module = (
        make_batch(route.dtype),
        flce.LinearCrossEntropyLoss(backend=route.backend, **FEW_SAMPLES),
    )
    expected, leaves = seeded(1, batch, route), batch.leaves()[:2]
    torch.manual_seed(1)
    assert all(
        map(torch.equal, loss_and_gradients(module(*leaves, batch.target), leaves), expected)
    )


def test_a_patched_model_samples():
    pytest.importorskip("transformers")
    from patched import step
    from tiny_models import make_inputs, make_model

    model, inputs = make_model(), make_inputs()
    stock, exact = step(model, inputs)
    errors = []
    for samples in (16, 4096):
        output, ours = step(
            flce.patch(model, grad_precision="sampled", grad_samples=samples), inputs
        )
        assert_near(output.loss.detach(), stock.loss.detach(), 1e-5)
        errors.append(relative_errors(ours, exact)[0])
    assert errors[0] > 0.02 > errors[1]


# Compilers


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_it_traces_whole_and_once_for_every_n(route, compiler):
    torch._dynamo.reset()

    @torch.compile(backend=compiler, fullgraph=True, dynamic=True)
    def step(input, head, bias, target):
        options = {"linear_bias": bias, "softcap": 2.0, "backend": route.backend, **KEEPS_ALL}
        return flce.linear_cross_entropy(input, head, target, **options)

    for tokens in (7, 20):
        batch = batch_of_large_terms(route.dtype, tokens)
        leaves = batch.leaves()
        results = loss_and_gradients(step(*leaves, batch.target), leaves)
        assert_results(results, batch, route, softcap=2.0)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_each_compiled_call_draws_anew(compiler):
    torch._dynamo.reset()
    batch = make_batch(torch.float32, vocab=40000, hidden=512, tokens=4, ignored=0)

    @torch.compile(backend=compiler, fullgraph=True)
    def step(input, head):
        scores = flce.linear_logprobs(input, head, batch.target, grad_precision="sampled")
        return scores.logprobs.sum()

    results = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        leaves = batch.leaves()[:2]
        results.append(loss_and_gradients(step(*leaves), leaves)[1])
    assert [torch.equal(results[0], x) for x in results[1:]] == [False, True]


def test_the_operator_keeps_its_contract(route):
    batch = make_batch(route.dtype, 9, bias=True)
    input, head, bias = batch.leaves()
    call = op.check(
        input, head, batch.target, bias, None, None, None, backend=route.backend, **FEW_SAMPLES
    )
    offsets = torch.rand(9, device=DEVICE)
    check_operators(op.OPERATOR, call._replace(operands=call.operands._replace(offsets=offsets)))


def test_a_graph_that_was_exported_without_gradients_gets_exact_ones():
    batch = make_batch(torch.float32)
    module, leaves = flce.LinearCrossEntropyLoss(**FEW_SAMPLES), batch.leaves()[:2]
    exported = torch.export.export(module, (batch.input, batch.head, batch.target)).module()
    assert_results(loss_and_gradients(exported(*leaves, batch.target), leaves), batch, PORTABLE)


def test_a_flop_counter_sees_one_gemm_and_the_sparse_terms():
    batch = make_batch(torch.float32)
    with FlopCounterMode(display=False) as counter:
        run_flce(batch, "auto", **FEW_SAMPLES)
    assert counter.get_total_flops() == 2 * 70 * 48 * (300 + 2 * 17)


# A GPU


@pytest.mark.gpu
@on_routes(*FAST_ROUTES, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("k_targets", [None, 3])
def test_a_cuda_graph_replays_with_other_labels(route, k_targets):
    """Capture also fails on any host sync."""
    batch = batch_of_large_terms(route.dtype, 300)
    batch = with_ids_among_unmasked(batch, k_targets) if k_targets else batch
    upstreams = random_upstreams(batch.target, tokens=(300,))
    run_scores(batch, route.backend, upstreams, **KEEPS_ALL)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_scores(batch, route.backend, upstreams, **KEEPS_ALL)
    for _ in range(2):
        batch.target.copy_(batch.target.roll(1, 0))
        graph.replay()
        assert_scores(results, batch, route, upstreams)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew(route):
    batch = make_batch(route.dtype)

    def step():
        input, head, _ = batch.leaves()
        options = {"label_smoothing": 0.1, "backend": route.backend, **FEW_SAMPLES}
        return loss_and_gradients(
            flce.linear_cross_entropy(input, head, batch.target, **options), [input, head]
        )

    step()
    graph, replays = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(2):
        graph.replay()
        replays.append([x.clone() for x in results])
    assert [torch.equal(*pair) for pair in zip(*replays, strict=True)] == [True, False, False]


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@on_routes(FUSED, CUBLAS_BF16)
@pytest.mark.parametrize(
    ("tokens", "hidden", "vocab", "options"),
    [(3001, 4096, 128256, {}), (4200, 64, 600_001, {"chunk_size": 4200})],  # over 2^31 logits
)
def test_the_mean_converges_on_real_sizes_with_skewed_classes(
    route, tokens, hidden, vocab, options
):
    batch = make_batch(route.dtype, tokens, hidden, vocab, ignored=0.1)
    batch.input[:, 0] = 1
    batch.head[:, 0] = -torch.arange(1, vocab + 1, device=DEVICE).log()
    batch.target.floor_divide_(vocab // 7).masked_fill_(batch.target < 0, -100)
    parts = zip(batch.input.split(512), batch.target.split(512), strict=True)
    exact, options = [[], 0], {"reduction": "sum", **options}
    for rows, labels in parts:
        _, of_rows, of_head = run_reference(
            Batch(rows, batch.head, labels), torch.float32, **options
        )
        exact = [[*exact[0], of_rows], exact[1] + of_head]
    exact[0] = torch.cat(exact[0])
    assert all(map(torch.equal, *(seeded(1, batch, route, **options) for _ in range(2))))
    sums, errors = [torch.zeros_like(x) for x in exact], []
    for draws in range(1, 17):
        for total, ours in zip(sums, seeded(draws, batch, route, **options)[1:], strict=True):
            total += ours
        if draws in (1, 16):
            errors.append(
                torch.stack(
                    [(x / draws - y).norm() / y.norm() for x, y in zip(sums, exact, strict=True)]
                )
            )
    assert (errors[1] < 0.33 * errors[0] + 2e-3).all(), errors


# Shards


def check_shard_loss(route, names):
    batch = batch_of_large_terms(route.dtype, vocab=sum(SIZES))
    options = loss_options(names, batch.target, sum(SIZES))
    upstream, (input, head, bias) = options.pop("upstream", None), own_leaves(batch)
    with poisoned_memory():
        loss = loss_of(
            input,
            head,
            batch.target,
            linear_bias=bias,
            backend=route.backend,
            **options,
            **KEEPS_ALL,
        )
        results = loss_and_gradients(loss, [input, head, bias], upstream)
    assert_results(joined(results, 2), batch, route, upstream, **options)


def check_shard_scores(route):
    batch = with_ids_among_unmasked(batch_of_large_terms(route.dtype, vocab=sum(SIZES)), 3)
    upstreams, leaves = random_upstreams(batch.target, tokens=(12,)), own_leaves(batch)
    scores = flce.vocab_parallel_linear_logprobs(
        *leaves[:2], batch.target, linear_bias=leaves[2], entropy=True, softcap=1.0,
        backend=route.backend, **KEEPS_ALL,
    )  # fmt: skip
    results = joined(scores_and_gradients(scores, leaves, upstreams), 5)
    assert_scores(results, batch, route, upstreams, softcap=1.0)


def check_shards_converge(route):
    """The head's rows share a mean, which only a correction over all ranks cancels."""
    batch, errors = make_batch(route.dtype, 24, vocab=sum(SIZES)), []
    batch.head += 4
    torch.manual_seed(torch.distributed.get_rank())  # ranks need not share their offsets
    for copies in (1, many_copies(route)):
        copied = copies_of(batch, copies)
        leaves = own_leaves(copied)[:2]
        loss = loss_of(*leaves, copied.target, backend=route.backend, **FEW_SAMPLES)
        ours = joined(loss_and_gradients(loss, leaves), 2)[1:]
        errors.append(errors_of_the_mean(ours, run_reference(copied, torch.float64)[1:], copies))
    assert errors[0][0] < 0.5
    assert_square_root_law(*errors, many_copies(route))


def test_shards_keep_large_terms_exactly(ranks, route):
    ranks.run(check_shard_loss, route, ["weight", "label_smoothing", "z_loss", "none"])
    ranks.run(check_shard_scores, route)


def test_the_mean_of_many_draws_converges_over_shards(ranks, route):
    ranks.run(check_shards_converge, route)
