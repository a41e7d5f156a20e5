"""The heads that people train, and the comparison of a patched model with itself unpatched."""

import warnings

import peft
import torch
import transformers
from harness import assert_near
from tiny_models import VOCAB, make_inputs, make_model
from torch.utils._python_dispatch import TorchDispatchMode

import flce


def lazy_linear(hidden, weight, bias=None, **options):
    return flce.lazy_logits(hidden, weight, bias, **{"strict": True, **options})


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def with_its_own_forward(finish):
    """Return a Llama whose output is `finish(model, hidden, labels)`."""

    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            return finish(self, self.model(input_ids).last_hidden_state, labels)

    return Own(make_model().config).train()


def step(model, inputs):
    """Return the output, and all the gradients as one vector."""
    transformers.set_seed(1)  # for dropout, and for the masks of speech models
    output = model(**inputs)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(output[0], trained, materialize_grads=True)
    return output, torch.cat([gradient.flatten() for gradient in gradients])


class NoLogits(TorchDispatchMode):
    """Fails on a matrix product that has a value for each token and class."""

    def __init__(self, tokens):
        super().__init__()
        self.shape = (tokens, VOCAB)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_product = operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        assert not (is_product and result.shape == self.shape), "the logits were made"
        return result


def assert_fused_like_stock(model, inputs=None, bounds=(1e-5, 1e-4), **extra):
    inputs = {**(inputs or make_inputs()), **extra}
    output, gradients = step(model, inputs)
    stock_output, stock_gradients = step(flce.unpatch(model), inputs)
    assert output.logits is None
    assert stock_output.logits is not None
    assert_near(output.loss.detach(), stock_output.loss.detach(), bounds[0])
    assert_near(gradients, stock_gradients, bounds[1])


def with_lora(model, *targets, **options):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False, **options
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings")
        return peft.get_peft_model(model, config)


def _with_a_bias_after_the_head():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes}
    config = transformers.BartConfig(
        vocab_size=VOCAB, d_model=32, init_std=0.3, tie_word_embeddings=False, **sizes
    )
    model = transformers.BartForConditionalGeneration(config).train()
    model.final_logits_bias.normal_()
    return model


class _Squashed(torch.nn.Module):
    def forward(self, weight):
        return weight.tanh()


def _parametrized():
    model = make_model()
    torch.nn.utils.parametrize.register_parametrization(model.lm_head, "weight", _Squashed())
    return model


def _with_a_hook_on_the_input():
    model = make_model()
    model.lm_head.register_forward_pre_hook(lambda _, inputs: torch.dropout(inputs[0], 0.3, True))
    return model


class _Float32Head(torch.nn.Linear):
    def forward(self, hidden):
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.nn.functional.linear(hidden.float(), self.weight.float())


def _in_its_own_autocast_region():
    model = make_model()
    model.lm_head.__class__ = _Float32Head
    return model


HEADS = {
    "plain": make_model,
    "tied": lambda: make_model("qwen3"),
    "biased": lambda: make_model("phi"),
    "bias after": _with_a_bias_after_the_head,
    "frozen": lambda: with_lora(make_model(), "q_proj"),
    "lora": lambda: with_lora(make_model(), "q_proj", "lm_head", lora_dropout=0.2, r=5),
    "saved": lambda: with_lora(make_model(), "q_proj", modules_to_save=["embed_tokens", "lm_head"]),
    "tokens": lambda: with_lora(make_model("qwen3"), "q_proj", trainable_token_indices=[5, 6, 7]),
    "parametrized": _parametrized,
    "input hook": _with_a_hook_on_the_input,
    "own autocast": _in_its_own_autocast_region,
}
