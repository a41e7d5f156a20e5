"""The modules that stand in for Liger's, against Liger's own."""

import inspect

import pytest
import torch
from harness import DEVICE, assert_near, loss_and_gradients, make_batch

from flce import reference
from flce.integrations import liger as ours

theirs = pytest.importorskip("liger_kernel.transformers")

FUSED, PLAIN = "LigerFusedLinearCrossEntropyLoss", "LigerCrossEntropyLoss"
RETURNS = dict.fromkeys(["return_z_loss", "return_token_accuracy", "return_predicted_tokens"], True)
CASES = [
    (FUSED, {}),
    (FUSED, {"reduction": "none", "lse_square_scale": 0.01, "softcap": 4.0, **RETURNS}),
    (FUSED, {"ce_weight": ..., "lse_square_scale": 0.01, "label_smoothing": 0.2, **RETURNS}),
    (FUSED, {"use_token_scaling": True, "reduction": "sum", "accum_dtype": torch.float32}),
    (PLAIN, {"ignore_index": 3}),
    (PLAIN, {"reduction": "none", "softcap": 4.0, "loss_dtype": torch.float32, "in_place": True}),
    (PLAIN, {"weight": ..., "lse_square_scale": 0.01, "label_smoothing": 0.2, **RETURNS}),
    ("LigerJSD", {"beta": 0.3}),
    ("LigerFusedLinearJSD", {"jsd_beta": 0.0}),
    ("LigerFusedLinearJSD", {"jsd_beta": 0.7, "temperature": 2.0, "accum_dtype": torch.float32}),
]


@pytest.mark.parametrize("name", dict(CASES))
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_the_same_arguments_in_the_same_order(name, method):
    def arguments(package):
        parameters = inspect.signature(getattr(getattr(package, name), method)).parameters
        return [(each.name, each.kind, each.default) for each in parameters.values()]

    assert arguments(ours) == arguments(theirs)


def run(package, name, options, dtype):
    """Return a module's outputs, and then its gradients."""
    torch.manual_seed(0)
    batch, teacher = make_batch(dtype, bias=True), make_batch(dtype)
    (input, head, bias), target = batch.leaves(), batch.target
    target[:10] = (batch.input @ batch.head.T + batch.bias).argmax(1)[:10]
    target.masked_fill_(target == -100, options.get("ignore_index", -100))
    weight = torch.rand(len(head), device=DEVICE) + 1
    module = getattr(package, name)(**{k: weight if v is ... else v for k, v in options.items()})
    leaves = [input, head, bias if name in (FUSED, PLAIN) else None]
    if name == FUSED:
        output = module(head, input, target, bias)
    elif name == PLAIN:
        output = module(input @ head.T + bias, target)
    elif name == "LigerJSD":
        log_p = (teacher.input @ teacher.head.T).log_softmax(1)
        output = module((input @ head.T).log_softmax(1), log_p, target)
    else:
        output = module(input, head, teacher.input, teacher.head, target)
    loss, *others = [output] if torch.is_tensor(output) else vars(output).values()
    loss, *gradients = loss_and_gradients(loss, leaves, torch.rand(loss.shape, device=DEVICE) + 1)
    return [loss, *others, *gradients]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_same_results(name, options):
    expected = run(theirs, name, options, torch.float32)
    for found, wanted in zip(run(ours, name, options, torch.float32), expected, strict=True):
        assert (found is None) == (wanted is None)
        if found is not None:
            assert_near(found.detach(), wanted.detach(), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_same_dtypes_from_bfloat16(name, options):
    def dtypes(package):
        return [getattr(x, "dtype", None) for x in run(package, name, options, torch.bfloat16)]

    assert dtypes(ours) == dtypes(theirs)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_every_option_runs_and_gives_gradients(name, options):
    *_, gradient = run(ours, name, options, torch.float32)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_the_z_loss_is_divided_by_tokens_and_the_rest_by_class_weights():
    batch, weight = make_batch(torch.float32), torch.rand(300, device=DEVICE) + 1
    logits, counted = batch.input @ batch.head.T, batch.target != -100
    output = ours.LigerCrossEntropyLoss(weight, -100, 0.1, return_z_loss=True)(logits, batch.target)
    z_loss = 0.1 * logits[counted].logsumexp(1).square().mean()
    assert_near(output.z_loss, z_loss, 1e-5)
    weighted = reference.cross_entropy(logits, batch.target, weight=weight)
    assert_near(output.loss, weighted + z_loss, 1e-5)
