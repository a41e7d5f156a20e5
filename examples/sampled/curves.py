"""What the training scripts share: pairs of runs, and their validation losses.

Run it on a script's CSV file to draw the curves: `python curves.py curves.csv curves.png`.
"""

import csv
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

RARE_SHARE = 0.05  # of the training text: its least frequent classes are the rare ones


class Curves:
    """Prints each exact validation loss, overall and on rare targets, and writes it to a file."""

    def __init__(self, training: Tensor, validation: Tensor, vocab: int, path: Path | None) -> None:
        counts, order = training.flatten().bincount(minlength=vocab).sort(stable=True)
        rare_classes = order[counts.cumsum(0) <= RARE_SHARE * training.numel()]
        self.is_rare = torch.isin(validation[:, 1:], rare_classes)
        self.training, self.path, self.lines = training, path, list[str]()
        print(f"{training.numel()} tokens to train on, {validation.numel()} to validate on")
        self._write("gradients,seed,tokens,loss,rare_loss")

    def pairs(self, seeds: int, counts: list[int]) -> Iterator[tuple[int, int | None, Any]]:
        """Seed PyTorch for each run, and yield its seed, its samples and the loss's options."""
        for seed, samples in itertools.product(range(seeds), [None, *counts]):
            torch.manual_seed(seed)
            options = {"grad_precision": "sampled", "grad_samples": samples} if samples else {}
            yield seed, samples, options

    def batches(self, steps: int, size: int) -> Iterator[Tensor]:
        """The order is drawn at once, since sampled gradients use the generator too."""
        epochs = -(-steps * size // len(self.training))
        order = torch.cat([torch.randperm(len(self.training)) for _ in range(epochs)])
        return (self.training[x] for x in order.to(self.training.device).split(size)[:steps])

    def add(self, samples: int | None, seed: int, tokens: int, losses: Tensor) -> None:
        name = f"{samples} samples" if samples else "exact"
        self._write(f"{name},{seed},{tokens},{losses.mean():.4f},{losses[self.is_rare].mean():.4f}")

    def _write(self, line: str) -> None:
        print(line, flush=True)
        self.lines.append(f"{line}\n")
        if self.path:
            self.path.write_text("".join(self.lines))


def plot(source: Path, picture: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    runs: dict[str, dict[str, list[Any]]] = {}
    for row in csv.DictReader(source.read_text().splitlines()):
        if int(row["tokens"]):
            runs.setdefault(row["gradients"], {}).setdefault(row["seed"], []).append(row)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = {"loss": "Validation loss", "rare_loss": "On rare targets"}
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for color, (name, seeds) in enumerate(runs.items()):
            for seed, rows in seeds.items():
                points = [(int(row["tokens"]), float(row[column])) for row in rows]
                label = name if seed == "0" else None
                axes.plot(*zip(*points, strict=True), f"C{color}.-", linewidth=1, label=label)
        axes.set(title=title, xlabel="tokens trained on")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.axes[0].legend(title="one line a seed")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    plot(*map(Path, sys.argv[1:]))
