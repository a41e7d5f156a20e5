"""Every function under export, checkpointing, scheduled options, torch.func and FLOP counting."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from harness import DEVICE, GRADIENT_BOUND, assert_near, loss_and_gradients, make_batch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flce


def logits(input, head):
    return input @ head.T


# Each takes (input, head, target, a float in (0, 1)) and the backend, and returns a scalar.
LOSSES = {
    "linear_cross_entropy": lambda x, w, y, f, **more: flce.linear_cross_entropy(
        x, w, y, z_loss=f, label_smoothing=f / 2, softcap=30 * f, divisor=f, **more
    ),
    "recompute": lambda x, w, y, f, **more: flce.linear_cross_entropy(
        x, w, y, logit_scale=f, recompute=True, **more
    ),
    "linear_logprobs": lambda x, w, y, f, **more: flce.linear_logprobs(
        x, w, y, temperature=f, softcap=9.0, entropy=True, **more
    ).entropy.sum(),
    "cross_entropy": lambda x, w, y, f, **more: (
        flce.cross_entropy(logits(x, w), y, z_loss=f, return_stats=True, **more).loss
    ),
    "in place": lambda x, w, y, f, **more: flce.cross_entropy(
        logits(x, w), y, label_smoothing=f, inplace_backward=True, **more
    ),
    "jsd": lambda x, w, y, f, **more: flce.jsd(
        logits(x, w).log_softmax(1), logits(x, w).flip(0).log_softmax(1), y, beta=f, **more
    ),
    "linear_jsd": lambda x, w, y, f, **more: flce.linear_jsd(
        x, w, x.flip(0), w, y, beta=f, temperature=2 * f, **more
    ),
    "mixed": lambda x, w, y, f, **more: flce.linear_jsd(
        x, w, x.flip(0), w, y, cross_entropy_weight=f, temperature=2.0, divisor=f, **more
    ),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def small_batch(dtype=torch.float32):
    return make_batch(dtype, 8, 16, 50)


def results(loss, batch, *more):
    leaves = batch.leaves()[:2]
    return loss_and_gradients(loss(*leaves, batch.target, *more), leaves)


def assert_same(ours, expected, bound=1e-5):
    for actual, value in zip(ours, expected, strict=True):
        assert_near(actual, value, bound)


class Calling(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, input, head, target):
        return self.loss(input, head, target, 0.3)


@each_loss
@pytest.mark.parametrize("traced_with", [(False, False), (False, True), (True, False)], ids=str)
def test_an_exported_loss_gives_every_gradient(loss, traced_with):
    batch, module = small_batch(), Calling(loss)
    examples = [x.requires_grad_(on) for x, on in zip(batch.leaves(), traced_with, strict=False)]
    exported = torch.export.export(module, (*examples, batch.target)).module()
    assert_same(results(exported, batch), results(module, batch))


@pytest.mark.quick_cases(3)
@each_loss
def test_a_scheduled_float_compiles_no_further_graph(loss):
    batch = small_batch()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for at in range(1, 8):
        with torch._dynamo.config.patch(error_on_recompile=at > 2):
            assert_same(results(compiled, batch, at / 10), results(loss, batch, at / 10))


@pytest.mark.parametrize(
    "mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.gpu)]
)
def test_a_scheduled_attribute_of_a_module_under_inductor(mode):
    batch, module = small_batch(torch.bfloat16), flce.LinearCrossEntropyLoss()
    compiled = torch.compile(lambda x, w, y: 2 * module(2 * x, w, y), fullgraph=True, mode=mode)
    for at in range(1, 8):
        module.z_loss = at / 10
        with torch._dynamo.config.patch(error_on_recompile=at > 2):
            ours = results(compiled, batch)
        assert_same(ours, results(lambda x, w, y: 2 * module(2 * x, w, y), batch))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_jsd"])
def test_a_scheduled_float_compiles_no_further_step_of_the_compile_backend(name):
    batch, loss, counts = small_batch(), LOSSES[name], []
    for value in (0.2, 0.3, 0.4):
        ours = results(functools.partial(loss, backend="compile"), batch, value)
        assert_same(ours, results(functools.partial(loss, backend="torch"), batch, value))
        counts.append(counters["stats"]["unique_graphs"])
    assert counts[0] == counts[-1]


def with_a_penalty(input, head, target, inplace, backend="auto"):
    z = logits(input, head)
    penalty = 0.1 * z.logsumexp(-1).square().mean()
    return flce.cross_entropy(z, target, inplace_backward=inplace, backend=backend) + penalty


def under_hooks(loss, *arguments):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return loss(*arguments)


@pytest.mark.parametrize(
    "wrapper",
    [
        functools.partial(checkpoint, use_reentrant=False),
        under_hooks,
    ],
    ids=["checkpoint", "hooks"],
)
def test_inplace_backward_spares_logits_whose_overwriting_autograd_cannot_see(route, wrapper):
    loss = functools.partial(with_a_penalty, backend=route.row_backend)
    batch = small_batch(route.dtype)
    with pytest.warns(UserWarning, match="despite inplace_backward"):
        ours = results(functools.partial(wrapper, loss), batch, True)
    assert_same(ours, results(loss, batch, False), GRADIENT_BOUND[route.dtype])


@pytest.mark.filterwarnings("ignore:Error detected")
def test_inplace_backward_in_a_compiled_checkpoint_is_refused():
    loss = torch.compile(
        lambda *call: checkpoint(with_a_penalty, *call, use_reentrant=False), backend="aot_eager"
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results(loss, small_batch(), True)


def test_inplace_backward_on_the_input_of_a_checkpoint_is_refused():
    batch = small_batch()
    z = logits(*batch.leaves()[:2])
    penalty = checkpoint(lambda z: z.logsumexp(-1).square().mean(), z, use_reentrant=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (flce.cross_entropy(z, batch.target, inplace_backward=True) + penalty).backward()


@each_loss
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_gives_each_samples_loss_and_gradients(loss):
    batch = small_batch()
    batch.input = torch.stack([batch.input, 2 * batch.input])
    mapped = torch.func.vmap(lambda x, w, y: loss(x, w, y, 0.3), in_dims=(0, None, None))
    looped = results(lambda x, w, y: torch.stack([loss(each, w, y, 0.3) for each in x]), batch)
    if loss is LOSSES["in place"]:
        with pytest.raises(ValueError, match=r"inplace_backward .*torch\.func"):
            results(mapped, batch)
    else:
        assert_same(results(mapped, batch), looped)


@each_loss
def test_the_derivatives_of_torch_func_are_refused(loss):
    batch = small_batch()

    def of_input(input):
        return loss(input, batch.head, batch.target, 0.3)

    for derivative in (torch.func.grad(of_input), torch.func.jacfwd(of_input)):
        with pytest.raises((RuntimeError, ValueError), match=r"(support|False under) torch\.func"):
            derivative(batch.input)


@each_loss
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_forward_mode_is_refused(loss, mode):
    batch = small_batch()
    with torch.autograd.forward_ad.dual_level(), mode():
        dual = torch.autograd.forward_ad.make_dual(batch.input, batch.input)
        with pytest.raises(NotImplementedError, match="forward mode"):
            loss(dual, batch.head, batch.target, 0.3)


@pytest.mark.parametrize(
    ("name", "products"),
    [("linear_cross_entropy", 3), ("recompute", 4), ("linear_logprobs", 4), ("linear_jsd", 4),
     ("cross_entropy", 3)],
)  # fmt: skip
def test_a_flop_counter_sees_the_gemms(name, products):
    batch = small_batch()
    with FlopCounterMode(display=False) as counter:
        leaves = batch.leaves()[:2]
        loss = LOSSES[name](*leaves, batch.target, 0.3)
        loss.backward()
    assert counter.get_total_flops() == products * 2 * 8 * 16 * 50
    assert_same([loss.detach(), *(x.grad for x in leaves)], results(LOSSES[name], batch, 0.3))


@each_loss
@pytest.mark.parametrize("spell", [np.float32, np.float64, np.array])
def test_numpy_numbers_as_options(loss, spell):
    batch = small_batch()
    spelled = functools.partial(loss, ignore_index=np.int64(-100), backend=np.str_("auto"))
    assert all(map(torch.equal, results(spelled, batch, spell(0.25)), results(loss, batch, 0.25)))


def test_numpy_flags_and_sizes_and_pytorchs_options_argument():
    batch = small_batch()
    call = functools.partial(flce.linear_cross_entropy, batch.input, batch.head, batch.target)
    spelled = call(chunk_size=np.int32(3), return_stats=np.True_, divisor=np.int64(2), options=None)
    assert spelled.loss == call(chunk_size=3, divisor=2)
    module = flce.LinearCrossEntropyLoss(options=None).to(DEVICE)
    assert module(batch.input, batch.head, batch.target) == call()
    with pytest.raises(TypeError, match=r"options must be None.*chunk_size.*got 4"):
        call(options=4)
