"""`grad_precision="fp8"`: the gradients against float64, and the loss against the default's."""

import math

import pytest
import torch
import triton
import triton.language as tl
from budgets import assert_within, program_of
from gemms import counted_gemms
from harness import (
    DEVICE,
    FUSED,
    GRADIENT_BOUND,
    Batch,
    assert_bare_bound,
    assert_near,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    poisoned_memory,
    run_flce,
    run_reference,
)
from narrowing import FP8, fp8_at_any_size
from scores import check_objective, check_scores, random_upstreams, with_k_targets

import flce
from flce import reference
from flce.kernels.fp8.formats import to_fp8

pytestmark = [on_routes(FUSED), pytest.mark.usefixtures("route", "_at_any_size")]
BOUND = GRADIENT_BOUND[torch.bfloat16]


@pytest.fixture
def _at_any_size():
    with fp8_at_any_size():
        yield


def batch_of(*sizes, **options):
    return make_batch(torch.bfloat16, *sizes, **options)


def check(batch, upstream=None, redone=False, **options):
    """Hold the gradients to the bare bound, and the loss to the default's bits."""
    assert "run in FP8" in planned(batch, "triton", **FP8, **options).reason
    with counted_gemms() as gemms:
        results = run_flce(batch, "triton", upstream, **FP8, **options)
    assert redone is None or gemms.redone == redone
    assert torch.equal(results[0], run_flce(batch, "triton", upstream, **options)[0])
    assert_bare_bound(results, batch, BOUND, upstream, **options)
    return results


