"""Recordings of one step, to open in Perfetto or at pytorch.org/memory_viz."""

from pathlib import Path

import torch

from flce import _compat
from flce.bench.files import writing
from flce.bench.measure import Step


def write_chrome_trace(step: Step, path: Path) -> None:
    with writing(path) as target:
        with torch.profiler.profile(record_shapes=True) as profile:
            step()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        profile.export_chrome_trace(str(target))


def write_memory_snapshot(step: Step, path: Path) -> None:
    with writing(path) as target, _compat.memory_snapshot(str(target)):
        step()
