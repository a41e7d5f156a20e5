"""Every schedule that a budget can choose gives the reference's values, within that budget."""

import functools
import random

import pytest
import torch
from budgets import (
    assert_within,
    budget_for,
    is_interpreted,
    measured_scratch,
    phases_of,
    quick_budgets,
    traits_of,
)
from harness import (
    ALL_DTYPES,
    COMPILED,
    CUBLAS,
    CUBLAS_BF16,
    DEVICE,
    FUSED,
    GRADIENT_BOUND,
    LAYOUTS,
    LOSS_OPTIONS,
    PORTABLE,
    PORTABLE_BF16,
    assert_near,
    assert_results,
    check,
    compatible,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    poisoned_memory,
    run_flce,
    run_reference,
)

import flce
from flce import reference

# A name, the sizes, and the traits to find a budget for.
SCHEDULES = {
    "two passes": ((1100, 512, 5000), ("two passes", "sliced dX", "free rows")),
    "in place": ((120, 256, 4000), ("in place", "moved")),
    "mostly in place": ((200, 256, 4096), ("in place", "sliced dX")),
    "own accumulator": ((1300, 64, 1100), ("own accumulator",)),
}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def sizes_and_traits(route, schedule):
    sizes, traits = SCHEDULES[schedule]
    has_dear_launches = route is CUBLAS_BF16 and schedule == "in place"
    return (768, 768, 3072) if has_dear_launches else sizes, traits


def scheduled(route, schedule, bias=False, **options):
    sizes, traits = sizes_and_traits(route, schedule)
    batch = make_batch(route.dtype, *sizes, bias=bias)
    explain = functools.partial(planned, batch, route.backend, **options)
    return batch, {**options, "max_scratch": budget_for(explain, *traits)}


@pytest.mark.slow
@pytest.mark.sanitizer
@on_routes(FUSED, CUBLAS_BF16)
@each_schedule
@pytest.mark.parametrize(
    "names", ["", "bias weight label_smoothing z_loss", "bias softcap logit_scale"]
)
def test_each_schedule_with_options(route, schedule, names):
    (tokens, _, vocab), traits = sizes_and_traits(route, schedule)
    if route is CUBLAS_BF16 and "sliced dX" in traits:  # which has no smoothing there
        names = names.replace("label_smoothing", "")
    options = loss_options(names.split(), torch.empty(tokens), vocab)
    batch, options = scheduled(route, schedule, "bias" in names, **options)
    results = check(batch, route, **options)
    assert all(map(torch.equal, results, run_flce(batch, route.backend, **options)))
    del options["max_scratch"]
    if route is FUSED:  # cuBLAS may sum a product of another shape in another order
        assert torch.equal(results[0], run_flce(batch, route.backend, **options)[0])


@on_routes(FUSED, CUBLAS_BF16)
@each_schedule
@pytest.mark.parametrize("counted", [0, 1, 130])
def test_ignored_tokens_leave_no_trace(route, schedule, counted):
    batch, options = scheduled(route, schedule)
    batch.target[torch.randperm(len(batch.target))[counted:]] = -100
    batch.input[batch.target == -100] = 0
    expected = run_reference(batch, torch.float64)
    batch.input[batch.target == -100] = torch.nan
    for ours, exact in zip(run_flce(batch, route.backend, **options), expected, strict=True):
        assert_near(ours, exact, GRADIENT_BOUND[route.dtype])


def check_frozen(batch, route, **options):
    input, options = batch.leaves()[0], {"backend": route.backend, **options}
    arguments = (input, batch.head, batch.target)
    explain = functools.partial(flce.explain, *arguments, linear_bias=batch.bias, **options)
    budget = budget_for(explain, "sliced dX")
    with poisoned_memory():
        loss = flce.linear_cross_entropy(
            *arguments, linear_bias=batch.bias, max_scratch=budget, **options
        )
        results = loss_and_gradients(loss, [input])
    del options["backend"]
    assert_results(results, batch, route, **options)


