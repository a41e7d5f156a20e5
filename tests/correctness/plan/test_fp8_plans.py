"""Where `grad_precision="fp8"` runs, where it stays in bfloat16, and what it refuses."""

import re
from unittest import mock

import pytest
import torch
from budgets import H100, meta_call, phases_of
from narrowing import FP8
from scores import weighted_sum

import flce
from flce import problem


@pytest.fixture(autouse=True)
def _on_an_h100():
    with mock.patch.object(problem, "describe", return_value=H100):
        yield


def explained(*sizes, frozen=False, **options):
    return flce.explain(*meta_call(*sizes, frozen=frozen), **options)


def of_an_objective(rows, row_tokens, frozen=False, **options):
    input, head, target = meta_call(rows * row_tokens, frozen=frozen)
    call = (input.view(rows, row_tokens, -1), head, target.view(rows, -1), weighted_sum)
    return flce.explain(*call, of=flce.linear_objective, **options)


@pytest.mark.parametrize(
    "sizes", [(16384, 4096, 128256), (16384, 3584, 256000), (6001, 2048, 128256)], ids=str
)
def test_a_large_head_takes_at_most_three_times_the_defaults_scratch(sizes):
    plan = explained(*sizes, **FP8)
    assert "the gradient GEMMs run in FP8" in plan.reason
    assert plan.products == 3
    assert plan.scratch_bytes <= 3 * explained(*sizes).scratch_bytes


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("sizes", [(32768, 768), (16384, 1024), (256, 4096)], ids=str)
def test_where_it_would_not_pay_the_plan_is_the_default_and_says_so(sizes, frozen):
    plan = explained(*sizes, frozen=frozen, **FP8)
    assert "stay in bfloat16, since FP8 would not pay" in plan.reason
    assert phases_of(plan) == phases_of(explained(*sizes, frozen=frozen))


def test_without_a_gradient_there_is_nothing_to_narrow_or_to_refuse():
    with torch.no_grad():
        assert explained(backend="torch", **FP8) == explained(backend="torch")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "cublas"}, "needs the fused backend, and backend='cublas' was asked for"),
        ({"backend": "torch"}, "needs the fused backend"),
        ({"softcap": 30.0, "label_smoothing": 0.1}, "under a softcap"),
        ({"label_smoothing": 0.6}, "label_smoothing is over 0.5"),
        ({"recompute": True}, "recompute=True"),
        ({"reduction": "none"}, "each token has its own grad_output"),
        ({"of": flce.linear_logprobs}, "as in linear_logprobs"),
        ({"max_scratch": "least"}, "max_scratch='least'"),
        ({"chunk_size": 8193}, "a chunk_size over 8192"),
        ({"chunk_size": "auto"}, "chunk_size='auto'"),
    ],
)
@pytest.mark.parametrize("hidden", [64, 4096])
def test_an_option_that_it_cannot_serve_raises_at_any_size(options, cause, hidden):
    with pytest.raises(ValueError, match=f"grad_precision='fp8' cannot serve.*{re.escape(cause)}"):
        explained(16384, hidden, **FP8, **options)


def test_another_gpu_or_dtype_raises():
    with pytest.raises(ValueError, match=r"fp8.*needs bfloat16, not torch\.float16"):
        flce.explain(*meta_call(dtype=torch.float16), **FP8)
    problem.describe.return_value = H100._replace(architecture="sm_89")
    with pytest.raises(ValueError, match=r"fp8.*need a Hopper GPU, not sm_89"):
        explained(**FP8)


def test_a_divergence_raises():
    input, head, _ = meta_call()
    with pytest.raises(ValueError, match=r"fp8.*divergence"):
        flce.LinearJSDLoss(**FP8)(input, head, input.detach(), head.detach())


@pytest.mark.parametrize("value", ["FP8", "bf16", True, torch.float8_e4m3fn], ids=str)
def test_another_value_raises(value):
    with pytest.raises(
        ValueError, match=r"grad_precision must be one of \(None, 'fp8', 'sampled'\)"
    ):
        explained(grad_precision=value)


@pytest.mark.parametrize(
    "explain", [explained, lambda **options: of_an_objective(32, 512, **options)]
)
def test_a_budget_takes_smaller_chunks_or_names_the_least(explain):
    with pytest.raises(ValueError, match=r"fp8.*needs a max_scratch of") as refusal:
        explain(max_scratch=2**29, **FP8)
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    plan = explain(max_scratch=least, **FP8)
    assert "run in FP8" in plan.reason
    assert plan.scratch_bytes <= least
    with pytest.raises(ValueError, match=f"{least} bytes"):
        explain(max_scratch=least - 1, **FP8)


@pytest.mark.parametrize("tokens", [8193, 40000, 163840])
@pytest.mark.parametrize("vocab", [32000, 128256])
def test_no_sum_of_wgrad_is_longer_than_8192_tokens(tokens, vocab):
    plans = explained(tokens, 4096, vocab, **FP8), of_an_objective(tokens // 3000, 3000, **FP8)
    for plan in plans:
        (phase,) = phases_of(plan)
        assert "run in FP8" in plan.reason
        assert phase.tokens <= 8192


def test_an_objective_takes_whole_rows_or_raises():
    reason = of_an_objective(24, 700, **FP8).reason
    assert "run in FP8" in reason
    assert int(re.search(r"chunks of (\d+) tokens", reason)[1]) % 700 == 0
    with pytest.raises(ValueError, match=r"fp8.*a row outgrows chunk_size"):
        of_an_objective(24, 700, chunk_size=512, **FP8)
    with pytest.raises(ValueError, match=r"fp8.*a row of over 8192 tokens"):
        of_an_objective(2, 8193, **FP8)
    assert "run in FP8" in of_an_objective(2, 8192, frozen=True, chunk_size=4096, **FP8).reason


def test_k_targets_stay_in_bfloat16():
    input, head, target = meta_call()
    ids = target[:, None].expand(-1, 8)
    plan = flce.explain(input, head, ids, weighted_sum, of=flce.linear_objective, **FP8)
    assert "stay in bfloat16, since FP8 is too coarse for K targets" in plan.reason
