"""Train one small language model twice, with eager PyTorch's loss and with flce's, and compare.

The text is the Python language reference that ships with Python, or any file you name. The script
fails if the two loss curves diverge.
"""

import argparse
import copy
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flce

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
LARGEST_GAP = 0.01  # between the curves, as a fraction of the loss


class LanguageModel(nn.Module):
    """A causal transformer that returns hidden states. Its embedding is also its head."""

    def __init__(self, vocab: int, hidden: int, layers: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(vocab, hidden))
        self.positions = nn.Parameter(0.02 * torch.randn(context, hidden))
        heads = max(4, hidden // 128)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                hidden, heads, 4 * hidden, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        states = F.embedding(tokens, self.embedding) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for layer in self.layers:
            states = layer(states, mask, is_causal=True)
        return self.norm(states)


def eager_loss(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, head).flatten(0, 1).float(), target.flatten())


def tokenize(text: str) -> tuple[Tensor, int]:
    """Return the text as ids of words and punctuation marks, and the number of distinct ids."""
    ids: dict[str, int] = {}
    tokens = [ids.setdefault(word, len(ids)) for word in re.findall(r"\w+|[^\w\s]+", text)]
    return torch.tensor(tokens), len(ids)


def train(model: LanguageModel, batches: Tensor, loss_function: LossFunction) -> Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    losses = []
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = loss_function(model(batch[:, :-1]), model.embedding, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warm_up.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    hidden, layers, context, batch_size = (256, 4, 128, 64) if on_gpu else (64, 1, 32, 8)
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokens, vocab = tokenize(text)
    if len(tokens) <= context:
        parser.error(f"the text needs more than {context} words, got {len(tokens)}")

    torch.manual_seed(0)
    starts = torch.randint(len(tokens) - context, (arguments.steps, batch_size, 1))
    batches = tokens[starts + torch.arange(context + 1)].to(device)
    model = LanguageModel(vocab, hidden, layers, context).to(device)
    eager = train(copy.deepcopy(model), batches, eager_loss)
    fused = train(model, batches, flce.linear_cross_entropy)

    print(f"{len(tokens)} tokens, {vocab} distinct, on {device}\n step   eager    flce")
    for step in sorted({*range(0, len(eager), max(1, len(eager) // 10)), len(eager) - 1}):
        print(f"{step:5} {eager[step]:7.4f} {fused[step]:7.4f}")
    gap = float(((fused - eager).abs() / eager).max())
    print(f"largest gap between the curves: {gap:.3%}")
    if not gap <= LARGEST_GAP:
        raise SystemExit(f"the curves differ by more than {LARGEST_GAP:.0%}")


if __name__ == "__main__":
    main()
