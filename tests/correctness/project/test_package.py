"""The package installs and runs outside the checkout, with or without Triton."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
TRAINING_STEP = """
import torch, flce
head = torch.zeros(8, 4, requires_grad=True)
loss = flce.linear_cross_entropy(torch.ones(3, 4), head, torch.tensor([0, 1, 2]))
loss.backward()
assert torch.isclose(loss, torch.tensor(8.0).log()) and head.grad.any()
"""


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_works_without_triton_and_loads_no_optional_package():
    program = f"""
import sys
sys.modules["triton"] = None
{TRAINING_STEP}
import flce.integrations.liger, flce.integrations.trl, flce.integrations.verl
assert not {{"transformers", "trl", "liger_kernel", "peft", "rich"}} & set(sys.modules)
try:
    flce.linear_cross_entropy(torch.ones(1, 4), head, torch.tensor([0]), backend="triton")
except ValueError as error:
    print(error)
"""
    assert "needs the triton package" in run(sys.executable, "-c", program, cwd=ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_outside_the_checkout(source, tmp_path):
    if source == "git" and not shutil.which("git"):
        pytest.skip("git is not installed")
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "flce", copy / "flce", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy, cwd=tmp_path)
        (requirement,) = tmp_path.glob("flce-*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            run("git", *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement, cwd=tmp_path)

    program = f"{TRAINING_STEP}\nimport flce.backends.fused\nprint(flce.__file__)"
    location = run(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site))
    assert Path(location.strip()).parent == site / "flce"
    assert (site / "flce" / "py.typed").exists()
