"""linear_objective equals its objective on all rows at once, whatever the chunks."""

import functools
import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from budgets import phases_of
from gemms import counted_gemms
from harness import (
    COMPILED,
    CUBLAS_BF16,
    DEVICE,
    FUSED,
    GRADIENT_BOUND,
    PORTABLE,
    PORTABLE_BF16,
    assert_near,
    make_batch,
    on_routes,
    poisoned_memory,
)
from scores import with_k_targets

import flce
from flce import reference

ROWS, ROW = 6, 10
ADVANTAGES = torch.linspace(-1, 2, ROWS, device=DEVICE)[:, None]


def a_mean(scores):
    return -scores.logprobs.mean()


def closed_over_advantages(scores):
    return -(ADVANTAGES * scores.logprobs.exp()).sum()


def a_mask_from_the_scores(scores):
    return -scores.logprobs.sum() / (scores.argmax >= 0).sum()


def a_table_by_argmax(scores):
    seen = F.one_hot(scores.argmax.clamp_min(0), 300)[..., ::2].sum(-1)
    return (seen * scores.logprobs).sum()


def halves_as_pairs(scores):
    chosen, rejected = scores.logprobs.flatten(1).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).sum()


def whitened(scores):
    return (ADVANTAGES * (scores.lse - scores.lse.mean()) / scores.lse.std()).sum()


def a_perplexity(scores):
    return (-scores.logprobs.mean()).exp() + scores.entropy.mean().square()


def infinite_on_placeholders(scores):
    return scores.logprobs.sum() / (scores.lse[-1].max() - 1)


def raising_on_placeholders(scores):
    assert (scores.lse != 1).all()
    return scores.logprobs.sum()


APART = [a_mean, closed_over_advantages, a_mask_from_the_scores, a_table_by_argmax]
MEETING = [halves_as_pairs, whitened, a_perplexity, infinite_on_placeholders]
MEETING += [raising_on_placeholders]


def batch_of(route, **options):
    return make_batch(route.dtype, (ROWS, ROW), **options)


def fused(batch, route, **options):
    def call(input, head, bias, objective, *per_row):
        return flce.linear_objective(
            input, head, batch.target, objective, *per_row, linear_bias=bias, entropy=True,
            backend=route.backend, **{"chunk_size": 2 * ROW, **options},
        )[0]  # fmt: skip

    return call


def plain(batch, **options):
    def call(input, head, bias, objective, *per_row):
        scores = reference.linear_logprobs(input, head, batch.target, linear_bias=bias, **options)
        return objective(flce.TokenScores(*scores), *per_row)

    return call


def check(batch, route, program, others=(), frozen=False, transform=None, **options):
    """`program(call)` gives a loss, where `call(objective, *per_row)` is the function to test."""

    def results(call, dtype):
        leaves = batch.leaves(dtype)
        if frozen:
            leaves[1:] = [x if x is None else x.detach() for x in leaves[1:]]
        loss = program(functools.partial(call, *leaves))
        trained = [x for x in (*leaves, *others) if x is not None and x.requires_grad]
        return [loss.detach(), *torch.autograd.grad(1.7 * loss, trained)]

    transform = transform or {}
    with poisoned_memory(), counted_gemms() as gemms:
        ours = results(fused(batch, route, **options, **transform), None)
    exact = results(plain(batch, **transform), torch.float64)
    assert_near(ours[0], exact[0], 1e-4, what="loss")
    for found, expected in zip(ours[1:], exact[1:], strict=True):
        assert_near(found, expected, max(GRADIENT_BOUND[route.dtype], 3e-5))
    return gemms


def check_objective(batch, route, objective, **options):
    return check(batch, route, lambda call: call(objective), **options)


@pytest.mark.parametrize("objective", APART)
def test_rows_that_do_not_meet_take_three_gemms(route, objective):
    gemms = check_objective(batch_of(route), route, objective)
    assert (gemms.products, gemms.redone) == (3, 0)


@pytest.mark.sanitizer
@pytest.mark.parametrize("objective", MEETING)
def test_rows_that_meet_have_their_gradients_made_again(route, objective):
    gemms = check_objective(batch_of(route, bias=True), route, objective)
    assert (gemms.products, gemms.redone) == ((3, 1) if route == FUSED else (6, 0))


