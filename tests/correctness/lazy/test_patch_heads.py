"""Heads with behaviour of their own are honoured or refused, never dropped."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from harness import assert_near
from patched import HEADS, NoLogits, assert_fused_like_stock, step, with_lora
from tiny_models import VOCAB, make_inputs, make_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import flce


@pytest.mark.parametrize("head", HEADS)
def test_each_head_is_fused_and_right(head):
    model = flce.patch(HEADS[head]())
    with NoLogits(18):
        step(model, make_inputs())
    assert_fused_like_stock(model)


def test_the_check_for_logits_can_fail():
    with NoLogits(18), pytest.raises(AssertionError, match="the logits were made"):
        step(make_model(), make_inputs())


@pytest.mark.parametrize("head", HEADS)
def test_each_head_under_autocast(head):
    model, inputs = HEADS[head](), make_inputs()
    exact = step(model, inputs)[1]
    with torch.autocast("cpu", torch.bfloat16):
        stock_output, stock = step(model, inputs)
        output, ours = step(flce.patch(model), inputs)
    assert output.logits is None
    assert_near(ours, exact, 6e-3, stock)
    # A head that leaves autocast must have the very loss of the unpatched one.
    bound = 1e-5 if head == "own autocast" else 6e-3
    assert_near(output.loss.detach(), stock_output.loss.detach(), bound)


def test_a_head_that_enters_autocast_by_itself():
    model = make_model()
    model.lm_head.forward = torch.autocast("cpu", torch.bfloat16)(model.lm_head.forward)
    gradient = torch.autograd.grad(flce.patch(model)(**make_inputs()).loss, model.lm_head.weight)[0]
    assert torch.equal(gradient, gradient.bfloat16().float())
    assert_fused_like_stock(model, bounds=(6e-3, 2e-2))


@pytest.mark.parametrize("targets", [["v_proj"], ["v_proj", "lm_head"]])
def test_lora_added_after_patching(targets):
    assert_fused_like_stock(with_lora(flce.patch(make_model()), *targets))


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"lora_bias": True}, {"use_rslora": True, "r": VOCAB}], ids=str
)
def test_variants_of_lora_on_a_capped_and_on_a_biased_head(options):
    for architecture in ("phi", *([] if "lora_bias" in options else ["gemma2"])):
        model = with_lora(make_model(architecture), "lm_head", **options)
        assert_fused_like_stock(flce.patch(model))


def test_a_float32_adapter_on_a_bfloat16_head():
    model = with_lora(make_model().bfloat16(), "lm_head")
    assert_fused_like_stock(flce.patch(model), bounds=(6e-3, 2e-2))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("head", ["lora", "saved", "tokens"])
@pytest.mark.parametrize("state", ["switched", "merged", "disabled", "unloaded"])
def test_adapters_switched_merged_or_disabled(head, state):
    model, scope = flce.patch(HEADS[head]()), contextlib.nullcontext()
    step(model, make_inputs())
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    if state == "switched":
        model.set_adapter("other")
    elif state == "merged":
        model.merge_adapter()
    elif state == "disabled":
        scope = model.disable_adapter()
    else:
        model = model.merge_and_unload()
    with scope:
        assert_fused_like_stock(model.requires_grad_().train())


def test_two_adapters_at_once():
    model = flce.patch(HEADS["lora"]())
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])
    assert_fused_like_stock(model)


def test_spectral_norm_takes_one_step_a_call():
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make_model())
        torch.nn.utils.parametrizations.spectral_norm(models[-1].lm_head)
    flce.patch(models[0])
    for seed in range(3):
        assert_near(*(step(model, make_inputs(seed))[1] for model in models), 1e-4)


@pytest.mark.parametrize("head", ["plain", "lora", "parametrized", "input hook"])
def test_a_head_in_a_checkpoint_of_its_own(head):
    model = HEADS[head]()
    inner = model.get_base_model() if head == "lora" else model
    inner.lm_head = checkpoint_wrapper(inner.lm_head)
    assert_fused_like_stock(flce.patch(model))


def test_torch_func_is_refused():
    model, inputs = flce.patch(make_model()), make_inputs()
    loss = torch.func.grad(lambda own: torch.func.functional_call(model, own, (), inputs).loss)
    with pytest.raises(flce.FusionError, match=r"torch\.func"):
        loss(dict(model.named_parameters()))


def test_a_head_of_several_layers():
    model = make_model()
    model.lm_head = torch.nn.Sequential(
        torch.nn.Linear(32, 200), torch.nn.ReLU(inplace=True), torch.nn.Linear(200, VOCAB)
    )
    assert_fused_like_stock(flce.patch(model))


@pytest.mark.parametrize(
    "use",
    [
        torch.Tensor.norm,
        lambda inner: inner.mul_(2),
        lambda inner: setattr(inner, "data", inner + 1),
    ],
)
def test_an_inner_layer_that_is_used_under_no_grad_keeps_its_gradient(use):
    model = make_model()
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 20), torch.nn.Linear(20, VOCAB))
    model.lm_head[0].register_forward_hook(torch.no_grad()(lambda *call: [use(call[2]), None][1]))
    assert_fused_like_stock(flce.patch(model))


def test_hooks_run_once_and_what_they_do_to_the_output_counts():
    model, calls = make_model(), []
    model.lm_head.register_forward_pre_hook(lambda *_: calls.append("before"))
    model.lm_head.register_forward_hook(lambda _, __, out: out / 2 if torch.is_tensor(out) else out)
    flce.patch(model).lm_head.register_forward_hook(lambda *_: calls.append("after"))
    assert_fused_like_stock(model)
    assert calls == ["before", "after"] * 2


def test_hooks_that_change_the_weight_only_during_the_call():
    model, noise = make_model(), torch.randn(VOCAB, 32)
    model.model.requires_grad_(False)  # dW does not read the weight again
    model.lm_head.register_forward_pre_hook(
        lambda head, _: head.weight.data.add_(noise).shape and None
    )
    model.lm_head.register_forward_hook(
        lambda head, *_: head.weight.data.sub_(noise).shape and None
    )
    assert_fused_like_stock(flce.patch(model))


def test_hooks_on_the_gradients_of_the_heads_input_and_weight():
    model = make_model()
    model.lm_head.register_full_backward_hook(lambda _, of_input, __: (3 * of_input[0],))
    model.lm_head.weight.register_hook(lambda gradient: -gradient)
    assert_fused_like_stock(flce.patch(model))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits.view_as(logits))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: 2 * logits)
    backward = staticmethod(lambda ctx, gradient: gradient)


def on_the_output(change):
    return lambda head: head.register_forward_hook(lambda _, __, logits: change(logits))


def on_the_gradient(change):
    return on_the_output(lambda logits: logits.register_hook(change) and None)


@pytest.mark.parametrize(
    ("install", "cause"),
    [
        (on_the_output(lambda logits: logits.clamp(-1, 1)), "applies clamp to the logits"),
        (on_the_output(lambda logits: print(logits.data.max())), "applies max to the logits"),
        (on_the_output(Reversal.apply), "applies neg to the gradient"),
        (on_the_output(StraightThrough.apply), "an autograd Function of its own"),
        (on_the_gradient(lambda gradient: 2 * gradient), "applies mul to the gradient"),
        (on_the_gradient(lambda gradient: gradient + gradient), "applies add to the gradient"),
        (on_the_gradient(lambda gradient: torch.zeros(gradient.shape)), "replaces the gradient"),
        (
            lambda head: head.register_full_backward_pre_hook(lambda _, of: (of[0] / 2,)),
            "applies div to the gradient",
        ),
    ],
)
def test_a_hook_that_needs_values_is_refused_and_leaves_nothing_behind(install, cause):
    model = flce.patch(make_model())
    handle = install(model.lm_head)
    with pytest.raises(flce.FusionError, match=f"{cause}.*unpatch"):
        step(model, make_inputs())
    handle.remove()
    assert type(F.linear(torch.ones(1, 2), torch.ones(3, 2))) is torch.Tensor
    assert_fused_like_stock(model)


class Rounding(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear:
                return F.linear(args[0], args[1].round())
            return function(*args, **kwargs or {})


class Tagged(torch.nn.Parameter):
    pass


def test_a_weight_subclass_is_refused_only_if_it_has_operations_of_its_own():
    model = flce.patch(make_model())
    model.lm_head.weight = Rounding(model.lm_head.weight.data)
    with pytest.raises(flce.FusionError, match="weight is a Rounding"):
        model(**make_inputs())
    model.lm_head.weight = Tagged(torch.randn(VOCAB, 32))
    assert_fused_like_stock(model)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda hidden, weight: hidden @ weight.T, "does not return what F.linear makes"),
        (lambda hidden, weight: F.linear(hidden, weight).relu(), "applies relu"),
    ],
)
def test_a_head_that_is_no_linear_layer_is_refused(forward, cause):
    model = flce.patch(make_model())
    model.lm_head.forward = lambda hidden: forward(hidden, model.lm_head.weight)
    with pytest.raises(flce.FusionError, match=cause):
        model(**make_inputs())
