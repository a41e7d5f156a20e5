"""DDP, FSDP2 and ZeRO-3 on real processes give one process's gradients, or a clear error."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
from harness import assert_near
from manual import run_examples
from ranks import WORLD

import flce

LAYOUTS = ["root", "own unit", "with the norm"]


def make_model(tied, fused_by):
    """Return a tiny Llama, and a copy that takes its loss from flce."""
    from tiny_models import make_model

    stock = make_model("qwen3" if tied else "llama")
    model = copy.deepcopy(stock)
    return stock, flce.patch(model) if fused_by == "patch" else DirectLoss(model)


class DirectLoss(torch.nn.Module):
    def __init__(self, causal_lm):
        super().__init__()
        self.model, self.lm_head = causal_lm.model, causal_lm.lm_head

    def forward(self, input_ids, labels, num_items_in_batch):
        hidden, labels = self.model(input_ids)[0][:, :-1], labels[:, 1:]
        if type(self.lm_head).forward is not torch.nn.Linear.forward:
            return (self.lm_head(hidden, labels, divisor=num_items_in_batch),)
        weight = self.lm_head.weight
        return (flce.linear_cross_entropy(hidden, weight, labels, divisor=num_items_in_batch),)


def head_of_the_manual(linear):
    kind = run_examples("docs/distributed.md", "class", torch=torch, flce=flce)["HeadWithLoss"]
    head = kind(linear.in_features, linear.out_features, bias=False)
    head.weight = linear.weight
    return head


def batches():
    """Return the whole batch and this rank's. The ranks count 8 tokens, 3 and none."""
    tokens = torch.randint(3, 97, (WORLD, 9), generator=torch.Generator().manual_seed(1))
    labels, rank = tokens.clone(), slice(dist.get_rank(), dist.get_rank() + 1)
    labels[1, 4:] = labels[2] = -100
    share = torch.tensor(11 / WORLD)  # the wrappers average over the ranks
    own = {"input_ids": tokens[rank], "labels": labels[rank], "num_items_in_batch": share}
    return {"input_ids": tokens, "labels": labels}, own


def assert_gradients(stock, gradients, bound=1e-5):
    stock(**batches()[0]).loss.backward()
    expected = dict(stock.named_parameters())
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert_near(gradient, expected[name].grad, bound, what=name)


def check_ddp(tied, fused_by):
    stock, model = make_model(tied, fused_by)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # DDP reports a missed gradient in the step after
        model.zero_grad()
        wrapped(**batches()[1])[0].backward()
    assert_gradients(stock, {name: value.grad for name, value in model.named_parameters()})


@pytest.mark.parametrize("fused_by", ["patch", "function"])
@pytest.mark.parametrize("tied", [False, True])
def test_ddp(ranks, tied, fused_by):
    ranks.run(check_ddp, tied, fused_by)


def fully_sharded(model, layout, tied, dtype=None, output_dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DeviceMesh

    settings = {
        "mesh": DeviceMesh.from_group(dist.group.WORLD, "cpu"),
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, output_dtype),
    }
    fully_shard(model.model.layers[0], **settings)
    if layout != "root":
        unit = [model.model.embed_tokens] if tied else []  # a tied weight belongs to one unit
        unit += [model.model.norm] if layout == "with the norm" else []
        fully_shard([*unit, model.lm_head], **settings)
    return fully_shard(model, **settings)


def sharded_gradients(model):
    for _ in range(2):
        model.zero_grad()
        model(**batches()[1])[0].backward()
    return {name: value.grad.full_tensor() for name, value in model.named_parameters()}


def check_fsdp(layout, tied, fused_by):
    stock, model = make_model(tied, fused_by)
    if fused_by == "function" and layout == "own unit":
        model.lm_head = head_of_the_manual(model.lm_head)
    assert_gradients(stock, sharded_gradients(fully_sharded(model, layout, tied)))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fsdp_patched(ranks, layout, tied):
    ranks.run(check_fsdp, layout, tied, "patch")