def test_in_one_chunk_rows_meet_for_nothing(route):
    gemms = check_objective(batch_of(route), route, halves_as_pairs, chunk_size=None)
    assert (gemms.products, gemms.redone) == (3, 0)


@pytest.mark.parametrize("seed", range(5))
def test_random_calls_whose_rows_meet(route, seed):
    choose = random.Random(f"{route} {seed}")
    batch = batch_of(route, hidden=choose.choice([48, 264]), vocab=1300, bias=seed % 2 == 0)
    batch = with_k_targets(batch, choose.choice([None, None, 3]))
    options = {
        "chunk_size": choose.choice([ROW, 3 * ROW, 5 * ROW]),
        "max_counted": choose.choice([None, "count"]),
        "frozen": seed == 1,
    }
    transform = choose.choice([{}, {"softcap": 6.0, "temperature": 0.8}])
    check_objective(batch, route, a_perplexity, transform=transform, **options)


@pytest.mark.slow
@on_routes(FUSED, CUBLAS_BF16)
@pytest.mark.parametrize("objective", [a_mean, halves_as_pairs])
def test_with_the_logits_in_dw_and_a_float32_sum_of_it(route, objective, monkeypatch):
    batch = make_batch(route.dtype, (10, 16), 512, 1793, bias=True)
    input, head, bias = batch.leaves()
    explain = functools.partial(
        flce.explain, input, head, batch.target, objective, of=flce.linear_objective,
        linear_bias=bias, entropy=True, backend=route.backend, chunk_size=16,
    )  # fmt: skip
    budget = head.nbytes * 8 // 7  # too little for a float32 sum of all of dW
    four_products = [SimpleNamespace(seconds=math.inf)]
    with monkeypatch.context() as patch:  # at this size they would be quicker
        patch.setattr("flce.plan.objective.passes_of", lambda *_: four_products)
        explain(max_scratch=budget)
    first, *others = phases_of(explain(max_scratch=budget))
    assert first.free_bytes
    assert first.accumulator == torch.float32
    assert others
    check_objective(batch, route, objective, chunk_size=16, max_scratch=budget)


@pytest.mark.slow
@on_routes(COMPILED, PORTABLE_BF16)
def test_on_the_other_backends(route):
    check_objective(batch_of(route), route, halves_as_pairs)


@pytest.mark.parametrize("chunk_size", [None, 2 * ROW, 2], ids=["one chunk", "three", "after"])
@pytest.mark.parametrize("with_loss", [True, False])
def test_a_term_that_is_taken_out_gets_its_gradient(route, chunk_size, with_loss):
    values = torch.randn(ROWS, 1, device=DEVICE, requires_grad=True)

    def program(call):
        taken = {}

        def objective(scores, values):
            ratio = scores.logprobs.exp()
            taken["term"] = (ratio * values).sum() - scores.entropy.sum()
            return -ratio.sum()

        loss = call(objective, 2 * values)
        return loss + taken["term"] if with_loss else taken["term"]

    check(batch_of(route), route, program, [values], chunk_size=chunk_size)


@on_routes(PORTABLE)
@pytest.mark.parametrize("of", [0, 1], ids=["the scores", "per_row"])
def test_a_term_of_a_trial_raises(route, of):
    batch, terms = batch_of(route), []
    leaves, values = batch.leaves(), torch.ones(ROWS, device=DEVICE, requires_grad=True)

    def objective(scores, values):
        terms.append((scores.lse, values)[of].sum())
        return a_mean(scores)

    loss = fused(batch, route)(*leaves, objective, values)
    with pytest.raises(RuntimeError, match="kept from an early call"):
        torch.autograd.grad(loss + sum(terms), (leaves[0], values)[of])


@pytest.mark.parametrize("takes_a_term", [False, True])
def test_a_parameter_that_is_closed_over_gets_its_gradient(route, takes_a_term):
    parameter = torch.tensor(0.3, device=DEVICE, requires_grad=True)

    def program(call):
        taken, factor = {}, parameter.exp()

        def objective(scores):
            taken["term"] = scores.lse.mean()
            return (factor * scores.logprobs).exp().sum()

        return call(objective) + (taken["term"] if takes_a_term else 0)

    gemms = check(batch_of(route), route, program, [parameter])
    assert (gemms.products, gemms.redone) == (6 if takes_a_term else 3, 0)


