"""The TRL hook on heads that ZeRO-3 partitions or FSDP2 shards, against one process."""

import contextlib
import copy
import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import assert_near
from ranks import WORLD

from flce.integrations import trl_sft
from flce.integrations.trl import patch_trl, unpatch_trl

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs trl")
needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"
)


class Student(torch.nn.Module):
    """Reads its head's parameters without calling it, as TRL's trainers do."""

    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 30)
        self.teacher = torch.nn.Linear(8, 30).requires_grad_(False)

    def forward(self, loss, input, targets):
        from trl.trainer import distillation_trainer, utils

        hidden, weight, bias = self.body(input), self.head.weight, self.head.bias
        if loss == "distillation":
            return distillation_trainer._chunked_divergence_loss(
                hidden, input, weight, self.teacher.weight, targets % 4, 0.5, 7, bias,
                self.teacher.bias,
            )[0]  # fmt: skip

        def score(_):
            with utils.maybe_gather_lm_head_ctx(weight, bias):
                return utils._ChunkedLogProbFunction.apply(hidden, weight, bias, targets, 0.7, 16)

        if loss == "sft":
            return (
                trl_sft.with_known_loss(score)(mock.Mock(args=mock.Mock(loss_type="nll")))[0].sum()
                / 7
            )
        scores = score(None)
        return scores[0].square().sum() + (scores[1] * scores[3]).sum()


def batches():
    """One for each rank. The first has no tokens."""
    return [(torch.randn(5 * rank, 8), torch.randint(30, (5 * rank,))) for rank in range(WORLD)]


def assert_gradients(found, stock, loss, data):
    sum(stock(loss, *batch) for batch in data).div(WORLD).backward()
    for name, parameter in stock.named_parameters():
        if parameter.requires_grad:
            assert_near(found[name], parameter.grad, 1e-5, what=name)


@contextlib.contextmanager
def patched(zero=False):
    patch_trl()
    try:
        name = "transformers.integrations.deepspeed.is_deepspeed_zero3_enabled"
        with mock.patch(name, return_value=zero):
            yield
    finally:
        unpatch_trl()


def check_zero(loss):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo; it would compile this
    stock, data = Student(), batches()
    model = copy.deepcopy(stock)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
    }
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    with patched(zero=True):
        for _ in range(2):  # the second step follows the first one's trace
            engine.backward(engine(loss, *data[dist.get_rank()]))
            found = {name: deepspeed.utils.safe_get_full_grad(x) for name, x in trained.items()}
            engine.step()
    assert_gradients(found, stock, loss, data)

    # Outside the engine, only TRL's context gathers the head, and it frees it before backward.
    inputs = [data[-1][0].clone().requires_grad_() for _ in range(2)]
    model.body = stock.body
    model.head.requires_grad_(False)
    with patched(zero=True):
        value = model.forward(loss, inputs[0], data[-1][1])
    assert model.head.weight.numel() == model.teacher.weight.numel() == 0
    value.backward(retain_graph=True)
    value.backward()  # this one has no stored gradient to scale
    stock(loss, inputs[1], data[-1][1]).backward()
    assert_near(inputs[0].grad / 2, inputs[1].grad, 1e-5)


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("loss", ["scores", "sft", "distillation"])
def test_zero_3(ranks, loss):
    ranks.run(check_zero, loss)


def check_distillation_from_dtensors():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    model, batch, mesh = Student(), batches()[-1], init_device_mesh("cpu", (WORLD,))
    for module in (model.head, model.teacher):
        for name, whole in list(module.named_parameters()):
            shard = distribute_tensor(whole.detach(), mesh, [Shard(0)])
            setattr(module, name, torch.nn.Parameter(shard, whole.requires_grad))

    def results():
        loss = model("distillation", *batch)
        gradients = torch.autograd.grad(loss, [model.body.weight, *model.head.parameters()])
        return [loss.detach(), gradients[0], *(x.full_tensor() for x in gradients[1:])]

    expected = results()
    with patched():
        for found, wanted in zip(results(), expected, strict=True):
            assert_near(found, wanted, 1e-5)


@pytest.mark.slow
def test_distillation_from_dtensors(ranks):
    ranks.run(check_distillation_from_dtensors)
