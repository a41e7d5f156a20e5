"""flce.patch on tiny transformers models, against the same models unpatched."""

import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from harness import DEVICE, assert_near
from patched import assert_fused_like_stock, step, with_lora
from tiny_models import ARCHITECTURES, VOCAB, make_inputs, make_model
from torch.utils import _pytree as pytree
from transformers import AutoConfig, AutoModelForCausalLM

import flce
from flce import reference
from flce.problem import describe


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_same_loss_and_gradients_without_logits(architecture):
    assert_fused_like_stock(flce.patch(make_model(architecture)))


def test_the_models_own_loss_arguments_still_apply():
    shifted = torch.randint(VOCAB, (2, 9))
    assert_fused_like_stock(flce.patch(make_model()), shift_labels=shifted, num_items_in_batch=50)


def test_shift_labels_alone_give_logits_where_the_model_takes_no_loss():
    model, tokens = make_model("gemma2"), make_inputs()["input_ids"]
    expected = model(tokens).logits
    output = flce.patch(model, strict=True, return_stats=True)(tokens, shift_labels=tokens)
    assert output.loss is None
    assert_near(output.logits.amax(-1).detach(), expected.amax(-1).detach(), 1e-6)
    weight = model.lm_head.weight
    assert_near(*(torch.autograd.grad(z.sum(), weight)[0] for z in (output.logits, expected)), 1e-5)


def test_labels_given_by_position():
    model, inputs = flce.patch(make_model()), make_inputs()
    names = list(inspect.signature(model.forward).parameters)
    assert model(*map(inputs.get, names[: names.index("labels") + 1])).logits is None


def test_gradient_checkpointing():
    model = flce.patch(make_model())
    model.gradient_checkpointing_enable()
    assert_fused_like_stock(model)


def test_per_instance_repeatable_and_reversible():
    model, other = make_model(), make_model()
    attributes, signature = set(vars(model)), inspect.signature(model.forward)
    flce.patch(flce.patch(model))
    assert inspect.signature(model.forward) == signature
    assert other(**make_inputs()).logits is not None
    assert_fused_like_stock(model)
    assert set(vars(flce.unpatch(model))) == attributes
    assert type(model) is type(other)
    assert not model.lm_head._forward_hooks
    assert not model.lm_head._forward_pre_hooks


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("backend", "cuda", ValueError),
        ("chunk_size", 0, ValueError),
        ("accum_dtype", torch.float16, ValueError),
        ("recompute", "yes", TypeError),
        ("max_scratch", "little", ValueError),
        ("max_counted", "few", ValueError),
        ("grad_precision", "fp4", ValueError),
        ("loss_only", 1, TypeError),
        ("strict", "yes", TypeError),
        ("head", "nowhere", ValueError),
        ("label_smoothing", 2.0, ValueError),
        ("z_loss", -1.0, ValueError),
        ("return_stats", None, TypeError),
    ],
)
def test_a_bad_option_is_named_at_once_and_changes_nothing(name, value, error):
    model = make_model()
    with pytest.raises(error, match=f"^{name} .*got .*{value}"):
        flce.patch(model, **{name: value})
    assert model(**make_inputs()).logits is not None


def test_the_options_reach_the_loss():
    with pytest.raises(ValueError, match="accum_dtype"):
        flce.patch(make_model(), accum_dtype=torch.bfloat16)(**make_inputs())
    with pytest.raises(ValueError, match="grad_precision='fp8' cannot serve"):
        flce.patch(make_model(), grad_precision="fp8")(**make_inputs())


def shifted(inputs):
    return F.pad(inputs["labels"], (0, 1), value=-100)[:, 1:]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("mode", ["training", "evaluation", "loss only"])
def test_smoothing_and_z_loss_apply_in_every_mode(architecture, mode):
    model, inputs = make_model(architecture).train(mode == "training"), make_inputs()
    options = {"label_smoothing": np.float32(0.25), "z_loss": 0.05}
    logits = model(inputs["input_ids"]).logits
    expected = reference.cross_entropy(logits, shifted(inputs), **options)
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    output, ours = step(flce.patch(model, loss_only=mode == "loss only", **options), inputs)
    assert_near(output.loss.detach(), expected.detach(), 1e-5)
    assert_near(ours, torch.cat([gradient.flatten() for gradient in gradients]), 1e-4)
    if mode == "evaluation":
        assert_near(output.logits.detach(), logits.detach(), 1e-6)
    else:
        assert output.logits is None


@pytest.mark.parametrize("training", [True, False])
def test_the_statistics_have_ligers_meaning_and_survive_wrappers(training):
    model, inputs = make_model().train(training), make_inputs()
    best = model(inputs["input_ids"]).logits.argmax(-1)
    inputs["labels"][:, 1:4] = best[:, :3]
    target = shifted(inputs)
    stock = model(**inputs)
    with torch.no_grad():
        output = flce.patch(model, return_stats=True)(**inputs)
    output.past_key_values = None
    rebuilt = (convert_to_fp32(output), pytree.tree_map(lambda x: x, output))
    for each in (output, pickle.loads(pickle.dumps(output)), *rebuilt):
        assert isinstance(each, type(stock))
        assert each.token_accuracy == (best == target).sum() / (target != -100).sum() > 0
        assert torch.equal(each["predicted_tokens"], best.where(target != -100, -1).flatten())
    assert torch.equal(model(**inputs, return_dict=False)[-1], output.predicted_tokens)