@triton.jit
def _round(source, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, to_fp8(tl.load(source + at), out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_rounding_is_pytorchs_but_saturates(dtype):
    values = torch.randn(4096, device=DEVICE) * 2.0 ** torch.randint(-20, 18, (4096,)).to(DEVICE)
    values[:2048] = values[:2048].bfloat16()  # many lie halfway
    values[0], largest = math.nan, torch.finfo(dtype).max
    _round[(1,)](values, out := torch.empty_like(values, dtype=dtype), 4096)
    expected = values.clamp(-largest, largest).to(dtype).float()
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("sizes", "chunk_size"),
    [((1, 8, 2), None), ((70, 48, 300), None), ((300, 264, 641), 130), ((20, 16, 9000), None)],
    ids=str,
)
def test_ragged_sizes(sizes, chunk_size):
    check(batch_of(*sizes, ignored=0.25 * (sizes[0] > 1)), chunk_size=chunk_size)


@pytest.mark.parametrize(
    "names",
    [
        "bias weight label_smoothing z_loss token_weights logit_scale divisor",
        "label_smoothing",
        "bias softcap sum",
    ],
)
def test_loss_options(names):
    batch = batch_of(70, 48, 1300, bias="bias" in names)
    batch.head *= 0.25  # with smoothing, a heavier tail would be made again
    options = loss_options(names.split(), batch.target, 1300)
    check(batch, torch.tensor(-3.0, device=DEVICE), **options)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(seed):
    torch.manual_seed(seed)
    tokens, hidden, vocab = (int(torch.randint(*x, ())) for x in [(30, 200), (3, 9), (100, 900)])
    batch = batch_of(tokens, 8 * hidden, vocab, ignored=float(torch.rand(())) * 0.7)
    batch.input *= 2 ** float(torch.randn(()))
    check(batch, chunk_size=int(torch.randint(60, 200, ())), redone=None)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("sharpness", [0.01, 4, 30, 1000], ids=["flat", "peaked", "over", "huge"])
def test_means_that_the_rows_of_x_and_of_w_share(sharpness):
    batch = batch_of(70, 48, 1300)
    batch.input[:, 0], batch.head[:, 0] = 300, 0
    batch.head[:, 1:] = batch.head[:, 1:] * sharpness + 8 * sharpness * batch.head[0, 1:]
    results = run_flce(batch, "triton", **FP8)
    assert_bare_bound(results, batch, BOUND)
    exact = run_reference(batch, torch.float64)[2]
    assert_near(results[2][:, 1:], exact[:, 1:], BOUND, what="dW beside the large column")


def test_a_row_of_the_head_that_is_a_thousand_times_the_others():
    batch = batch_of(70, 48, 1300, bias=True)
    batch.target[batch.target == 5] = 6
    batch.head[5], batch.bias[5] = batch.head[5] * 1000, -math.inf
    assert_bare_bound(run_flce(batch, "triton", **FP8), batch, BOUND)


def test_a_batch_of_confident_tokens_keeps_its_digits():
    batch = batch_of(40, 128, ignored=0)
    batch.input = (batch.head[batch.target] * 6).bfloat16()
    assert 0 < run_reference(batch, torch.float64)[0] < 1e-4
    assert_bare_bound(run_flce(batch, "triton", **FP8), batch, BOUND)


def test_a_softcap_that_flattens_the_largest_logits():
    batch = batch_of()
    batch.input *= 4
    check(batch, softcap=3.0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("likely", [61, 62, 63, 64, 65])
def test_as_many_equal_classes_as_the_list_has_slots(likely):
    batch = batch_of(20, ignored=0, bias=True)
    batch.input *= 1e-4
    batch.bias[:], batch.target[:] = -math.inf, 299
    batch.bias[torch.randperm(299)[:likely]], batch.bias[299] = 0, 0
    assert_bare_bound(run_flce(batch, "triton", **FP8), batch, BOUND)


def test_one_class_that_every_token_finds_likely():
    batch = batch_of(300, 16, bias=True)
    batch.bias[7] = 12
    check(batch)


def test_the_rows_of_rare_classes_have_their_gradient():
    batch = batch_of(128, bias=True, ignored=0)
    batch.bias[:], batch.target = 0, batch.target % 200
    batch.bias[200:] = -12
    ours, exact = run_flce(batch, "triton", **FP8)[2], run_reference(batch, torch.float64)[2]
    assert exact[200:].norm() < 1e-4 * exact.norm()
    assert_near(ours[200:], exact[200:], 2**-3 / 2)  # half of e5m2's largest rounding


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("ignored", [slice(None), slice(130, None), slice(None, 200)], ids=str)
def test_ignored_tokens_never_affect_a_result(ignored):
    batch = batch_of(260, 16, ignored=0)
    batch.target[ignored] = -100
    clean = check(batch, chunk_size=130)
    batch.input[ignored] = math.nan
    assert all(map(torch.equal, clean, run_flce(batch, "triton", chunk_size=130, **FP8)))


def test_a_nan_reaches_every_gradient_that_it_should():
    batch = batch_of(ignored=0)
    batch.input[3, 5] = math.nan
    loss, grad_input, grad_head = run_flce(batch, "triton", **FP8)
    assert loss.isnan()
    assert grad_input.isnan().any(1).nonzero().tolist() == [[3]]
    assert grad_head.isnan().any(1).all()


@pytest.mark.parametrize("trained", [0, 1], ids=["input", "head"])
def test_one_gradient_alone_has_the_same_bits(trained):
    batch = batch_of()
    leaves = [x.detach().requires_grad_(at == trained) for at, x in enumerate(batch.leaves()[:2])]
    with poisoned_memory():
        loss = flce.linear_cross_entropy(*leaves, batch.target, backend="triton", **FP8)
        (gradient,) = torch.autograd.grad(loss, leaves[trained])
    assert torch.equal(gradient, run_flce(batch, "triton", **FP8)[1 + trained])


def test_past_four_chunks_dw_adds_up_in_float32():
    batch = batch_of(100, 16, 130)
    for chunk_size, dtype in [(25, torch.bfloat16), (20, torch.float32)]:
        (step,) = planned(batch, "triton", chunk_size=chunk_size, **FP8).passes
        assert step.memory.outputs["grad_weight"].dtype == dtype
        check(batch, chunk_size=chunk_size)


def test_a_second_backward_recomputes_in_bfloat16():
    batch = batch_of()
    gradients = []
    for options in (FP8, {}):
        leaves = batch.leaves()[:2]
        loss = flce.linear_cross_entropy(*leaves, batch.target, backend="triton", **options)
        gradients += [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]
    assert not any(map(torch.equal, gradients[0], gradients[2]))
    assert all(map(torch.equal, gradients[1], gradients[3]))


@pytest.mark.parametrize(
    ("names", "count", "options"),
    [
        (["logprobs"], None, {}),
        (["logprobs", "lse", "entropy"], None, {"temperature": 0.7, "chunk_size": 40}),
        (["entropy"], None, {}),
        (["logprobs", "entropy"], None, {"softcap": 6.0}),
    ],
    ids=str,
)
def test_an_objective(route, names, count, options):
    batch = with_k_targets(batch_of(), count)
    upstreams = random_upstreams(batch.target, names, tokens=batch.input.shape[:-1])
    ours = check_objective(batch, route, upstreams, **FP8, **options)
    usual = check_objective(batch, route, upstreams, **options)
    assert list(map(torch.equal, ours, usual)) == [True] * 4 + [False] * 2


@pytest.mark.parametrize("sharpness", [0.1, 1], ids=["flat", "peaked"])
@pytest.mark.parametrize(
    ("objective", "count"),
    [
        (lambda x: x.entropy.sum(), None),
        (lambda x: x.lse.square().sum(), None),
        (lambda x: (x.logprobs.detach().softmax(-1) * x.logprobs).sum(), 40),
    ],
    ids=["entropy", "lse squared", "top-k distillation"],
)
def test_an_objective_with_no_large_target_term_keeps_the_bound(objective, count, sharpness):
    batch = with_k_targets(batch_of(), count, ignored=0)
    batch.head *= sharpness
    leaves, wide = batch.leaves()[:2], batch.leaves(torch.float64)[:2]
    loss, _ = flce.linear_objective(
        *leaves, batch.target, objective, entropy=True, backend="triton", chunk_size=40, **FP8
    )
    exact = objective(flce.TokenScores(*reference.linear_logprobs(*wide, batch.target)))
    for pair in zip(
        torch.autograd.grad(loss, leaves), torch.autograd.grad(exact, wide), strict=True
    ):
        assert_near(*pair, BOUND)


@pytest.mark.parametrize(
    "options", [{"z_loss": 0.1}, {"z_loss": 0.1, "label_smoothing": 0.2, "chunk_size": 16}], ids=str
)
def test_a_loss_whose_tail_outweighs_its_targets_is_made_again(options):
    batch = batch_of(bias=True)
    batch.bias[:] = 20
    check(batch, redone=True, **options)


def test_a_softcap_that_flattens_only_the_targets():
    batch = batch_of(bias=True, ignored=0)
    batch.bias[:], batch.bias[7], batch.target[:] = 0, 30, 7
    check(batch, redone=True, softcap=3.0)


def test_the_logprobs_of_a_frozen_head(route):
    batch = batch_of()
    upstreams = random_upstreams(batch.target, ["logprobs"])
    ours = check_scores(batch, route, upstreams, frozen=True, **FP8)
    assert not torch.equal(ours[-1], check_scores(batch, route, upstreams, frozen=True)[-1])


def test_a_module_and_torch_compile_give_the_functions_bits():
    batch, module = batch_of(), flce.LinearCrossEntropyLoss(backend="triton", **FP8)
    for function in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        leaves = batch.leaves()
        results = loss_and_gradients(function(*leaves[:2], batch.target), leaves)
        assert all(map(torch.equal, results, run_flce(batch, "triton", **FP8)))


@pytest.mark.parametrize("names", ["", "bias label_smoothing"])
@pytest.mark.parametrize("trained", [[0], [1], [0, 1]], ids=str)
def test_the_plan_counts_the_programs_steps(names, trained):
    batch = batch_of(300, bias="bias" in names)
    *head, bias = batch.leaves()
    head = [x.requires_grad_(at in trained) for at, x in enumerate(head)]
    options = dict(linear_bias=bias, chunk_size=128, **loss_options(names.split(), None, 300))
    (step,) = flce.explain(*head, batch.target, backend="triton", **FP8, **options).passes
    steps = program_of(step, 300).steps
    assert step.launches(step.run_of(300)) == len(steps) + len(step.memory.rounded)


@pytest.mark.slow
@pytest.mark.network
def test_a_pretrained_models_hidden_states_and_head(distilgpt2_batch):
    hidden, head, target = (tensor.to(DEVICE) for tensor in distilgpt2_batch)
    batch = Batch(hidden.bfloat16(), head.bfloat16(), target)
    check(batch)


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@pytest.mark.parametrize("sharpness", [0.3, 2], ids=["flat", "peaked"])
def test_a_real_size_has_the_same_bits_on_each_run_and_keeps_to_its_plan(sharpness):
    batch = batch_of(6001, 2048, 128256)
    batch.input *= sharpness
    assert all(map(torch.equal, check(batch), run_flce(batch, "triton", **FP8)))
    leaves, plan = batch.leaves()[:2], planned(batch, "triton", **FP8)

    def call():
        return flce.linear_cross_entropy(*leaves, batch.target, **FP8)

    assert_within(plan.scratch_bytes, plan, call, leaves)


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
def test_a_direction_of_frequency_survives_the_tensor_cores_short_sums():
    """The first classes' terms share a sign, so the sum grows, and cuts off the later ones."""
    batch = batch_of(8192, 2048, 50257, ignored=0)
    frequency = torch.arange(1, 50258, device=DEVICE) ** -1.1
    batch.input *= 1.5
    batch.input[:, 0], batch.head[:, 0] = 2, frequency.log() / 2
    batch.target = torch.multinomial(frequency, 8192, replacement=True)
    check(batch)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_labels():
    """Capture also fails on any host sync."""
    batch = batch_of(3000, 1024, 50257)
    leaves = batch.leaves()

    def step():
        return loss_and_gradients(
            flce.linear_cross_entropy(*leaves[:2], batch.target, **FP8), leaves
        )

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    batch.target[500:2900] = -100
    graph.replay()
    assert_bare_bound(results, batch, BOUND)
