"""Bad input gets an error that names the argument and what was given."""

import pytest
import torch
from harness import make_batch

import flce


def call(**changes):
    arguments = {
        "input": torch.randn(4, 8),
        "linear_weight": torch.randn(6, 8),
        "target": torch.tensor([0, 5, -100, 2]),
    }
    return flce.linear_cross_entropy(**{**arguments, **changes})


@pytest.mark.parametrize(
    ("name", "value", "error", "given"),
    [
        ("input", [[1.0]], TypeError, "list"),
        ("input", torch.ones(4, 8, dtype=torch.int64), TypeError, "int64"),
        ("input", torch.ones(4, 7), ValueError, r"\(4, 7\)"),
        ("input", torch.ones(()), ValueError, r"\(\)"),
        ("input", torch.ones(4, 8).to_sparse(), TypeError, "sparse"),
        ("linear_weight", torch.ones(6), ValueError, r"\(6,\)"),
        ("linear_weight", torch.ones(0, 8), ValueError, r"\(0, 8\)"),
        ("linear_weight", torch.ones(6, 8).half(), TypeError, "float16"),
        ("linear_weight", torch.ones(6, 8, device="meta"), ValueError, "meta"),
        ("linear_bias", torch.ones(5), ValueError, r"\(5,\)"),
        ("linear_bias", torch.ones(6).double(), TypeError, "float64"),
        ("target", torch.ones(4, 6), TypeError, "float32"),
        ("target", torch.ones(3).long(), ValueError, r"\(3,\)"),
        ("target", torch.ones(4, device="meta").long(), ValueError, "meta"),
        ("weight", torch.ones(8), ValueError, r"\(8,\)"),
        ("weight", torch.ones(6, requires_grad=True), ValueError, "requires"),
        ("token_weights", torch.ones(2, 2), ValueError, r"\(2, 2\)"),
        ("token_weights", torch.ones(4, requires_grad=True), ValueError, "requires"),
        ("reduction", "avg", ValueError, "'avg'"),
        ("ignore_index", 1.5, TypeError, "1.5"),
        ("label_smoothing", 1.5, ValueError, "1.5"),
        ("label_smoothing", "0.1", TypeError, "'0.1'"),
        ("logit_scale", 0, ValueError, "0"),
        ("logit_scale", torch.ones(()), TypeError, "tensor"),
        ("softcap", -1.0, ValueError, "-1.0"),
        ("softcap", float("nan"), ValueError, "nan"),
        ("z_loss", -1e-4, ValueError, "-0.0001"),
        ("divisor", 0, ValueError, "0"),
        ("divisor", torch.ones(2), ValueError, r"\(2,\)"),
        ("divisor", torch.ones((), device="meta"), ValueError, "meta"),
        ("return_stats", "yes", TypeError, "'yes'"),
        ("recompute", 1, TypeError, "1"),
        ("chunk_size", 0, ValueError, "0"),
        ("chunk_size", "big", ValueError, "'big'"),
        ("chunk_size", 2.0, TypeError, "2.0"),
        ("accum_dtype", torch.bfloat16, ValueError, "bfloat16"),
        ("accum_dtype", "float32", TypeError, "'float32'"),
        ("backend", "cuda", ValueError, "'cuda'"),
    ],
)
def test_bad_argument(name, value, error, given):
    with pytest.raises(error, match=f"^{name} .*got .*{given}"):
        call(**{name: value})


def test_a_divisor_is_not_dropped_by_another_reduction():
    with pytest.raises(ValueError, match="divisor needs reduction='mean', got reduction='sum'"):
        call(divisor=2, reduction="sum")


@pytest.mark.parametrize("backend", ["auto", "triton", "compile"])
@pytest.mark.parametrize("label", [6, -1])
def test_a_bad_label_is_named_on_the_cpu(label, backend):
    with pytest.raises(IndexError, match=rf"target must hold classes in \[0, 6\).*got {label}"):
        call(target=torch.tensor([0, label, 1, 2]), weight=torch.ones(6), backend=backend)


def test_none_is_pytorchs_default_ignore_index():
    head = {"input": torch.randn(4, 8), "linear_weight": torch.randn(6, 8)}
    assert call(ignore_index=None, **head) == call(**head)


def test_triton_refuses_float64():
    batch = make_batch(torch.float64)
    with pytest.raises(TypeError, match=r"backend='triton' does not take torch\.float64"):
        flce.linear_cross_entropy(batch.input, batch.head, batch.target, backend="triton")