@pytest.mark.sanitizer
@on_routes(FUSED, CUBLAS, PORTABLE_BF16)
@pytest.mark.parametrize(
    "peaks",
    [{300: 60}, {300: 40, 1500: 90, 2700: 160}, {2700: 80, 5: 200}, {5: 150, 900: 70}],
    ids=str,
)
def test_a_later_slice_may_raise_the_shift(route, peaks):
    """Each peak has a twin, so that the sums from before it still count afterwards."""
    batch = make_batch(route.dtype, 150, 64, 2900, bias=True)
    for place, height in peaks.items():
        batch.bias[place] = height
        batch.bias[place + 100] = height - 2
    batch.bias[2100] = max(peaks.values()) - 40
    batch.target[:10] = max(peaks, key=peaks.get)
    check_frozen(batch, route)


@on_routes(FUSED, CUBLAS_BF16, PORTABLE_BF16)
def test_sums_that_are_scaled_down_keep_their_share(route):
    batch = make_batch(route.dtype, 150, 64, 2900, bias=True)
    batch.input *= 0.1
    batch.bias[:] = 0
    batch.bias[1200:1400], batch.bias[2700:] = 30, 34
    check_frozen(batch, route)


@on_routes(FUSED, CUBLAS, PORTABLE)
def test_whole_slices_may_be_masked(route):
    batch = make_batch(route.dtype, 150, 64, 2900, bias=True)
    batch.bias[:2048] = -torch.inf
    batch.target[batch.target != -100] = 2048 + batch.target[batch.target != -100] % 800
    check_frozen(batch, route, softcap=20.0)


@on_routes(FUSED, CUBLAS_BF16, PORTABLE_BF16)
def test_slices_cancel_a_mean_that_the_rows_share(route):
    batch = make_batch(route.dtype, 150, 64, 2900)
    batch.head = (2 * batch.head + 4 * torch.randn(64, device=DEVICE).sign()).to(route.dtype)
    input = batch.leaves()[0]
    explain = functools.partial(
        flce.explain, input, batch.head, batch.target, backend=route.backend
    )
    loss = flce.linear_cross_entropy(
        input,
        batch.head,
        batch.target,
        backend=route.backend,
        max_scratch=budget_for(explain, "sliced dX"),
    )
    exact = run_reference(batch, torch.float64)[1]
    assert_near(loss_and_gradients(loss, [input])[1], exact, GRADIENT_BOUND[route.dtype])


@pytest.mark.quick_cases(2)
@on_routes(FUSED, CUBLAS_BF16)
@each_schedule
def test_a_nan_in_a_counted_token_shows(route, schedule):
    batch, options = scheduled(route, schedule)
    batch.target[3], batch.input[3, 1] = 7, torch.nan
    assert not any(x.isfinite().all() for x in run_flce(batch, route.backend, **options))


@pytest.mark.slow
@on_routes(CUBLAS)
def test_in_place_between_pytorchs_gemms(route):
    batch = make_batch(route.dtype, 1000, 2048, 6000, bias=True)
    explain = functools.partial(planned, batch, route.backend)
    check(batch, route, max_scratch=budget_for(explain, "in place"))


@on_routes(COMPILED)
def test_the_compile_backend(route):
    check(make_batch(route.dtype, 64, 64, 256), route, max_scratch="least")


@pytest.mark.sanitizer
@pytest.mark.parametrize("names", ["", "none", "bias none label_smoothing weight", "bias z_loss"])
def test_e_saved_until_backward(route, names):
    batch = make_batch(route.dtype, 300 if "none" in names else 30, 512, 700, bias="bias" in names)
    options = loss_options(names.split(), batch.target, 700)
    options.setdefault("upstream", torch.tensor(2.5, device=DEVICE))
    plan = planned(batch, route.backend, **options)
    assert ("saved" in traits_of(plan), plan.products) == (True, 3)
    check(batch, route, **options)


