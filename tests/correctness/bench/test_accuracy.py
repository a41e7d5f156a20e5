"""Errors against a reference that runs over slices of the tokens."""

import functools

import pytest
import torch
import torch.nn.functional as F

import flce
from flce import reference
from flce.bench import accuracy
from flce.bench.accuracy import errors
from flce.bench.errors import BenchError
from flce.bench.gate.changes import changes
from flce.bench.gate.figures import Figures
from flce.bench.operations.linear_cross_entropy import eager, make_inputs
from flce.bench.workloads import Workload

CPU, VOCAB = torch.device("cpu"), 300


@pytest.fixture(autouse=True)
def slices_of_24_tokens_in_float32(monkeypatch):
    monkeypatch.setattr(accuracy, "_SLICE_BYTES", 24 * VOCAB * 4)


@pytest.fixture
def inputs():
    input, head, target = make_inputs(Workload(100, 32, VOCAB, torch.float64, 0.3), CPU)
    target[24:48] = -100  # a whole slice
    return input, head, target


def regressed(before, after):
    old, new = (Figures(1.0, 1, errors=each) for each in (before, after))
    return [change.what for change in changes(old, new, 0.04) if change.regressed]


@pytest.mark.parametrize(
    ("reduction", "mode", "names"),
    [
        ("mean", "full", ["loss", "gradient 1", "gradient 2"]),
        ("none", "backward", ["output 1", "gradient 1", "gradient 2"]),
        ("mean", "forward", ["loss"]),
        ("none", "no-grad-forward", ["output 1"]),
    ],
)
def test_the_slices_add_up_to_the_whole(inputs, reduction, mode, names):
    def plain(input, head, target):
        return F.cross_entropy(F.linear(input, head), target, reduction=reduction)

    found = errors(plain, plain, inputs, mode, dtype=torch.float64)
    assert found == pytest.approx(dict.fromkeys(names, 0), abs=1e-14)
    assert [x.grad for x in inputs] == [None] * 3


def test_each_error_is_relative_to_its_own_tensor(inputs):
    def wrong(input, head, target):
        return eager(input, head + 0.1 * (head - head.detach()), target)

    expected = {"loss": 0, "gradient 1": 0, "gradient 2": 0.1}
    assert errors(wrong, eager, inputs) == pytest.approx(expected, abs=1e-6)


def test_the_mean_of_draws_shows_a_bias_that_one_draw_hides(inputs):
    def noisy(bias, input, head, target):
        change = (0.2 * torch.randn_like(input) + bias) * (input - input.detach())
        return eager(input + change, head, target)

    torch.manual_seed(0)
    fair, again, biased = (
        errors(functools.partial(noisy, bias), eager, inputs, sampled=True) for bias in (0, 0, 0.07)
    )
    assert fair["gradient 1, mean of 16"] == pytest.approx(fair["gradient 1"] / 4, rel=0.15)
    assert regressed(fair, again) == []
    assert regressed(fair, biased) == ["error of gradient 1, mean of 16"]


def test_indices_are_judged_by_the_scores_that_they_pick(inputs):
    input, head = (x.detach() for x in inputs[:2])
    head[150:] = head[:150]  # every score is tied

    def plain(input, head):
        log_p = F.linear(input, head).log_softmax(-1)
        return log_p.topk(4).values, log_p

    def shifted(shift, input, head):
        values, indices = F.linear(input, head).log_softmax(-1).topk(4)
        return values, (indices + shift) % VOCAB

    tied, wrong = (errors(functools.partial(shifted, x), plain, (input, head)) for x in (150, 1))
    assert tied == pytest.approx({"output 1": 0, "output 2": 0}, abs=1e-6)
    assert regressed(tied, wrong) == ["error of output 2"]


def test_a_reference_of_another_form_is_refused(inputs):
    with pytest.raises(BenchError, match=r"gives \['loss'.*its reference \['output 1'"):
        errors(eager, functools.partial(reference.linear_cross_entropy, reduction="none"), inputs)
    with pytest.raises(BenchError, match=r"output 1 has the shape \(100, 1\), not \(100,\)"):
        errors(lambda x: x.sum(1, keepdim=True), lambda x: x.sum(1), inputs[:1])


def test_a_dw_summed_in_bfloat16_regresses_and_another_order_does_not(monkeypatch):
    monkeypatch.setattr(accuracy, "_SLICE_BYTES", 2**20)
    inputs = make_inputs(Workload(640, 32, VOCAB), CPU)

    def with_options(**options):
        return errors(functools.partial(flce.linear_cross_entropy, **options), eager, inputs)

    usual = with_options(chunk_size=32)
    assert regressed(usual, with_options(chunk_size=48)) == []
    rounded = with_options(chunk_size=32, accum_dtype=torch.bfloat16)
    assert regressed(usual, rounded) == ["error of gradient 2"]
