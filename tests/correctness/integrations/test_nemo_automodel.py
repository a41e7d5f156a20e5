"""The manual's `loss_fn`, built and called by Automodel's own code, against its default loss."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from harness import assert_near
from manual import blocks
from ranks import own_ranks

pytestmark = [
    pytest.mark.skipif(
        importlib.util.find_spec("nemo_automodel") is None, reason="needs nemo-automodel"
    ),
    pytest.mark.slow,
]
pair = own_ranks(2)


class Model(torch.nn.Module):
    def __init__(self, sharded):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.lm_head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 30, bias=False)
        if sharded:
            from torch.distributed.fsdp import fully_shard

            for module in (self.body, self.lm_head):
                fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))


def check_loss(sharded, weighted):
    import yaml
    from nemo_automodel.components.config.loader import ConfigNode
    from nemo_automodel.components.loss.masked_ce import MaskedCrossEntropy
    from nemo_automodel.components.loss.utils import calculate_loss

    (setting,) = [x for x in blocks("docs/integrations.md", "yaml") if "loss_fn" in x]
    fused = ConfigNode(yaml.safe_load(setting)).loss_fn.instantiate()
    drawn = (torch.randn(2, 3, 5, 8), torch.randint(30, (2, 3, 5)), torch.rand(2, 3, 5))
    input, labels, weights = (x[dist.get_rank()] for x in drawn)
    labels[0, : 1 + dist.get_rank()] = -100

    def results(loss_fn):
        model = Model(sharded)
        hidden = model.body(input)
        loss = calculate_loss(
            loss_fn, model=model, hidden_states=hidden, labels=labels.clone(), num_label_tokens=27,
            logits=None if loss_fn is fused else model.lm_head(hidden),
            loss_weights=weights if weighted else None, grad_reduce_group=dist.group.WORLD,
        )  # fmt: skip
        loss.backward()
        gradients = [x.grad for x in model.parameters()]
        return loss.detach(), *(x.to_local() if sharded else x for x in gradients)

    for found, expected in zip(results(fused), results(MaskedCrossEntropy()), strict=True):
        assert_near(found, expected, 1e-5)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_loss_and_every_gradient(pair, sharded, weighted):
    pair.run(check_loss, sharded, weighted)
