"""The functions that stand in for Liger's, against float64 and against Liger's own."""

import inspect
from unittest import mock

import pytest
import torch
from harness import DEVICE, assert_near, loss_and_gradients, make_batch

import flce
from flce import reference
from flce.integrations import liger_functional as ours

FUSED, PLAIN = "liger_fused_linear_cross_entropy", "liger_cross_entropy"
NAMES = [FUSED, PLAIN, "liger_jsd", "liger_fused_linear_jsd"]
IGNORED = 3


@pytest.fixture
def theirs():
    return pytest.importorskip("liger_kernel.transformers.functional")


@pytest.mark.parametrize("name", NAMES)
def test_the_same_arguments_in_the_same_order(theirs, name):
    def arguments(package):
        parameters = inspect.signature(getattr(package, name)).parameters
        return [(each.name, each.kind, each.default) for each in parameters.values()]

    assert arguments(ours) == arguments(theirs)


def run(package, name, dtype):
    """Return the loss and its gradients. Without a package, the reference gives them."""
    torch.manual_seed(0)
    batch, teacher = make_batch(torch.float32, bias=True), make_batch(torch.float32)
    input, head, bias = leaves = batch.leaves(dtype)
    target = batch.target.masked_fill(batch.target == -100, IGNORED)
    weight = (torch.rand(len(head), device=DEVICE) + 1).to(dtype)
    logits, teacher = input @ head.T, (teacher.input.to(dtype), teacher.head.to(dtype))
    teacher_logits = teacher[0] @ teacher[1].T
    if name in (FUSED, PLAIN):
        options = {"ignore_index": IGNORED, "label_smoothing": 0.2, "reduction": "sum"}
        if package is None:
            loss = reference.cross_entropy(
                logits + bias, target, weight=weight, z_loss=0.01, softcap=4.0, **options
            )
        else:
            given = (input, head, target, bias) if name == FUSED else (logits + bias, target)
            loss = getattr(package, name)(
                *given, weight, lse_square_scale=0.01, softcap=4.0, **options
            )
        return loss_and_gradients(loss, leaves)
    log_q, log_p = (logits / 2).log_softmax(1), (teacher_logits / 2).log_softmax(1)
    if package is None:
        loss = reference.jsd(log_q, log_p, target, beta=0.3, ignore_index=IGNORED)
    elif name == "liger_jsd":
        loss = package.liger_jsd(log_q, log_p, target, 0.3, IGNORED)
    else:
        loss = package.liger_fused_linear_jsd(input, head, *teacher, target, 0.3, IGNORED, 2.0)
    return loss_and_gradients(loss, leaves[:2])


@pytest.mark.parametrize("name", NAMES)
def test_the_results_of_float64(name):
    expected = run(None, name, torch.float64)
    for found, wanted in zip(run(ours, name, torch.float32), expected, strict=True):
        assert_near(found, wanted, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_results_of_liger(theirs, name):
    expected = run(theirs, name, torch.float32)
    for found, wanted in zip(run(ours, name, torch.float32), expected, strict=True):
        assert_near(found, wanted, 1e-4)


@pytest.mark.parametrize(("multiple", "chunk_size"), [(1, None), (2, 32), (7, 128)])
def test_chunk_mem_const_sets_the_chunk(multiple, chunk_size):
    batch = make_batch(torch.float32)
    given = (batch.input, batch.head, batch.target)
    with mock.patch.object(flce, "linear_cross_entropy", wraps=flce.linear_cross_entropy) as spy:
        loss = ours.liger_fused_linear_cross_entropy(*given, chunk_mem_const=multiple)
    assert spy.call_args.kwargs["chunk_size"] == chunk_size
    assert_near(loss, reference.linear_cross_entropy(*given), 1e-5)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        (FUSED, "chunk_mem_const", 0),
        (FUSED, "chunk_mem_const", 1.5),
        (PLAIN, "size_average", False),
        (PLAIN, "reduce", False),
        (PLAIN, "loss_dtype", torch.float16),
    ],
)
def test_a_bad_option_is_named(name, option, value):
    batch = make_batch(torch.float32)
    given = (batch.input, batch.head) if name == FUSED else (batch.input @ batch.head.T,)
    with pytest.raises(ValueError, match=option):
        getattr(ours, name)(*given, batch.target, **{option: value})


def test_the_functions_apply_takes_ligers_arguments(theirs):
    names = list(inspect.signature(theirs.LigerFusedLinearCrossEntropyFunction.forward).parameters)
    of_function = list(inspect.signature(getattr(ours, FUSED)).parameters)
    assert names[2:] == [*of_function[1:-1], "ce_impl", "ce_mode", "chunk_mem_const"]

    batch, apply = (
        make_batch(torch.float32, bias=True),
        ours.LigerFusedLinearCrossEntropyFunction.apply,
    )
    input, head, bias = leaves = batch.leaves()
    assert apply(input, head, batch.target)[1:] == (None, None, None)
    given = (input, head, batch.target, bias, None, -100, 0.01, 0.1, "sum", 4.0, True, None, False)
    loss, z_loss, accuracy, predicted = apply(*given, False, True, None, None, 2)
    options = {"z_loss": 0.01, "label_smoothing": 0.1, "reduction": "sum", "softcap": 4.0}
    expected = reference.cross_entropy(input @ head.T + bias, batch.target, **options)
    for found, wanted in zip(
        *(loss_and_gradients(x, leaves) for x in (loss, expected)), strict=True
    ):
        assert_near(found, wanted, 1e-5)
    assert (z_loss > 0, accuracy, predicted.shape) == (True, None, batch.target.shape)
    with pytest.raises(ValueError, match="ce_impl"):
        apply(*given, False, False, "cutile")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": 50, "final_logit_softcapping": 3.0, "use_cache": False},
        {"shift_labels": torch.arange(21).view(3, 7), "label_smoothing": 0.1},
        {"return_z_loss": True, "lse_square_scale": 0.1},
        {"return_token_accuracy": True, "return_predicted_tokens": True, "num_items_in_batch": 9},
    ],
    ids=lambda options: ",".join(options),
)
def test_the_causal_loss_is_ligers_around_the_same_function(theirs, options):
    loss_utils = pytest.importorskip("liger_kernel.transformers.model.loss_utils")
    batch = make_batch(torch.float32, tokens=(3, 7))

    def results(loss_of):
        input, head, _ = batch.leaves()
        output = loss_of(input, head, batch.target, input.shape[-1], **options)
        loss, *others = vars(output).values() if hasattr(output, "loss") else [output]
        return [*loss_and_gradients(loss, [input, head]), *others]

    found = results(ours.LigerForCausalLMLoss)
    with (  # Liger's own kernels need a GPU
        mock.patch.object(theirs, FUSED, getattr(ours, FUSED)),
        mock.patch.object(loss_utils, "CrossEntropyOutput", ours.CrossEntropyOutput),
    ):
        torch.testing.assert_close(found, results(loss_utils.LigerForCausalLMLoss))
    signatures = (inspect.signature(x.LigerForCausalLMLoss) for x in (ours, loss_utils))
    assert len({tuple(x.parameters) for x in signatures}) == 1
