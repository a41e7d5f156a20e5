"""Lazy logits leave the forward of any module, and any loss code takes its loss from them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.utils import convert_outputs_to_fp32
from harness import assert_near
from manual import run_examples
from patched import NoLogits, assert_fused_like_stock
from tiny_models import SMALL, VOCAB, make_inputs, make_model
from torch.utils.checkpoint import checkpoint

import flce


class Plain(torch.nn.Module):
    """A language model that owes nothing to transformers."""

    def __init__(self, finish=None):
        super().__init__()
        self.embedding, self.body = torch.nn.Embedding(VOCAB, 16), torch.nn.Linear(16, 16)
        self.out, self.finish = torch.nn.Linear(16, VOCAB), finish

    def forward(self, ids, targets=None):
        hidden = self.body(self.embedding(ids)).tanh()
        return self.out(hidden) if self.finish is None else self.finish(self, hidden, targets)


def mean(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels)


def outside(model, ids, labels):
    return mean(model(ids), labels)


def assert_like_stock(model, loss=outside, bound=1e-5, head="out", **options):
    results, (ids, labels) = [], make_inputs().values()
    for each in (flce.patch(copy.deepcopy(model), head=head, **{"strict": True, **options}), model):
        value = loss(each, ids, labels)
        value.backward()
        grads = [x.grad.flatten() for x in each.parameters() if x.grad is not None]
        results.append([value.detach().float(), torch.cat(grads)])
    for pair in zip(*results, strict=True):
        assert_near(*pair, bound)


def test_a_loss_outside_makes_no_logits():
    assert_like_stock(Plain())
    with NoLogits(18):
        outside(flce.patch(Plain(), head="out", chunk_size=8), *make_inputs().values()).backward()


def test_the_head_may_be_given_as_a_module_and_survives_copies():
    model = Plain()
    flce.patch(model, head=model.out)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert "LazyLogits" in str(each(make_inputs()["input_ids"]))


def test_evaluation_and_calls_without_gradients_give_real_logits():
    model, ids = flce.patch(Plain(), head="out", strict=True), make_inputs()["input_ids"]
    with torch.no_grad():
        assert type(model(ids)) is torch.Tensor
    assert type(model.eval()(ids)) is type(flce.unpatch(model).train()(ids)) is torch.Tensor


@pytest.mark.parametrize(
    ("head", "error"), [(None, TypeError), ("head", ValueError), (torch.nn.ReLU(), ValueError)]
)
def test_without_its_head_the_linear_layers_are_listed(head, error):
    with pytest.raises(error, match=r"'out' \(97\), 'body' \(16\)"):
        flce.patch(Plain(), head=head)


def test_a_model_on_the_meta_device():
    model = flce.patch(Plain().to("meta"), head="out", strict=True)
    outside(model, *[x.to("meta") for x in make_inputs().values()]).backward()
    assert model.out.weight.grad.shape == (VOCAB, 16)


def test_a_loss_inside_beside_the_logits():
    def loss(model, ids, labels):
        logits, value = model(ids, labels)
        return value + (logits.argmax(-1) == labels).sum()

    assert_like_stock(Plain(lambda m, x, y: (z := m.out(x), mean(z, y))), loss)


def test_a_model_that_passes_its_head_by():
    model = Plain(lambda m, x, _: F.linear(x, m.out.weight))
    with pytest.warns(UserWarning, match="without calling its LM head; flce.lazy_logits"):
        assert_like_stock(model, strict=False)


def test_a_tied_embedding():
    model, (ids, labels), gradients = Plain(), make_inputs().values(), []
    for linear in (flce.lazy_logits, F.linear):
        model.finish = lambda m, x, _, linear=linear: linear(x, m.embedding.weight)
        gradients += torch.autograd.grad(outside(model, ids, labels), model.embedding.weight)
    assert_near(*gradients, 1e-5)


def test_an_option_that_a_loss_inside_would_drop_raises():
    model = flce.patch(Plain(lambda m, x, _: m.out(x).logsumexp(-1).mean()), head="out", z_loss=0.1)
    with pytest.raises(flce.FusionError, match="would leave out flce's z_loss"):
        model(make_inputs()["input_ids"])


def test_accelerates_conversion_to_float32():
    def loss(model, ids, labels):
        logits = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model))(ids)
        assert logits.dtype == torch.float32
        return mean(logits, labels)

    assert_like_stock(Plain(), loss, 1e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(reentrant):
    def loss(model, ids, labels):
        start = torch.zeros((), requires_grad=True)
        return mean(checkpoint(lambda _: model(ids), start, use_reentrant=reentrant), labels)

    assert_like_stock(Plain(), loss)


def test_checkpoints_around_the_head_and_the_loss():
    def finish(model, hidden, labels):
        def piece(hidden, labels):
            return mean(model.out(hidden), labels).square()

        pairs = zip(hidden.split(3, 1), labels.clamp(min=0).split(3, 1), strict=True)
        return sum(checkpoint(piece, *pair, use_reentrant=False) for pair in pairs)

    assert_like_stock(Plain(finish), lambda model, ids, labels: model(ids, labels))


def test_a_reentrant_checkpoint_around_the_head_gives_real_logits():
    model = Plain(lambda m, x, _: checkpoint(m.out, x, use_reentrant=True))
    with pytest.warns(UserWarning, match="the backward of CheckpointFunction"):
        assert_like_stock(model, strict=False)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("compiled", ["model", "step"])
@pytest.mark.parametrize("kind", ["plain", "gemma2"])
def test_torch_compile_compiles_once(kind, compiled):
    torch._dynamo.reset()
    graphs = []
    compile = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    stock = Plain() if kind == "plain" else make_model(kind)
    model = flce.patch(copy.deepcopy(stock), head="out" if kind == "plain" else None, strict=True)

    def loss(model, ids, labels):
        output = model(ids)
        return mean(output if kind == "plain" else output.logits, labels)

    run, model = (loss, compile(model)) if compiled == "model" else (compile(loss), model)
    counts = []
    for seed in range(12):
        inputs = make_inputs(seed).values()
        ours = torch.autograd.grad(run(model, *inputs), list(model.parameters()))
        counts.append(len(graphs))
    assert counts == counts[:1] * 12 != [0] * 12
    theirs = torch.autograd.grad(loss(stock, *inputs), list(stock.parameters()))
    assert_near(*(torch.cat([x.flatten() for x in each]) for each in (ours, theirs)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(("head_chunk", "loss_chunk"), [(0, 0), (0, 4), (2, 0), (2, 4)])
def test_litgpt(softcap, head_chunk, loss_chunk):
    litgpt = pytest.importorskip("litgpt")
    config = litgpt.Config(
        block_size=16, vocab_size=VOCAB, padding_multiple=8, n_layer=1, n_head=2, n_embd=32,
        final_logit_softcapping=softcap,
    )  # fmt: skip

    def loss(model, ids, labels):
        logits = model(ids, lm_head_chunk_size=head_chunk)
        if head_chunk:  # as its fine-tuning scripts shift the logits
            logits[-1] = logits[-1][..., :-1, :]
        logits = logits if head_chunk else logits[..., :-1, :]
        return litgpt.utils.chunked_cross_entropy(logits, labels[..., 1:], loss_chunk)

    assert_like_stock(litgpt.GPT(config), loss, head="lm_head")


def test_chameleon_which_masks_its_image_tokens():
    vocabulary = {"<image>": 96, "IMGIMGAZ": 90, "IMGIMGBZ": 91}
    images = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}
    config = transformers.ChameleonConfig(**SMALL, vocabulary_map=vocabulary, vq_config=images)
    model, inputs = transformers.ChameleonForConditionalGeneration(config).train(), make_inputs()
    assert model.model.vocabulary_mapping.image_tokens == [90, 91]
    inputs = {name: ids.clamp(max=89) for name, ids in inputs.items()}
    assert_fused_like_stock(flce.patch(model, strict=True), inputs)


def test_bamba_with_its_z_loss():
    mamba = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4, "use_cache": False}
    config = transformers.BambaConfig(**SMALL, **mamba, z_loss_coefficient=0.1)
    assert_fused_like_stock(flce.patch(transformers.BambaForCausalLM(config).train(), strict=True))


def test_the_manuals_examples():
    model, (ids, labels) = Plain(), make_inputs().values()
    model.lm_head, hidden = model.out, torch.randn(2, 9, 16)
    expected = outside(model, ids, labels)
    names = run_examples(
        "docs/lazy-logits.md", flce=flce, F=F, model=model, ids=ids, labels=labels, hidden=hidden,
        embedding=model.embedding,
    )  # fmt: skip
    assert_near(names["loss"].detach(), expected.detach(), 1e-5)
    assert "LazyLogits" in str(names["logits"])
