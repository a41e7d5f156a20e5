"""linear_jsd with a cross-entropy, a divisor, or a sliced head."""

import functools
import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from budgets import assert_within, is_interpreted, measured_scratch, phases_of, quick_budgets
from distillation import (
    OPTIONS,
    STUDENT,
    as_trained,
    assert_results,
    check,
    every_backend,
    make_call,
    results_of,
    run,
)
from harness import (
    ALL_DTYPES,
    COMPILED,
    CUBLAS_BF16,
    DEVICE,
    FUSED,
    GRADIENT_BOUND,
    LAYOUTS,
    PORTABLE,
    assert_near,
    on_routes,
)

import flce
from flce import reference


def mixed_call(dtype, *sizes, **options):
    return make_call(dtype, *sizes, **{"cross_entropy_weight": 0.3, "temperature": 2.0, **options})


def random_options(choose):
    options = {name: value for name, value in OPTIONS.items() if choose.random() < 0.5}
    options["beta"] = choose.choice([0, 0.01, 0.5, 1])
    options["cross_entropy_weight"] = choose.choice([0, 0, 1e-3, 0.3, 0.9, 1])
    options["temperature"] = choose.choice([0.5, 1, 4.0])
    divisors = [{"divisor": 7.5}, {"divisor": torch.tensor(13, device=DEVICE)}]
    return options | choose.choice([{}, {"reduction": "sum"}, {"reduction": "none"}, *divisors])


def loss_scale(call):
    shape = call["target"].shape if call.get("reduction") == "none" else ()
    return 1024 * (1 + torch.rand(shape, device=DEVICE))


def test_the_reference_is_the_weighted_sum_of_the_two_losses():
    call = make_call(torch.float64, **OPTIONS)
    of_labels = reference.linear_cross_entropy(
        call["student_input"], call["student_weight"], call["target"],
        linear_bias=call["student_bias"], logit_scale=1.7, softcap=4.0, reduction="sum",
    )  # fmt: skip
    expected = (0.3 * of_labels + 0.7 * reference.linear_jsd(**call, reduction="sum")) / 5
    assert_near(reference.linear_jsd(**call, cross_entropy_weight=0.3, divisor=5), expected, 1e-12)


