"""Pretrain a small model with exact and with sampled gradients, in pairs that share a seed.

The text is the Python source of every installed package, with a tokenizer trained on it. Whole
files are held out. An H100 takes about a minute a run. It needs the tokenizers package.
"""

import argparse
import random
import sysconfig
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from curves import Curves
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn

import flce

VOCAB, HIDDEN, LAYERS, HEADS, CONTEXT, BATCH = 49152, 512, 4, 8, 512, 32
LEARNING_RATE, VALIDATIONS, VALIDATION_ROWS = 1.5e-3, 10, 1024
LARGEST_FILE = 300_000  # bytes; larger ones are mostly generated tables
TOKENIZER_FILES, FILES_AT_ONCE = 1500, 1000  # the first files at once are held out


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN, False), nn.Linear(HIDDEN, HIDDEN, False)
        self.up = nn.Linear(HIDDEN, 4 * HIDDEN, False)
        self.down = nn.Linear(4 * HIDDEN, HIDDEN, False)

    def forward(self, states: Tensor) -> Tensor:
        qkv = self.qkv(F.rms_norm(states, (HIDDEN,))).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.out(mixed.transpose(1, 2).flatten(2))
        return states + self.down(F.gelu(self.up(F.rms_norm(states, (HIDDEN,)))))


class LanguageModel(nn.Module):
    """Its head is not tied, so a rare class's row has no gradient but the loss's."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions, self.head = (
            nn.Parameter(0.02 * torch.randn(rows, HIDDEN)) for rows in (VOCAB, CONTEXT, VOCAB)
        )
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))

    def forward(self, rows: Tensor, **options: Any) -> Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16, enabled=rows.is_cuda):
            states = self.blocks(F.embedding(rows[:, :-1], self.embedding) + self.positions)
            hidden = F.rms_norm(states, (HIDDEN,))
            return flce.linear_cross_entropy(hidden, self.head, rows[:, 1:], **options)


def read_rows(folder: Path, tokens: int) -> tuple[Tensor, Tensor]:
    """Return rows to train on, at most a little over `tokens` in all, and rows to validate on."""
    paths = [path for path in sorted(folder.rglob("*.py")) if path.stat().st_size < LARGEST_FILE]
    texts = list(dict.fromkeys(path.read_text("utf-8", "replace") for path in paths))
    random.Random(0).shuffle(texts)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[-TOKENIZER_FILES:], VOCAB, show_progress=False)
    parts: list[Tensor] = []
    for start in range(0, len(texts), FILES_AT_ONCE):
        if sum(map(len, parts[1:])) * CONTEXT > tokens:
            break
        encodings = tokenizer.encode_batch(texts[start : start + FILES_AT_ONCE])
        ids = torch.cat([torch.tensor(each.ids, dtype=torch.int64) for each in encodings])
        parts.append(ids.unfold(0, CONTEXT + 1, CONTEXT))
    every = max(1, len(parts[0]) // VALIDATION_ROWS)
    return torch.cat(parts[1:]), parts[0][::every][:VALIDATION_ROWS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=sysconfig.get_path("purelib"))
    parser.add_argument("--tokens", type=int, default=10**8, help="of a run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--samples", type=int, nargs="+", default=[128])
    parser.add_argument("--csv", type=Path, help="a file for the curves")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, validation = (x.to(device) for x in read_rows(arguments.folder, arguments.tokens))
    curves = Curves(training, validation, VOCAB, arguments.csv)
    between = -(-arguments.tokens // (VALIDATIONS * BATCH * CONTEXT))  # steps
    for seed, samples, options in curves.pairs(arguments.seeds, arguments.samples):
        with torch.device(device):
            model = LanguageModel()
        if device == "cuda":
            for block in model.blocks:
                block.compile()
        optimizer = torch.optim.AdamW(
            model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, LEARNING_RATE, VALIDATIONS * between, pct_start=0.05, cycle_momentum=False
        )
        for step, rows in enumerate(curves.batches(VALIDATIONS * between, BATCH), 1):
            model(rows, **options).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % between == 0:
                with torch.no_grad():
                    losses = [model(x, reduction="none") for x in validation.split(BATCH)]
                curves.add(samples, seed, step * BATCH * CONTEXT, torch.cat(losses))


if __name__ == "__main__":
    main()