@pytest.mark.parametrize(
    ("layout", "tied"),
    [("root", False), ("root", True), ("own unit", False), ("with the norm", False)],
)
def test_fsdp_with_the_function(ranks, layout, tied):
    ranks.run(check_fsdp, layout, tied, "function")


def check_the_manuals_recipe_under_a_divide_factor():
    stock, model = make_model(False, "function")
    model.lm_head = head_of_the_manual(model.lm_head)
    fully_sharded(model, "own unit", False)
    for unit in (model, model.model.layers[0], model.lm_head):
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no premultiplied sum
        unit.set_gradient_divide_factor(1.0)
    gradients = {name: value / WORLD for name, value in sharded_gradients(model).items()}
    assert_gradients(stock, gradients)


def test_the_manuals_recipe_under_a_divide_factor(ranks):
    ranks.run(check_the_manuals_recipe_under_a_divide_factor)


def check_mixed_precision(layout, output_dtype):
    exact, model = make_model(False, "patch")
    unfused = copy.deepcopy(exact)
    ours, theirs = (
        sharded_gradients(fully_sharded(each, layout, False, torch.bfloat16, output_dtype))
        for each in (model, unfused)
    )
    exact(**batches()[0]).loss.backward()
    for name, parameter in exact.named_parameters():
        assert ours[name].dtype == torch.float32
        assert_near(ours[name], parameter.grad, 6e-3, theirs[name], name)


@pytest.mark.parametrize(
    ("layout", "output_dtype"), [*((name, None) for name in LAYOUTS), ("own unit", torch.float32)]
)
def test_fsdp_with_a_mixed_precision_policy(ranks, layout, output_dtype):
    ranks.run(check_mixed_precision, layout, output_dtype)


def check_fsdp_errors():
    _, model = make_model(False, "function")
    fully_sharded(model, "own unit", False)
    with pytest.raises(
        ValueError, match=r"linear_weight is a DTensor.*inside the forward of the module"
    ):
        model(**batches()[1])

    model.lm_head.unshard()
    kept = model.lm_head.weight
    hidden, target = torch.randn(4, 32), torch.arange(4)
    loss = flce.linear_cross_entropy(hidden, kept, target, recompute=True)
    model.lm_head.reshard()
    for late in (loss.backward, lambda: flce.linear_logprobs(hidden, kept, target)):
        with pytest.raises(ValueError, match="linear_weight has no storage, as FSDP"):
            late()


def test_a_sharded_or_freed_head_raises(ranks):
    ranks.run(check_fsdp_errors)


def check_zero(tied, fused_by):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo; it would compile this
    stock, model = make_model(tied, fused_by)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(2):  # the second step follows the first one's trace
        engine.backward(engine(**batches()[1])[0])
        named = model.named_parameters()
        gradients = {name: deepspeed.utils.safe_get_full_grad(value) for name, value in named}
        engine.step()
    assert_gradients(stock, gradients)
    with pytest.raises(ValueError, match="linear_weight is empty, as ZeRO-3"):
        flce.linear_cross_entropy(torch.randn(4, 32), model.lm_head.weight, torch.arange(4))


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
@pytest.mark.parametrize("fused_by", ["patch", "function"])
@pytest.mark.parametrize("tied", [False, True])
def test_zero_3(ranks, tied, fused_by):
    ranks.run(check_zero, tied, fused_by)


def check_topk_under_fsdp(layout):
    stock, model = make_model(False, "patch")
    model = fully_sharded(flce.patch(model, strict=True), layout, False)
    for each, batch in zip((stock, model), batches(), strict=True):
        each(batch["input_ids"]).logits.topk(5).values.square().mean().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad.full_tensor(), theirs.grad, 1e-5)


@pytest.mark.parametrize("layout", ["root", "own unit"])
def test_topk_under_fsdp(ranks, layout):
    ranks.run(check_topk_under_fsdp, layout)
