"""Heads with behaviour of their own keep it: fused, or else on real logits."""

import contextlib
import copy
import warnings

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


def test_torch_func_gets_real_logits():
    model, inputs = make_model(), make_inputs()
    loss = torch.func.grad(lambda own: torch.func.functional_call(model, own, (), inputs).loss)
    expected = loss(dict(model.named_parameters()))["lm_head.weight"]
    flce.patch(model)
    with pytest.warns(UserWarning, match=r"torch\.func"):
        assert torch.equal(loss(dict(model.named_parameters()))["lm_head.weight"], expected)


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


def assert_like_stock(model, cause):
    """The model computes its logits, and says why once. Under `strict` it raises."""
    inputs = make_inputs()
    with pytest.raises(flce.FusionError, match=f"{cause}.*strict=True"):
        step(flce.patch(model, strict=True), inputs)
    assert type(F.linear(torch.ones(1, 2), torch.ones(3, 2))) is torch.Tensor
    with pytest.warns(UserWarning, match=cause) as caught:
        (output, gradients), _ = step(flce.patch(model), inputs), step(model, inputs)
    assert sum("flce" in str(each.message) for each in caught) == 1
    stock_output, stock_gradients = step(flce.unpatch(model), inputs)
    assert_near(output.loss.detach(), stock_output.loss.detach(), 1e-5)
    assert_near(gradients, stock_gradients, 1e-4)


@pytest.mark.parametrize(
    ("install", "cause"),
    [
        (on_the_output(lambda logits: logits.clamp(-1, 1)), "clamp"),
        (on_the_output(lambda logits: print(logits.data.std())), "std"),
        (on_the_output(Reversal.apply), "the backward of Reversal"),
        (on_the_output(StraightThrough.apply), "the backward of StraightThrough"),
        (on_the_gradient(lambda gradient: 2 * gradient), "register_hook"),
        (on_the_gradient(lambda gradient: torch.ones(gradient.shape)), "register_hook"),
    ],
)
def test_a_hook_that_needs_values_gets_them(install, cause):
    model = make_model()
    install(model.lm_head)
    assert_like_stock(model, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda gradient: gradient / 2, "applies div to"),
        (lambda gradient: gradient + gradient, "applies add to"),
        (lambda gradient: torch.zeros(gradient.shape), "replaces"),
    ],
)
def test_a_modules_hook_that_needs_the_gradient_of_the_logits_is_refused(change, cause):
    model = flce.patch(make_model())
    model.lm_head.register_full_backward_pre_hook(lambda _, of: (change(of[0]),))
    with pytest.raises(flce.FusionError, match=f"{cause} the gradient"):
        step(model, make_inputs())


class Rounding(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear:
                return F.linear(args[0], args[1].round())
            return function(*args, **kwargs or {})


class Tagged(torch.nn.Parameter):
    pass


def test_a_weight_subclass_is_fused_unless_it_has_operations_of_its_own():
    model = make_model()
    model.lm_head.weight = Rounding(model.lm_head.weight.data)
    assert_like_stock(model, "weight is a Rounding")
    model.lm_head.weight = Tagged(torch.randn(VOCAB, 32))
    assert_fused_like_stock(flce.patch(model))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x, w: torch.einsum("bth,vh->btv", x, w), "does not return what F.linear makes"),
        (lambda x, w: F.linear(x, w).relu(), "applies relu"),
        (lambda x, w: [z := F.linear(x, w), z.clamp_(-1, 1)][0], "applies clamp"),
    ],
)
def test_a_head_that_is_no_linear_layer_computes_its_logits(forward, cause):
    model = make_model()
    model.lm_head.forward = lambda hidden: forward(hidden, model.lm_head.weight)
    assert_like_stock(model, cause)
    with pytest.raises(flce.FusionError, match=f"{cause}.*leave out flce's z_loss"):
        step(flce.patch(model, z_loss=0.1), make_inputs())


class Normalizing(torch.nn.Module):
    def __init__(self, product):
        super().__init__()
        self.weight, self.product = torch.nn.Parameter(torch.randn(VOCAB, 32)), product

    def forward(self, hidden):
        if self.product == "in place":
            self.weight.data = F.normalize(self.weight)
            return F.linear(hidden, self.weight)
        weight = self.weight / self.weight.norm(dim=1, keepdim=True)
        return F.linear(hidden, weight) if self.product == "linear" else hidden @ weight.T


@pytest.mark.parametrize("product", ["linear", "matmul", "in place"])
def test_a_head_that_normalizes_its_weight(product):
    model = make_model()
    model.lm_head = Normalizing(product)
    assert_fused_like_stock(flce.patch(model, strict=True))


@pytest.mark.parametrize("kind", ["int8", "float8"])
def test_torchaos_heads_are_reported_when_patch_is_called(kind):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 96))
    if kind == "int8":
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    else:
        float8 = pytest.importorskip("torchao.float8")
        float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    hidden = torch.randn(16, 32)
    expected = model(hidden)
    with pytest.raises(flce.FusionError, match="cannot be fused"):
        flce.patch(model, head="1", strict=True)
    with pytest.warns(UserWarning, match="cannot be fused"):
        flce.patch(model, head="1")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "flce")
        assert torch.equal(model(hidden), expected)