@on_routes(*ALL_DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_random_calls(route, seed):
    choose = random.Random(f"{route} {seed}")
    torch.manual_seed(seed)
    tokens, vocab = choose.choice([(7, 33), ((2, 5), 100), (5, 2501)])
    call = make_call(route.dtype, tokens, vocab, **random_options(choose))
    check(call, route, loss_scale(call), chunk_size=choose.choice([None, 4]))


@pytest.mark.sanitizer
@every_backend
@pytest.mark.parametrize("seed", range(4))
def test_random_calls_under_a_budget(route, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    call = make_call(route.dtype, 40, 700, 64, **random_options(choose))
    explain, loss, leaves = as_trained(call, route)
    choices = quick_budgets(explain, route)
    plans = {x: phases_of(explain(max_scratch=x)) for x in choices}
    sliced = [x for x in choices if any(s.classes.start or s.is_sliced for s in plans[x])]
    budget = choose.choice(sliced)
    within = functools.partial(loss, max_scratch=budget)
    assert_within(budget, explain(max_scratch=budget), within, leaves)
    check(call, route, loss_scale(call), max_scratch=budget)


@on_routes(PORTABLE)
@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("weight", [0, 0.3])
def test_wide_recompute_phases_in_pytorch_keep_to_their_budget(route, beta, weight):
    call = mixed_call(route.dtype, 64, 8000, beta=beta, cross_entropy_weight=weight)
    explain, loss, leaves = as_trained({**call, "max_scratch": 6_000_000}, route)
    assert_within(6_000_000, explain(), loss, leaves)


@pytest.mark.slow
@on_routes(COMPILED)
@pytest.mark.parametrize("execution", [{"chunk_size": 4}, {"max_scratch": "least"}], ids=str)
def test_the_compile_backend(route, execution):
    check(mixed_call(route.dtype, 9, 200, **OPTIONS, divisor=3), route, **execution)


@every_backend
def test_forward_alone(route):
    call = mixed_call(route.dtype, reduction="none")
    with torch.no_grad():
        loss = flce.linear_jsd(**call, backend=route.backend)
    assert_near(loss, results_of(reference.linear_jsd, call, dtype=torch.float64)[0], 1e-5)


@every_backend
@pytest.mark.parametrize("layout", [*LAYOUTS, torch.Tensor.short])
def test_layouts_of_the_labels(route, layout):
    call = mixed_call(route.dtype)
    check({**call, "target": layout(call["target"])}, route)


@every_backend
def test_a_confident_target_keeps_its_digits(route):
    call = mixed_call(route.dtype, 4, student_bias=True, cross_entropy_weight=1)
    call["student_bias"].zero_()[5] = 30
    call["target"].fill_(5)
    loss, *_, grad_bias = run(call, route)
    input, weight, bias = (call[name].double() for name in STUDENT)
    logits = input @ weight.T + bias
    rest = (logits - logits[:, 5:6]).exp().index_fill(1, call["target"][:1], 0).sum(1)
    assert 0 < loss < 1e-7
    assert_near(loss, rest.log1p().mean(), 1e-5)
    assert_near(grad_bias[5], -(rest / (1 + rest)).mean(), GRADIENT_BOUND[route.dtype])


@every_backend
def test_a_hopeless_target_and_masked_classes(route):
    call = mixed_call(route.dtype, 4, 2500, student_bias=True, teacher_bias=True)
    call["student_bias"][:2100] = call["teacher_bias"][:2100] = -math.inf
    call["student_bias"][2200] = -300
    call["target"].fill_(2200)
    check(call, route)
    call["target"][0] = 7
    assert run({**call, "reduction": "none"}, route)[0].isinf().tolist() == [True, *[False] * 3]


@every_backend
def test_ignored_tokens_may_hold_anything(route):
    call = mixed_call(route.dtype, ignore_index=3)
    call["target"] = call["target"].where(call["target"] >= 0, 3)
    clean = run(call, route)
    assert_results(clean, call, route.dtype)
    call["student_input"][call["target"] == 3] = math.nan
    assert all(map(torch.equal, clean, run(call, route)))


@every_backend
@pytest.mark.parametrize("tokens", [0, 9])
def test_nothing_counted(route, tokens):
    call = mixed_call(route.dtype, tokens, divisor=torch.tensor(0, device=DEVICE))
    call["target"].fill_(-100)
    assert not any(result.any() for result in run(call, route))


@every_backend
@pytest.mark.parametrize("as_given", [float, functools.partial(torch.tensor, device=DEVICE)])
def test_a_divisor_without_labels(route, as_given):
    check({**make_call(route.dtype), "target": None, "divisor": as_given(3)}, route)


@every_backend
def test_it_takes_four_gemms_and_the_plain_calls_memory(route):
    call = mixed_call(route.dtype, 64, 2000)
    (explain, loss, leaves), plain = as_trained(call, route), {"cross_entropy_weight": 0}
    assert explain().scratch_bytes <= explain(**plain).scratch_bytes + 1024  # two more sums a row
    assert explain().products == 4
    if not is_interpreted(route.name):
        assert measured_scratch(loss, leaves) <= explain().scratch_bytes


@every_backend
def test_the_module(route):
    call = mixed_call(route.dtype, divisor=4)
    options = {name: call[name] for name in ("cross_entropy_weight", "temperature")}
    module = flce.LinearJSDLoss(**options, backend=route.backend)
    tensors = {name: value for name, value in call.items() if name not in options}
    assert_results(results_of(module, tensors), call, route.dtype)


def test_a_module_pickled_by_the_first_release_runs_and_takes_a_weight():
    path = Path(__file__).parents[1] / "stored" / "distillation_module.pickle"
    module, call = pickle.loads(path.read_bytes()), make_call(torch.float32)
    assert_results(results_of(module, call), {**call, "beta": 0.25}, torch.float32)
    module.cross_entropy_weight = 0.4
    mixed = {**call, "beta": 0.25, "cross_entropy_weight": 0.4}
    assert_results(results_of(module, call), mixed, torch.float32)


@every_backend
def test_one_graph_serves_every_n_weight_and_divisor(route):
    torch.compiler.reset()
    step = torch.compile(flce.linear_jsd, backend="aot_eager", fullgraph=True, dynamic=True)
    for at, (tokens, weight) in enumerate([(5, 0.3), (12, 0.6), (31, 0.0)]):
        call = mixed_call(route.dtype, tokens, cross_entropy_weight=weight, divisor=tokens / 2)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            results = results_of(step, {**call, "backend": route.backend})
        assert_results(results, call, route.dtype)


@pytest.mark.gpu
@every_backend
def test_a_cuda_graph_replays_with_other_labels_and_divisor(route):
    call = mixed_call(route.dtype, divisor=torch.tensor(5, device=DEVICE))
    run(call, route)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(call, route)
    call["target"][:6] = 17
    call["divisor"].fill_(9)
    graph.replay()
    assert_results(results, call, route.dtype)


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@on_routes(FUSED, CUBLAS_BF16)
@pytest.mark.parametrize(
    ("tokens", "vocab", "max_scratch"), [(1500, 128256, None), (2000, 50257, "least")]
)
def test_real_sizes(route, tokens, vocab, max_scratch):
    call = mixed_call(route.dtype, tokens, vocab, 256)
    first, second = (run(call, route, max_scratch=max_scratch) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_results(first, call, route.dtype)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU asserts instead")
@every_backend
@pytest.mark.parametrize("label", [100, -1])
def test_a_label_must_be_a_class_once_it_is_used(route, label):
    call = mixed_call(route.dtype)
    call["target"][2] = label
    with pytest.raises(IndexError, match=rf"classes in \[0, 100\) .* got {label}"):
        run(call, route)
    check({**call, "cross_entropy_weight": 0}, route)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "label"), [("triton", 300), ("torch", -1)])
def test_a_bad_label_is_a_device_assert(backend, label):
    program = f"""
import torch, flce
head = [torch.randn(n, 48, device="cuda") for n in (2, 300)]
target = torch.tensor([0, {label}], device="cuda")
print(flce.linear_jsd(*head, *head, target, cross_entropy_weight=0.5, backend="{backend}").item())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode != 0
    assert "a target is neither a class nor ignore_index" in process.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cross_entropy_weight": 1.5}, r"cross_entropy_weight must be in \[0, 1\], got 1.5"),
        ({"target": None}, "cross_entropy_weight above 0 needs a target"),
        ({"divisor": 0}, "divisor must be positive"),
        ({"divisor": 2, "reduction": "sum"}, "divisor needs reduction='mean'"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        flce.linear_jsd(**{**mixed_call(torch.float32), **changes})


def with_padded_head(call, side):
    weight = call[f"{side}_weight"]
    return torch.cat([weight, torch.full_like(weight[:128], math.nan)])


@pytest.mark.parametrize("side", ["student", "teacher"])
def test_unequal_vocabularies_say_which_head_to_slice(side):
    call = make_call(torch.float32)
    with pytest.raises(ValueError, match=rf"slice the larger head.* {side}_weight\[:100\]"):
        flce.linear_jsd(**{**call, f"{side}_weight": with_padded_head(call, side)})


@every_backend
@pytest.mark.parametrize("side", ["student", "teacher"])
def test_a_sliced_head_costs_no_copy(route, side):
    call = mixed_call(route.dtype, 8, 4096, 256)
    sliced = {**call, f"{side}_weight": with_padded_head(call, side)[:4096]}
    (explain, *whole), (explain_sliced, *part) = (as_trained(x, route) for x in (call, sliced))
    assert explain_sliced() == explain()
    assert [step.memory.copies for step in explain_sliced().passes] == [{}]
    if not is_interpreted(route.name):
        assert measured_scratch(*part) == measured_scratch(*whole)
    check(sliced, route)


@on_routes(PORTABLE)
def test_autograd_pads_a_sliced_students_gradient_with_zeros(route):
    call = mixed_call(route.dtype)
    padded = with_padded_head(call, "student").requires_grad_()
    flce.linear_jsd(**{**call, "student_weight": padded[:100]}, backend=route.backend).backward()
    assert_near(padded.grad[:100], run(call, route)[2], GRADIENT_BOUND[route.dtype])
    assert not padded.grad[100:].any()