@on_routes(PORTABLE)
@pytest.mark.parametrize("trains", [False, True])
def test_an_objective_may_overwrite_its_arguments(route, trains):
    weights = torch.rand(ROWS, 1, device=DEVICE).requires_grad_(trains)

    def objective(scores, weights):
        return (weights.mul_(2) * scores.logprobs.mul_(3)).sum()

    gemms = check(batch_of(route), route, lambda call: call(objective, weights + 1), [weights])
    assert gemms.products == 3


@on_routes(PORTABLE)
def test_random_numbers_are_those_of_one_call(route):
    drawn = []

    def program(call):
        torch.manual_seed(1)
        loss = call(lambda x: (torch.rand(ROWS, ROW, device=DEVICE) * x.logprobs).sum())
        drawn.append(torch.rand(3, device=DEVICE))
        return loss

    assert check(batch_of(route), route, program).products == 3
    assert torch.equal(*drawn)


@on_routes(PORTABLE)
def test_a_compiled_objective(route):
    torch.compiler.reset()
    objective = torch.compile(closed_over_advantages, backend="aot_eager", dynamic=True)
    assert check_objective(batch_of(route), route, objective).products == 3


@on_routes(FUSED, CUBLAS_BF16, PORTABLE_BF16)
@pytest.mark.parametrize("chunk_size", [None, 2 * ROW])
@pytest.mark.parametrize("spread", [0.003, 0.1, 0.5, 2, 12])
def test_the_entropy_alone_keeps_the_bound_at_any_spread_of_the_logits(route, spread, chunk_size):
    batch = batch_of(route, hidden=64, vocab=1000)
    batch.head *= spread / 2
    check_objective(batch, route, lambda x: x.entropy.sum(), chunk_size=chunk_size)


@on_routes(FUSED, CUBLAS_BF16)
def test_an_entropy_bonus_on_a_flat_softmax_takes_three_gemms(route):
    batch = batch_of(route)
    batch.head *= 0.01
    gemms = check_objective(
        batch, route, lambda x: (ADVANTAGES.relu() * x.logprobs + 0.05 * x.entropy).sum()
    )
    assert (gemms.products, gemms.redone) == (3, 0)


@on_routes(FUSED, CUBLAS_BF16)
def test_a_softcap_that_saturates_every_logit(route):
    batch = batch_of(route, bias=True)
    batch.bias[:] = 16
    check_objective(batch, route, lambda x: x.lse.sum(), transform={"softcap": 4.0})


@pytest.mark.gpu
@pytest.mark.parametrize("chunk_size", [None, 2 * ROW, 2], ids=["one chunk", "three", "after"])
def test_a_scalar_on_the_cpu_is_as_one_on_the_device(route, chunk_size):
    batch = batch_of(route)
    check_objective(batch, route, lambda x: a_mean(x).cpu(), chunk_size=chunk_size)
    input, head, _ = leaves = batch.leaves()
    loss = fused(batch, route, chunk_size=chunk_size)(*leaves, lambda _: torch.tensor(0.0))
    assert loss.device == input.device
    (3 * loss + 0 * input.sum() + 0 * head.sum()).backward()
    assert not input.grad.any()
    assert not head.grad.any()


@pytest.mark.gpu
def test_a_cuda_graph_decides_at_each_replay_whether_rows_meet(route):
    batch, coupling = batch_of(route), torch.zeros((), device=DEVICE)
    leaves = batch.leaves()

    def objective(scores):
        return a_mean(scores) + coupling * halves_as_pairs(scores)

    def gradients(call, leaves):
        return torch.autograd.grad(call(*leaves, objective), leaves[:2])

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        gradients(fused(batch, route), leaves)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours = gradients(fused(batch, route), leaves)
    for value in (0, 1, 0):
        coupling.fill_(value)
        graph.replay()
        for pair in zip(ours, gradients(plain(batch), batch.leaves(torch.float64)), strict=True):
            assert_near(*pair, GRADIENT_BOUND[route.dtype])
