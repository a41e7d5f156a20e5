import re
import runpy
import sys
from pathlib import Path

from harness import DEVICE

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_training_with_flce_follows_eagers_loss_curve(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train", "--steps", "300" if DEVICE == "cuda" else "120"])
    runpy.run_path(str(EXAMPLES / "train_language_model.py"), run_name="__main__")
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    (_, first), (eager, last) = ([float(loss) for loss in row] for row in (rows[0], rows[-1]))
    assert last < 0.9 * first
    assert abs(last - eager) < 0.01 * eager
