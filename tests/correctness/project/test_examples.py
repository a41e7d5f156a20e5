import asyncio
import csv
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEVICE, FUSED, on_routes

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
def test_training_with_flce_follows_eagers_loss_curve(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train", "--steps", "300" if DEVICE == "cuda" else "120"])
    runpy.run_path(str(EXAMPLES / "train_language_model.py"), run_name="__main__")
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    (_, first), (eager, last) = ([float(loss) for loss in row] for row in (rows[0], rows[-1]))
    assert last < 0.9 * first
    assert abs(last - eager) < 0.01 * eager


@pytest.mark.gpu
@on_routes(FUSED)
def test_training_in_fp8_reaches_eagers_loss(route, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train", "--steps", "40", "--seeds", "1"])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "train_in_fp8.py"), run_name="__main__")
    eager, _, narrow = map(float, re.findall(r"validation ([\d.]+)", capsys.readouterr().out))
    assert narrow < 0.8 * math.log(32000)
    assert abs(narrow - eager) < 0.01 * eager


@pytest.mark.slow
def test_pretraining_with_sampled_gradients_follows_the_exact_curve(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES / "sampled")
    import curves
    import pretrain

    sizes = dict(VOCAB=1000, HIDDEN=32, LAYERS=1, CONTEXT=32, BATCH=8, VALIDATION_ROWS=64)
    for name, value in {
        **sizes,
        "LEARNING_RATE": 1e-2,
        "FILES_AT_ONCE": 8,
        "VALIDATIONS": 3,
    }.items():
        monkeypatch.setattr(pretrain, name, value)
    table, text = tmp_path / "curves.csv", Path(asyncio.__file__).parent
    options = ["--folder", str(text), "--tokens", "30000", "--seeds", "1", "--csv", str(table)]
    monkeypatch.setattr(sys, "argv", ["pretrain", *options])
    pretrain.main()
    last = {
        x["gradients"]: float(x["loss"]) for x in csv.DictReader(table.read_text().splitlines())
    }
    assert last["exact"] < 0.85 * math.log(1000)
    assert last["128 samples"] == pytest.approx(last["exact"], rel=0.02)
    curves.plot(table, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").stat().st_size


@pytest.mark.slow
def test_the_vocabulary_parallel_example_follows_one_process():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--standalone", "--local-addr", "127.0.0.1"]
    printed = subprocess.check_output(
        [*launch, *loopback, EXAMPLES / "vocab_parallel.py"],
        env={**os.environ, "PYTHONPATH": str(EXAMPLES.parent), "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=240,
    )
    rows = re.findall(r"sharded ([\d.]+), one process ([\d.]+)", printed)
    sharded, alone = ([float(loss) for loss in column] for column in zip(*rows, strict=True))
    assert sharded == pytest.approx(alone, rel=1e-5)
    assert sharded[-1] < 0.9 * sharded[0]