def test_evaluation_gives_real_logits_unless_loss_only():
    model, inputs = flce.patch(make_model()).eval(), make_inputs()
    with_logits = model(**inputs)
    assert with_logits.logits.shape == (2, 9, VOCAB)
    without = flce.patch(model, loss_only=True)(**inputs)
    assert without.logits is None
    assert torch.allclose(without.loss, with_logits.loss)


@pytest.mark.parametrize("training", [True, False])
def test_an_explicit_skip_logits_is_honoured(training):
    model, inputs = make_model().train(training), make_inputs()
    expected = model(**inputs)
    flce.patch(model, strict=True)
    skipped, kept = (model(**inputs, skip_logits=flag) for flag in (True, False))
    assert skipped.logits is None
    assert torch.allclose(skipped.loss, expected.loss)
    assert torch.equal(kept.logits.argmax(-1), expected.logits.argmax(-1))


def test_saving_and_generating_are_unchanged(tmp_path):
    model, prompt = make_model("gpt2").eval(), make_inputs()["input_ids"]
    keys, text = list(model.state_dict()), model.generate(prompt, max_new_tokens=4)
    flce.patch(model, loss_only=True).save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    assert AutoConfig.from_pretrained(tmp_path).architectures == ["GPT2LMHeadModel"]
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(each.generate(prompt, max_new_tokens=4), text)


def test_embeddings_resized_after_patching():
    model = flce.patch(make_model())
    model.resize_token_embeddings(VOCAB + 9, mean_resizing=False)
    assert_fused_like_stock(model)


def test_a_tuple_holds_none_for_the_logits():
    loss, logits, *_ = flce.patch(make_model())(**make_inputs(), return_dict=False)
    assert loss.requires_grad
    assert logits is None


def test_a_model_without_a_head_is_refused():
    with pytest.raises(TypeError, match="with an LM head, got LlamaModel"):
        flce.patch(make_model().model)


def test_backward_twice_and_under_anomaly_detection():
    model = flce.patch(make_model())
    loss = model(**make_inputs()).loss
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        (first,) = torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True)
    assert_near(torch.autograd.grad(loss, model.lm_head.weight)[0], first, 1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("head", ["plain", "capped", "lora"])
def test_torch_compile_compiles_once_and_stays_compiled(head):
    torch._dynamo.reset()
    graphs, runs = [], []

    def counting(graph, _):
        graphs.append(graph)
        return lambda *args: runs.append(len(graph.graph.nodes)) or graph(*args)

    model = make_model("gemma2" if head == "capped" else "llama")
    model = with_lora(model, "q_proj", "lm_head") if head == "lora" else model
    compiled = torch.compile(flce.patch(model, return_stats=True), backend=counting)
    step(compiled, make_inputs())
    count, first_runs = len(graphs), list(runs)
    for _ in range(10):
        runs.clear()
        step(compiled, make_inputs())
    assert (len(graphs), runs) == (count, first_runs)
    assert max(runs) > 50, "the body is one graph"
    for tokens in range(10, 22):
        step(compiled, make_inputs(tokens=tokens))
        count = len(graphs) if tokens == 10 else count
    assert len(graphs) == count
    assert_fused_like_stock(compiled)


@pytest.mark.slow
def test_under_a_compiler_with_autograd():
    torch._dynamo.reset()
    assert_fused_like_stock(torch.compile(flce.patch(make_model()), backend="aot_eager"))


def test_calls_that_are_not_fused_still_compile_whole():
    torch._dynamo.reset()
    model, tokens = make_model().eval(), make_inputs()["input_ids"]
    expected = model(tokens).logits
    compiled = torch.compile(flce.patch(model), backend="eager", fullgraph=True)
    assert torch.equal(compiled(tokens, use_cache=False).logits, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("adapted", [False, True])
def test_on_the_fused_backend_and_in_a_cuda_graph(adapted):
    model = with_lora(make_model(), "q_proj", "lm_head", r=5) if adapted else make_model()
    model = flce.patch(model.to(DEVICE, torch.bfloat16))
    inputs = {name: value.to(DEVICE) for name, value in make_inputs().items()}
    inputs["attention_mask"] = torch.ones(2, 1, 9, 9, dtype=torch.bool, device=DEVICE).tril()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.autograd.grad(model(**inputs).loss, trained)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = torch.autograd.grad(model(**inputs).loss, trained)
    inputs["labels"][0] = -100
    graph.replay()
    assert all(map(torch.equal, replayed, torch.autograd.grad(model(**inputs).loss, trained)))
    with torch.profiler.profile() as profile:
        model(**inputs)
    is_fused = any("_logits_gemm" in event.name for event in profile.events())
    assert is_fused == describe(torch.device("cuda"), "auto").has_fused_kernels
    assert_fused_like_stock(model, inputs, bounds=(6e-3, 3e-2))


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
def test_the_heads_gradient_is_never_copied():
    model = make_model().to(DEVICE, torch.bfloat16)
    model.resize_token_embeddings(2**21, mean_resizing=False)
    model.model.requires_grad_(False)
    inputs = {name: value.to(DEVICE) for name, value in make_inputs().items()}
    loss = flce.patch(model)(**inputs).loss
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss.backward()
    assert before < 3.5 * model.lm_head.weight.nbytes + 2**27  # the embeddings, W and dW
    assert torch.cuda.max_memory_allocated() - before < model.lm_head.weight.nbytes / 2
