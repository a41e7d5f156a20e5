"""Train one small model with eager PyTorch's loss, with flce's, and with flce's in FP8.

It prints each one's validation loss for several seeds, and the error of the gradient's rows for
rare classes. The text is the source of Python's standard library. It needs a Hopper GPU.
"""

import argparse
import functools
import statistics
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from train_language_model import LanguageModel, LossFunction, eager_loss, tokenize, train

import flce

VOCAB, HIDDEN, LAYERS, CONTEXT, BATCH = 32000, 2048, 1, 128, 32
VALIDATION_BATCHES = 32
LOSSES: dict[str, LossFunction] = {
    "eager": eager_loss,
    "flce": flce.linear_cross_entropy,
    "fp8": functools.partial(flce.linear_cross_entropy, grad_precision="fp8"),
}


def read_rows() -> Tensor:
    """Return the text in shuffled rows. Ids go by frequency, and the last stands for all others."""
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    files = [path for path in files if path.parent.name not in ("test", "site-packages")]
    tokens, _ = tokenize("\n".join(path.read_text("utf-8") for path in files))
    ranks = tokens.bincount().argsort(descending=True, stable=True).argsort()
    rows = ranks[tokens].clamp_max(VOCAB - 1).unfold(0, CONTEXT + 1, CONTEXT + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].cuda()


@torch.no_grad()
def head_inputs(model: LanguageModel, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast("cuda", torch.bfloat16):
        hidden = model(rows[:, :-1])
    return hidden.bfloat16(), model.embedding.bfloat16(), rows[:, 1:]


def validation_loss(model: LanguageModel, rows: Tensor) -> float:
    losses = [flce.linear_cross_entropy(*head_inputs(model, x)) for x in rows.split(BATCH)]
    return float(torch.stack(losses).mean())


def rare_row_errors(model: LanguageModel, rows: Tensor, loss_function: LossFunction) -> Tensor:
    """Return the relative error of each row of dW in the rarer half that is no token's target."""
    hidden, head, target = head_inputs(model, rows)
    wide = head.double().requires_grad_()
    logits = F.linear(hidden.double(), wide).flatten(0, 1)
    (exact,) = torch.autograd.grad(F.cross_entropy(logits, target.flatten()), wide)
    (ours,) = torch.autograd.grad(loss_function(hidden, head.requires_grad_(), target), head)
    is_rare = torch.arange(VOCAB, device="cuda") >= VOCAB // 2
    is_rare[target.flatten()] = False
    return ((ours - exact).norm(dim=1) / exact.norm(dim=1))[is_rare]


def check_that_fp8_runs(model: LanguageModel, rows: Tensor) -> None:
    with torch.autocast("cuda", torch.bfloat16):
        call = (model(rows[:, :-1]), model.embedding, rows[:, 1:])
        reason = flce.explain(*call, grad_precision="fp8").reason
    if "run in FP8" not in reason:
        raise SystemExit(f"this run would show nothing: {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a Hopper GPU")

    rows = read_rows()
    validation, training = rows.tensor_split([VALIDATION_BATCHES * BATCH])
    print(f"{training.numel()} tokens to train on, {validation.numel()} to validate on")
    for name, loss_function in LOSSES.items():
        losses = []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            with torch.device("cuda"):
                model = LanguageModel(VOCAB, HIDDEN, LAYERS, CONTEXT)
                batches = training[torch.randint(len(training), (arguments.steps, BATCH))]
            if name == "fp8":
                check_that_fp8_runs(model, batches[0])
            train(model, batches, loss_function)
            losses.append(validation_loss(model, validation))
        errors = rare_row_errors(model, validation[:BATCH], loss_function)
        print(
            f"{name:6} validation {statistics.mean(losses):.4f}"
            f" ({', '.join(f'{loss:.4f}' for loss in losses)});"
            f" rare rows: median {errors.median():.2%}, worst {errors.max():.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