def test_a_backward_over_saved_e_reads_no_operand_and_may_run_again(route):
    batch = make_batch(route.dtype, 30, 512, 700)
    expected = run_flce(batch, route.backend)
    leaves = [leaf.detach().clone().requires_grad_() for leaf in batch.leaves()[:2]]
    loss = flce.linear_cross_entropy(*leaves, batch.target, backend=route.backend)
    for leaf in leaves:
        leaf.data.fill_(torch.nan)
    assert all(map(torch.equal, torch.autograd.grad(loss, leaves, retain_graph=True), expected[1:]))
    for leaf, values in zip(leaves, (batch.input, batch.head), strict=True):
        leaf.data.copy_(values)
    assert_results(loss_and_gradients(loss, leaves), batch, route)


def test_many_small_losses_hold_no_dw_each(route):
    if is_interpreted(route.name):
        pytest.skip("the interpreter holds on to tensors")
    batches = [make_batch(route.dtype, 128, 2048, 2000) for _ in range(9)]
    inputs, head = [batch.leaves()[0] for batch in batches], batches[0].leaves()[1]
    loss = functools.partial(flce.linear_cross_entropy, backend=route.backend)

    def scratch_of(count):
        pairs = list(zip(inputs[:count], batches, strict=False))
        return measured_scratch(
            lambda: sum(loss(x, head, batch.target) for x, batch in pairs), [*inputs[:count], head]
        )

    assert scratch_of(9) - scratch_of(1) < 3 * head.nbytes, "one dW for each loss would be 8"


