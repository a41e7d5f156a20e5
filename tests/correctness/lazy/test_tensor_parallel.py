"""Heads whose weight is a DTensor, on real processes: patched against one unpatched process."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_near
from tiny_models import make_inputs, make_model

import flce


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def parallelize(model, style):
    from torch.distributed import tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh, head = tensor.init_device_mesh("cpu", (dist.get_world_size(),)), model.lm_head
    if style == "transformers":
        parallel = pytest.importorskip("transformers.distributed.tensor_parallel")
        own = parallel.ALL_PARALLEL_STYLES[type(model)._tp_plan["lm_head"]]
        for name, _ in list(head.named_parameters()):
            own.shard_param(head, name, mesh)
        own.install_forward(head, mesh)
    elif style == "replicated":
        tensor.distribute_module(
            head, mesh, input_fn=lambda _, x, mesh: tensor.DTensor.from_local(x[0], mesh),
            output_fn=lambda _, logits, __: logits.to_local(),
        )  # fmt: skip
    else:
        layout = tensor.Replicate() if style == "gathered" else tensor.Shard(-1)
        own = ColwiseParallel(output_layouts=layout, use_local_output=style != "sharded")
        parallelize_module(head, mesh, own)
    return model


def outside(loss):
    return lambda model, inputs: loss(model(inputs["input_ids"]).logits, inputs["labels"])


def in_pieces(logits, labels):
    pairs = zip(logits, labels, strict=True)
    return sum(F.cross_entropy(*pair, label_smoothing=0.1) for pair in pairs)


def many_questions(logits, labels):
    scores = (logits / 0.7).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    masked = logits.masked_fill(torch.arange(logits.shape[-1]) % 5 == 0, -9) + 1
    return scores.mean() + logits.amax(-1).mean() + masked.logsumexp(-1).mean() + logits.mean()


LOSSES = {
    "inside": lambda model, inputs: model(**inputs).loss,
    "pieces": outside(in_pieces),
    "questions": outside(many_questions),
    "values": outside(lambda logits, labels: logits.cumsum(-1).sin().mean()),
    "topk values": outside(lambda logits, labels: logits.topk(3).values.square().mean()),
}


def results(model, loss):
    value = loss(model, make_inputs(0))
    value.backward()
    return [whole(value).detach(), *[whole(x.grad) for x in model.parameters()]]


def assert_alike(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        if expected.norm() > 1e-5:
            assert_near(actual, expected, 1e-4)


def check(style, architecture):
    warnings.simplefilter("ignore")
    for name, loss in LOSSES.items():
        stock = make_model(architecture)
        model = flce.patch(parallelize(copy.deepcopy(stock), style), strict="values" not in name)
        assert_alike(results(model, loss), results(stock, loss))
    # Without gradients, transformers 5.17 needs shards of one size.
    stock.resize_token_embeddings(99, mean_resizing=False)
    model = flce.patch(parallelize(copy.deepcopy(stock), style), loss_only=True).eval()
    with torch.no_grad():
        assert_near(model(**make_inputs(0)).loss, stock(**make_inputs(0)).loss, 1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("style", "architecture"),
    [
        ("transformers", "llama"),
        ("transformers", "phi"),
        ("gathered", "phi"),
        ("replicated", "phi"),
    ],
)
def test_a_head_that_returns_whole_logits(ranks, style, architecture):
    ranks.run(check, style, architecture)


def check_sharded_logits(style):
    from torch.distributed.tensor.parallel import loss_parallel

    def loss(logits, labels):
        if style == "local":
            return logits.square().mean()
        assert logits.placements[0].is_shard(2)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    warnings.simplefilter("ignore")
    stock = make_model()
    stock.resize_token_embeddings(99, mean_resizing=False)
    model = flce.patch(parallelize(copy.deepcopy(stock), style), strict=style == "sharded")
    with loss_parallel() if style == "sharded" else contextlib.nullcontext():
        assert_alike(*(results(x, outside(loss)) for x in (model, parallelize(stock, style))))


@pytest.mark.slow
@pytest.mark.parametrize("style", ["sharded", "local"])
def test_a_head_that_returns_sharded_logits(ranks, style):
    ranks.run(check_sharded_logits, style)
