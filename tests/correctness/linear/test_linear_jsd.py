"""linear_jsd: two heads fused with their divergence."""

import itertools
import math

import pytest
import torch
from distillation import (
    OPTIONS,
    STUDENT,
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
    LAYOUTS,
    Route,
    check_operators,
    on_routes,
)

import flce
from flce.ops.jsd import OPERATOR, check_linear_jsd


@on_routes(*ALL_DTYPES)
@pytest.mark.parametrize(("tokens", "vocab"), [((), 2), ((3, 2, 7), 33), (3, 4097), (130, 384)])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_shapes(route, tokens, vocab, beta):
    loss_scale = torch.tensor(1024.0, device=DEVICE)
    check(make_call(route.dtype, tokens, vocab, beta=beta), route, loss_scale)


@every_backend
@pytest.mark.parametrize(
    "names", [n for size in (1, 2) for n in itertools.combinations(OPTIONS, size)], ids="+".join
)
def test_each_option_alone_and_in_pairs(route, names):
    check(make_call(route.dtype, **{name: OPTIONS[name] for name in names}), route)


@pytest.mark.sanitizer
@every_backend
@pytest.mark.parametrize("beta", [0, 1e-5, 0.5, 1])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_options_together(route, beta, reduction):
    call = make_call(route.dtype, vocab=2501, **{**OPTIONS, "beta": beta}, reduction=reduction)
    upstream = torch.randn((10,) if reduction == "none" else (), device=DEVICE)
    check(call, route, upstream, chunk_size=6)


@pytest.mark.slow
@on_routes(COMPILED)
def test_the_compile_backend(route):
    check(make_call(route.dtype, 9, **OPTIONS), route, chunk_size=4)


@every_backend
@pytest.mark.parametrize("chunk_size", [1, 4, "auto"])
@pytest.mark.parametrize("beta", [0.5, 1])
def test_masks_that_differ_by_chunk(route, chunk_size, beta):
    call = make_call(route.dtype, 12, beta=beta)
    call["target"][4:8] = -100
    clean = run(call, route, chunk_size=chunk_size)
    assert_results(clean, call, route.dtype)
    call["student_input"][4:8], call["teacher_input"][4:8] = math.nan, math.inf
    assert all(map(torch.equal, clean, run(call, route, chunk_size=chunk_size)))


@every_backend
@pytest.mark.parametrize("beta", [0.5, 1])
def test_no_labels_and_a_teacher_of_another_dtype(route, beta):
    call = {**make_call(route.dtype, beta=beta), "target": None}
    call.update({name: call[name].half() for name in ("teacher_input", "teacher_weight")})
    check(call, route)


@every_backend
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_equal_models_give_zero(route, beta):
    call = make_call(route.dtype, beta=beta, temperature=0.7)
    call.update(teacher_input=call["student_input"], teacher_weight=call["student_weight"])
    assert not any(result.any() for result in run(call, route))


@pytest.mark.quick_cases(1)
@on_routes(Route("torch", torch.bfloat16), FUSED, CUBLAS_BF16)
@pytest.mark.parametrize("beta", [0.5, 1])
def test_unscaled_weights_show_that_logits_are_never_rounded(route, beta):
    tokens = 8 if route.name != "torch" and DEVICE == "cpu" else 256
    call = make_call(route.dtype, tokens, 32000, 1024, beta=beta)
    call["student_weight"] = torch.randn_like(call["student_weight"])  # logits of deviation 32
    call["teacher_input"] = call["student_input"]
    call["teacher_weight"] = call["student_weight"] + 0.05 * torch.randn_like(
        call["student_weight"]
    )
    assert_results(run(call, route), call, route.dtype, loss_bound=1e-4)


@every_backend
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_classes_that_both_sides_mask(route, beta):
    call = make_call(route.dtype, 4, 2500, student_bias=True, teacher_bias=True, beta=beta)
    call["student_bias"][:2100] = call["teacher_bias"][:2100] = -math.inf
    check(call, route)


