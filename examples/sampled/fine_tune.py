"""Fine-tune a pretrained model with exact and with sampled gradients, in pairs that share a seed.

The text is the Python language reference that ships with Python. A CPU takes about half an hour.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from curves import Curves
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import flce

CONTEXT, BATCH, VALIDATION_ROWS, LEARNING_RATE = 64, 4, 64, 1e-4
VALIDATIONS = 4  # of a run


def read_rows(model_name: str) -> Tensor:
    """Some topics quote others, so each paragraph is taken once."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(model_name)("\n\n".join(paragraphs), verbose=False)
    rows = torch.tensor(tokens.input_ids).unfold(0, CONTEXT + 1, CONTEXT + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def head_inputs(model: Any, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hidden = model.base_model(rows[:, :-1]).last_hidden_state
    return hidden, model.get_output_embeddings().weight, rows[:, 1:]


@torch.no_grad()
def token_losses(model: Any, rows: Tensor) -> Tensor:
    return flce.linear_cross_entropy(*head_inputs(model, rows), reduction="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--samples", type=int, nargs="+", default=[128])
    parser.add_argument("--csv", type=Path, help="a file for the curves")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    validation, training = read_rows(arguments.model).to(device).tensor_split([VALIDATION_ROWS])
    # Evaluation mode turns dropout off. Its masks would differ within a pair.
    pretrained = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    curves = Curves(training, validation, pretrained.config.vocab_size, arguments.csv)
    curves.add(None, 0, 0, token_losses(pretrained.to(device), validation))
    for seed, samples, options in curves.pairs(arguments.seeds, arguments.samples):
        model = copy.deepcopy(pretrained)
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, LEARNING_RATE, arguments.steps, pct_start=0.1, cycle_momentum=False
        )
        for step, rows in enumerate(curves.batches(arguments.steps, BATCH), 1):
            flce.linear_cross_entropy(*head_inputs(model, rows), **options).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % max(1, arguments.steps // VALIDATIONS) == 0:
                curves.add(samples, seed, step * BATCH * CONTEXT, token_losses(model, validation))


if __name__ == "__main__":
    main()
