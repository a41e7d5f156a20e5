"""TRL's trainers from end to end, with the hook and without."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from harness import assert_near

import flce
from flce.integrations.trl import patch_trl

ROWS = torch.randint(3, 97, (8, 9), generator=torch.Generator().manual_seed(0)).tolist()
TEXT = [
    [" ".join(map(str, part)) for part in (r[: 2 + at % 3], r[4:], r[:5])]
    for at, r in enumerate(ROWS)
]
PROMPTS = [{"prompt": prompt} for prompt, *_ in TEXT]
COMPLETIONS = [{"prompt": prompt, "completion": f" {good}"} for prompt, good, _ in TEXT]
PAIRS = [{"prompt": p, "chosen": f" {good}", "rejected": f" {bad}"} for p, good, bad in TEXT]
VOTES = [{**row, "label": at % 3 > 0} for at, row in enumerate(COMPLETIONS)]
DATA = {"SFT": COMPLETIONS, "DPO": PAIRS, "ORPO": PAIRS, "CPO": PAIRS, "KTO": VOTES}
DATA["SDFT"] = DATA["SDPO"] = [{**row, "privileged_context": "7 8"} for row in PROMPTS]
DATA["IWOPD"] = [
    {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": good}]}
    for prompt, good, _ in TEXT
]
EXPERIMENTAL = {name: name.lower() for name in ("ORPO", "CPO", "SDFT", "SDPO")}
EXPERIMENTAL |= {"OnlineDPO": "online_dpo", "IWOPD": "iw_opd"}
SAMPLING = {"max_completion_length": 4, "temperature": 0.8}


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def make_trainer(name, folder, architecture="llama", **settings):
    import datasets
    import tokenizers
    import transformers
    from tiny_models import VOCAB, make_model

    words = {str(word): word for word in range(3, VOCAB)} | {"<pad>": 0, "<s>": 1, "</s>": 2}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    torch.manual_seed(0)
    model, other = make_model(architecture), make_model(architecture)
    other.config.name_or_path = str(folder)  # IWOPDTrainer loads its teacher's tokenizer
    tokenizer.save_pretrained(folder)
    given = {
        "DPO": {"ref_model": other},
        "KTO": {"ref_model": other},
        "GRPO": {"reward_funcs": reward},
        "RLOO": {"reward_funcs": reward},
        "OnlineDPO": {"ref_model": other, "reward_funcs": reward},
        "SDPO": {"reward_funcs": reward},
        "Distillation": {"teacher_model": other},
        "IWOPD": {"teacher_model": other},
    }
    place = f"trl.experimental.{EXPERIMENTAL[name]}" if name in EXPERIMENTAL else "trl"
    package = pytest.importorskip(place)  # TRL 1.21 has no OnlineDPOTrainer
    # SGD, because Adam would blow the rounding of a gradient near 0 up into a whole step.
    arguments = getattr(package, f"{name}Config")(
        str(folder), per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2,
        optim="sgd", learning_rate=0.1, logging_steps=1, save_strategy="no", report_to=[],
        disable_tqdm=True, **{"bf16": False, "use_cpu": True, **settings},
    )  # fmt: skip
    data = datasets.Dataset.from_list(DATA.get(name, PROMPTS))
    return getattr(package, f"{name}Trainer")(
        model=model, args=arguments, train_dataset=data, eval_dataset=data,
        processing_class=tokenizer, **given.get(name, {}),
    )  # fmt: skip


def train(trainer, evaluate=True):
    """Return all that it logs but times, and how far each parameter has moved."""
    before = [parameter.detach().clone() for parameter in trainer.model.parameters()]
    trainer.train()
    if evaluate:
        trainer.evaluate()
    logged = {
        (at, name): value
        for at, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if "time" not in name and "second" not in name
    }
    moves = [
        new.detach() - old for new, old in zip(trainer.model.parameters(), before, strict=True)
    ]
    return logged, torch.cat([move.flatten() for move in moves])


def without_trls_own_losses():
    import trl.kernels.chunked_divergence as divergence
    import trl.kernels.chunked_logprob as logprob

    stack = contextlib.ExitStack()
    for function in (logprob.ChunkedLogProbFunction, divergence.ChunkedDivergenceFunction):
        stack.enter_context(mock.patch.object(function, "apply", side_effect=AssertionError))
    return stack


@pytest.mark.quick_cases(3)
@pytest.mark.filterwarnings("error:patch_trl", "error:.*gradients a second time")
@pytest.mark.parametrize(
    ("name", "architecture", "settings"),
    [
        ("SFT", "gemma2", {}),
        ("SFT", "phi", {"loss_type": "dft"}),
        ("DPO", "gemma2", {}),
        ("DPO", "phi", {"use_weighting": True}),
        ("KTO", "granite", {}),
        ("GRPO", "llama", {**SAMPLING, "num_generations": 2}),
        ("GRPO", "qwen3", {**SAMPLING, "num_generations": 2, "entropy_coef": 0.1}),
        ("RLOO", "cohere", {**SAMPLING, "num_generations": 2, "beta": 0.0}),
        ("Distillation", "gemma2", {**SAMPLING, "beta": 0.5}),
    ],
)
def test_it_logs_and_learns_the_same(trl_utils, tmp_path, name, architecture, settings):
    logged, moves = train(make_trainer(name, tmp_path, architecture, **settings))
    patch_trl()
    with without_trls_own_losses():
        ours = train(make_trainer(name, tmp_path, architecture, **settings))
    assert moves.any()
    assert ours[0] == pytest.approx(logged, rel=1e-4, abs=1e-6, nan_ok=True)
    assert_near(ours[1], moves, 1e-4)


@pytest.mark.filterwarnings("error:patch_trl", "error:.*gradients a second time")
def test_a_logit_scale_of_zero_logs_the_same_and_learns_nothing(trl_utils, tmp_path):
    with mock.patch.dict("tiny_models.ARCHITECTURES", cohere={"logit_scale": 0.0}):
        logged, _ = train(make_trainer("SFT", tmp_path, "cohere"))
        patch_trl()
        with without_trls_own_losses():
            ours, moves = train(make_trainer("SFT", tmp_path, "cohere"))
    assert ours == pytest.approx(logged, rel=1e-4, abs=1e-6)
    assert not moves.any()


SELF_DISTILLATION = {
    **SAMPLING, "num_generations": 2, "distillation_mode": "sampled_token",
    "distillation_alpha": 1.0, "distillation_topk": None, "teacher_model_kind": "live",
}  # fmt: skip
LAZY = [
    ("ORPO", "llama", {}),
    ("CPO", "gemma2", {}),
    ("OnlineDPO", "phi", {"max_new_tokens": 4, "max_length": 16}),
    ("SDFT", "llama", SELF_DISTILLATION),
    ("SDPO", "granite", {**SELF_DISTILLATION, "distillation_weight": 0.5}),
    ("IWOPD", "llama", {**SAMPLING, "distillation_objective": "iw_opd", "max_length": 16}),
    ("SFT", "llama", {"label_smoothing_factor": 0.1}),
]


def assert_lazy_like_stock(folder, name, architecture, settings, bound=1e-4):
    logged, moves = train(make_trainer(name, folder, architecture, **settings), evaluate=False)
    patch_trl()
    trainer = make_trainer(name, folder, architecture, **settings)
    flce.patch(trainer.model, strict=True)
    ours = train(trainer, evaluate=False)
    assert moves.any()
    assert ours[0] == pytest.approx(logged, rel=bound, abs=bound / 10, nan_ok=True)
    assert_near(ours[1], moves, bound)


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("error:patch_trl", "error:flce")
@pytest.mark.parametrize(("name", "architecture", "settings"), LAZY)
def test_a_trainer_that_takes_logits_gets_lazy_ones(
    trl_utils, tmp_path, name, architecture, settings
):
    assert_lazy_like_stock(tmp_path, name, architecture, settings)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:patch_trl", "error:flce")
@pytest.mark.parametrize(("name", "architecture", "settings"), LAZY)
def test_lazy_logits_stay_out_of_trls_kernel_on_a_gpu(
    trl_utils, tmp_path, name, architecture, settings
):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)  # other tests have chosen the CPU
    try:
        assert_lazy_like_stock(tmp_path, name, architecture, {**settings, "use_cpu": False}, 1e-3)
    finally:
        AcceleratorState._reset_state(True)


@pytest.mark.parametrize("name", ["SFT", "DPO", "Distillation"])
def test_the_hooks_options_reach_the_loss(trl_utils, tmp_path, name):
    patch_trl(max_scratch=1)
    with pytest.raises(ValueError, match="max_scratch=1 is too small"):
        make_trainer(name, tmp_path, **SAMPLING if name == "Distillation" else {}).train()


@pytest.mark.parametrize(
    ("name", "settings"), [("ORPO", {}), ("SFT", {"label_smoothing_factor": 0.1})]
)
def test_a_trainer_that_bypasses_the_hook_warns_once(trl_utils, tmp_path, name, settings):
    trainer = make_trainer(name, tmp_path, **settings)
    callbacks = list(trainer.callback_handler.callbacks)
    patch_trl()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert sum(f"does not serve this {name}Trainer" in str(x.message) for x in caught) == 1
    assert trainer.callback_handler.callbacks == callbacks


@pytest.mark.filterwarnings("error:.*gradients a second time")
@pytest.mark.parametrize("settings", [{}, {"loss_type": "dft"}, {"bf16": True}], ids=str)
def test_sft_makes_its_gradients_in_forward(trl_utils, tmp_path, settings):
    patch_trl()
    with (
        mock.patch.object(flce, "linear_objective", wraps=flce.linear_objective) as objective,
        mock.patch.object(flce, "linear_logprobs", side_effect=AssertionError),
    ):
        make_trainer("SFT", tmp_path, **settings).train()
    assert objective.call_count == 4


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "change",
    [
        lambda output: output.log_probs * torch.arange(output.log_probs.shape[1]),
        lambda output: output.log_probs + 0.5 * output.entropy,
        lambda output: output.entropy,
    ],
    ids=["reweighted", "entropy bonus", "entropy alone"],
)
def test_sft_with_another_loss_warns_and_learns_the_same(trl_utils, tmp_path, change):
    def moves():
        trainer = make_trainer("SFT", tmp_path, "phi")
        trainer.model.register_forward_hook(
            lambda _, __, output: setattr(output, "log_probs", change(output))
        )
        return train(trainer)[1]

    expected = moves()
    patch_trl()
    with pytest.warns(UserWarning, match="not the one that its loss_type names"):
        assert_near(moves(), expected, 1e-4)
