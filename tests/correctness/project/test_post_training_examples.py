"""Each objective in examples/ against its formula over whole logits."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_near, make_batch

EXAMPLES = Path(__file__).parents[3] / "examples"


def token_logprobs(log_p, labels):
    return log_p.gather(-1, labels.clamp_min(0)[..., None])[..., 0] * (labels != -100)


def clipped_gain(ratio, advantages, clip):
    return torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def grpo(log_p, labels, advantages, old, reference):
    logprobs, entropy = token_logprobs(log_p, labels), -(log_p.exp() * log_p).sum(-1)
    kl = (reference - logprobs).exp() - (reference - logprobs) - 1
    gain = clipped_gain((logprobs - old).exp(), advantages[:, None], 0.2)
    return (-gain + 0.04 * kl - 0.01 * entropy)[labels != -100].mean()


def gspo(log_p, labels, advantages, old):
    steps = token_logprobs(log_p, labels) - old
    means = [row[own != -100].mean() for row, own in zip(steps, labels, strict=True)]
    return -clipped_gain(torch.stack(means).exp(), advantages, 4e-4).mean()


def dpo(log_p, labels, reference):
    rewards = 0.1 * (token_logprobs(log_p, labels).sum(-1) - reference)
    return F.softplus(rewards[:, 1] - rewards[:, 0]).mean()


def top_k(log_p, ids, teacher):
    counted = ids[..., 0] != -100
    student = log_p[counted].gather(1, ids[counted])
    return F.kl_div(student, teacher[counted].softmax(1), reduction="batchmean")


@pytest.mark.parametrize("formula", [grpo, gspo, dpo, top_k])
def test_an_example_has_its_formulas_loss_and_gradients(formula):
    batch = make_batch(torch.float32, (8, 2, 40) if formula is dpo else (8, 80))
    input, head, _ = exact = batch.leaves(torch.float64)
    log_p, labels = (input @ head.T).log_softmax(-1), batch.target

    def near(values):
        return (values.detach() + 0.3 * torch.randn_like(values)).float()

    own, advantages = token_logprobs(log_p, labels), torch.randn(8, device=DEVICE)
    teacher, ids = near(log_p).topk(6)
    arguments = {
        grpo: (labels, advantages, near(own), near(own)),
        gspo: (labels, advantages, near(own)),
        dpo: (labels, near(own).sum(-1)),
        top_k: (ids.masked_fill(labels[..., None] == -100, -100), teacher),
    }[formula]
    name = "top_k_distillation" if formula is top_k else formula.__name__
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))[f"{formula.__name__}_loss"]
    leaves = batch.leaves()[:2]
    loss = example(*leaves, *arguments)
    loss, expected = loss if formula is top_k else loss[0], formula(log_p, *arguments)
    assert_near(loss.detach(), expected.detach(), 1e-5)
    pairs = zip(*map(torch.autograd.grad, (loss, expected), (leaves, exact[:2])), strict=True)
    for pair in pairs:
        assert_near(*pair, 1e-5)


def test_a_student_distils_from_what_the_teacher_has_stored():
    example = runpy.run_path(str(EXAMPLES / "top_k_distillation.py"))
    student, teacher = (make_batch(torch.float32, (4, 9), hidden) for hidden in (16, 32))
    stored = example["teacher_targets"](teacher.input, teacher.head, student.target, 6)
    logprobs, ids = (teacher.input @ teacher.head.T).log_softmax(-1).topk(6)
    ids = ids.masked_fill(student.target[..., None] == -100, -100)
    expected = top_k((student.input @ student.head.T).log_softmax(-1), ids, logprobs)
    assert_near(example["top_k_loss"](student.input, student.head, *stored), expected, 1e-5)


def test_the_samplers_logprobs_are_those_of_transformers():
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    batch = make_batch(torch.float32, 60)
    exact, leaves = batch.leaves(torch.float64)[:2], batch.leaves()[:2]
    logits = exact[0] @ exact[1].T / 0.7
    tokens = logits.softmax(-1).multinomial(1)
    cut = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(20)(None, logits))
    expected = cut.log_softmax(-1).gather(1, tokens)[:, 0]
    example = runpy.run_path(str(EXAMPLES / "sampler_logprobs.py"))["sampler_logprobs"]
    logprobs, possible = example(*leaves, tokens[:, 0], 20, 0.8, 0.7)
    assert torch.equal(possible, expected.isfinite())
    assert not possible.all()
    losses = logprobs.sum(), expected[possible].sum()
    assert_near(*(x.detach() for x in losses), 1e-5)
    for pair in zip(*map(torch.autograd.grad, losses, (leaves, exact)), strict=True):
        assert_near(*pair, 1e-5)