@every_backend
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("side", ["student", "teacher"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_real_nan_or_infinity_shows_in_its_own_token(route, side, value, softcap, beta):
    call = make_call(route.dtype, beta=beta, reduction="none", **{f"{side}_softcap": softcap})
    call[f"{side}_input"][3, 5] = value
    assert (~run(call, route)[0].isfinite()).nonzero().tolist() == [[3]]


@every_backend
@pytest.mark.parametrize("tokens", [0, 9])
@pytest.mark.parametrize("beta", [0.5, 1])
def test_nothing_counted(route, tokens, beta):
    call = make_call(route.dtype, tokens, beta=beta, student_bias=True)
    call["target"].fill_(-100)
    assert not any(result.any() for result in run(call, route))


@every_backend
@pytest.mark.parametrize("trained", STUDENT)
@pytest.mark.parametrize("beta", [0, 0.5])
def test_frozen_parts(route, trained, beta):
    check(make_call(route.dtype, beta=beta, student_bias=True), route, trained=[trained])


@every_backend
@pytest.mark.parametrize("layout", LAYOUTS[:-1])
def test_layouts(route, layout):
    call = make_call(route.dtype, student_bias=True, teacher_bias=True)
    check({k: layout(v) if isinstance(v, torch.Tensor) else v for k, v in call.items()}, route)


@on_routes(Route("torch", torch.bfloat16))
def test_many_chunks_do_not_pile_up_rounding(route):
    check(make_call(route.dtype, 2048, 16), route, chunk_size=2)


@on_routes(FUSED, CUBLAS_BF16, Route("torch", torch.bfloat16))
def test_the_module_under_autocast_with_backward_twice(route):
    call = make_call(route.dtype, student_bias=True, temperature=2.0)
    wide = {k: v.float().requires_grad_() for k, v in call.items() if k.endswith(("put", "ght"))}
    wide["student_bias"] = call["student_bias"].float().requires_grad_()
    module = flce.LinearJSDLoss(temperature=2.0, backend=route.backend)
    with torch.autocast(DEVICE, route.dtype):
        loss = module(target=call["target"], **wide)
    for factor in torch.tensor([2.5, -3.0], device=DEVICE):
        gradients = torch.autograd.grad(
            factor * loss, [*map(wide.get, (*STUDENT, "teacher_weight"))], retain_graph=True,
            allow_unused=True,
        )  # fmt: skip
        assert [g if g is None else g.dtype for g in gradients] == [torch.float32] * 3 + [None]
        assert_results([loss.detach(), *gradients[:3]], call, route.dtype, factor)


@every_backend
def test_traces_whole_and_once_for_every_n(route):
    torch._dynamo.reset()
    step = torch.compile(flce.linear_jsd, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (5, 12, 31):
        call = make_call(route.dtype, tokens, temperature=2.0)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = results_of(step, {**call, "backend": route.backend})
        assert_results(results, call, route.dtype)


@every_backend
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_opcheck(route, reduction):
    call = make_call(route.dtype, 5, 40, return_stats=reduction == "sum")
    call["student_input"].requires_grad_()
    call["student_weight"].requires_grad_()
    call = {"student_bias": None, "teacher_bias": None, **call}
    check_operators(OPERATOR, check_linear_jsd(**call, reduction=reduction, backend=route.backend))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (
            "teacher_weight",
            (99, 32),
            "must have the same vocabulary, got 100 and 99",
        ),
        ("teacher_input", (9, 32), r"teacher_input must have shape \(10, 32\), got \(9, 32\)"),
        ("student_input", (10, 5), r"student_input .*got \(10, 5\)"),
        ("teacher_bias", (5,), r"teacher_bias .*got \(5,\)"),
        ("temperature", 0, "temperature .*got 0"),
        ("teacher_softcap", -1, "teacher_softcap .*got -1"),
    ],
)
def test_bad_arguments(name, value, message):
    value = torch.ones(value, device=DEVICE) if isinstance(value, tuple) else value
    with pytest.raises(ValueError, match=message):
        flce.linear_jsd(**{**make_call(torch.float32), name: value})


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@on_routes(FUSED, CUBLAS_BF16)
@pytest.mark.parametrize(("tokens", "vocab"), [(1500, 128256), (2000, 50257), (70000, 100)])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_real_sizes(route, tokens, vocab, beta):
    call = make_call(route.dtype, tokens, vocab, 256, beta=beta)
    first, second = (run(call, route) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_results(first, call, route.dtype)


@pytest.mark.gpu
@every_backend
@pytest.mark.parametrize("beta", [0.5, 1])
def test_a_cuda_graph_replays_with_other_labels(route, beta):
    call = make_call(route.dtype, beta=beta)
    run(call, route)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(call, route)
    call["target"][:6] = -100
    graph.replay()
    assert_results(results, call, route.dtype)


@on_routes(FUSED, CUBLAS_BF16, Route("torch", torch.bfloat16))
def test_accum_dtype_decides_how_often_dw_is_rounded(route):
    call = make_call(route.dtype, tokens=64, vocab=32)
    whole = run(call, route)[2]
    wide, narrow = (
        run(call, route, chunk_size=8, accum_dtype=dtype)[2]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (wide != whole).float().mean() < 0.02 < (narrow != whole).float().mean()