def random_case(seed, route):
    choose = random.Random(seed)
    tokens = choose.choice([1, 40, 129, 256, 300, 600, 1100])
    hidden = choose.choice([8, 64, 136, 320] if route is FUSED else [7, 64, 135, 320])
    vocab = choose.choice([1, 255, 257, 1024, 1500, 2561])
    batch = make_batch(
        route.dtype, tokens, hidden, vocab, choose.random() < 0.4, choose.choice([0, 0.25, 0.9])
    )
    batch.target[0] = 0
    if choose.random() < 0.2:
        batch.input = choose.choice(LAYOUTS[:4])(batch.input)
    names = choose.sample([*LOSS_OPTIONS, "recompute"], choose.randrange(4))
    while not compatible(names) or (vocab == 1 and "label_smoothing" in names):  # all of it is 0
        names.pop()
    options = loss_options(names, batch.target, vocab)
    if "label_smoothing" in names and choose.random() < 0.3:
        options["label_smoothing"] = 0.9
    if choose.random() < 0.15:
        options["chunk_size"] = choose.choice(["auto", tokens // 3 + 1])
    if choose.random() < 0.15 and route.dtype != torch.float64:
        options["accum_dtype"] = torch.float32
    return choose, batch, options


@pytest.mark.parametrize(
    ("route", "seed"),
    [
        (route, f"{route} {seed}")
        for route in ALL_DTYPES
        for seed in range(30 if route is FUSED else 8)
    ],
    ids=str,
    indirect=["route"],
)
def test_random_budgets(route, seed):
    choose, batch, options = random_case(seed, route)
    upstream, leaves = options.pop("upstream", None), batch.leaves()
    trained = [leaf is not None and choose.random() < 0.8 for leaf in leaves]
    input, head, bias = (
        x if x is None else x.requires_grad_(on) for x, on in zip(leaves, trained, strict=True)
    )
    leaves = [leaf for leaf, on in zip(leaves, trained, strict=True) if on]
    arguments, given = (
        (input, head, batch.target),
        {"linear_bias": bias, "backend": route.backend, **options},
    )
    explain = functools.partial(flce.explain, *arguments, **given)
    budget = choose.choice(quick_budgets(explain, route)[:5])
    call = functools.partial(flce.linear_cross_entropy, *arguments, max_scratch=budget, **given)
    plan = explain(max_scratch=budget)
    assert_within(budget, plan, call, leaves)

    with poisoned_memory():
        results = loss_and_gradients(call(), leaves, upstream) if leaves else [call()]
    exact, eager = (
        run_reference(batch, x, upstream, **options) for x in (torch.float64, route.dtype)
    )
    wanted = [True, *trained][: len(exact)]
    theirs = [pair for *pair, on in zip(exact, eager, wanted, strict=True) if on]
    for ours, (expected, rounded) in zip(results, theirs, strict=True):
        assert_near(ours, expected, GRADIENT_BOUND[route.dtype], rounded, str(phases_of(plan)))


@pytest.mark.parametrize("through", ["logprobs", "entropy"])
@pytest.mark.parametrize("place", [0, 1, -1])
def test_scores_under_a_budget(route, through, place):
    batch = make_batch(route.dtype, 300, 128, 1500, bias=True)
    upstream = torch.randn(300, device=DEVICE)

    def run(function, dtype, **options):
        input, head, bias = leaves = batch.leaves(dtype)
        scores = function(input, head, batch.target, linear_bias=bias, temperature=0.8, **options)
        scores = flce.TokenScores(*scores)
        return scores, loss_and_gradients(getattr(scores, through), leaves, upstream)

    input, head, bias = batch.leaves()
    explain = functools.partial(
        flce.explain, input, head, batch.target, linear_bias=bias, entropy=True,
        of=flce.linear_logprobs, backend=route.backend,
    )  # fmt: skip
    budget = [*quick_budgets(explain, route), 2**30][place]
    with poisoned_memory():
        scores, ours = run(
            flce.linear_logprobs, None, entropy=True, backend=route.backend, max_scratch=budget
        )
    exact, expected = run(reference.linear_logprobs, torch.float64)
    assert torch.equal(scores.argmax, exact.argmax)
    for pair in zip((*scores[:3], *ours), (*exact[:3], *expected), strict=True):
        assert_near(*(x.detach() for x in pair), GRADIENT_BOUND[route.dtype])


@pytest.mark.quick_cases(3)
@on_routes(*ALL_DTYPES[1:])
@pytest.mark.parametrize("seed", range(4))
def test_distillation_under_random_budgets(route, seed):
    choose = random.Random(f"{route} {seed}")
    tokens, vocab = choose.choice([30, 130]), choose.choice([257, 1500])
    student = make_batch(route.dtype, tokens, 160, vocab, bias=seed % 2)
    teacher = make_batch(route.dtype, tokens, 48, vocab, bias=seed % 2)
    options = {
        "beta": choose.choice([0, 0.3, 1]), "temperature": choose.choice([1, 2.0]),
        "reduction": choose.choice(["sum", "none"]), "student_softcap": choose.choice([None, 9.0]),
    }  # fmt: skip

    def call_of(function, dtype, **more):
        (input, head, bias), sides = student.leaves(dtype), teacher.leaves(dtype)
        call = functools.partial(
            function, input, head, *sides[:2], student.target, student_bias=bias,
            teacher_bias=sides[2], **options, **more,
        )  # fmt: skip
        return call, [leaf for leaf in (input, head, bias) if leaf is not None]

    explain, _ = call_of(flce.explain, None, of=flce.linear_jsd, backend=route.backend)
    budget = choose.choice(quick_budgets(explain, route)[:4])
    call, leaves = call_of(flce.linear_jsd, None, backend=route.backend, max_scratch=budget)
    assert_within(budget, explain(max_scratch=budget), call, leaves)
    with poisoned_memory():
        results = loss_and_gradients(call(), leaves)
    call, leaves = call_of(reference.linear_jsd, torch.float64)
    for ours, exact in zip(results, loss_and_gradients(call(), leaves), strict=True):
        assert_near(ours, exact, GRADIENT_BOUND[route.dtype])
