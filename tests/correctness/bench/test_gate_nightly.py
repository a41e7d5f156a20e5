"""The nightly script, with a Python that only pretends."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / ".ci" / "nightly"
PYTHON = """#!/usr/bin/env bash
echo "${TRITON_OVERRIDE_ARCH:+$TRITON_OVERRIDE_ARCH }$*" >> "$HOME/commands"
while [ $# -gt 0 ]; do
  if [ "$1" = --benchmark-json ]; then echo "$GATE_STATUS" > "$2"; exit "$GATE_STATUS"; fi
  shift
done
"""


def test_every_night_is_kept_outside_the_checkout_and_drawn(tmp_path):
    (python := tmp_path / "python").write_text(PYTHON)
    python.chmod(0o755)
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHON": str(python)}
    for status in (0, 1, 125):
        reports = tmp_path / f"night {status}"
        done = subprocess.run([SCRIPT, reports], env={**environment, "GATE_STATUS": str(status)})
        assert done.returncode == status
    history = tmp_path / ".local/state/flce/history"
    assert sorted(path.read_text() for path in history.iterdir()) == ["0\n", "1\n", "125\n"]
    commands = (tmp_path / "commands").read_text().splitlines()
    assert commands[-1] == f"-m flce plot {history} --output {reports}/plots --overwrite"
    assert [line.split()[0] for line in commands[:3]] == ["-m", "sm80", "-m"]
    assert "Perf gate: **could not tell**" in (reports / "summary.md").read_text()
    assert "History and its pictures: passed" in (reports / "summary.md").read_text()
