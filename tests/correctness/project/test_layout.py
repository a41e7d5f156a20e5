"""Imports point down the layers of docs/contributing.md."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[3] / "flce"
LAYERS = [
    "integrations", "bench", "lazy", "nn", "ops", "plan", "backends", "kernels", "runtime",
    "problem", "operands", "options", "integers", "_compat", "reference",
]  # fmt: skip


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, layer, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "flce":
                    yield layer if layer in LAYERS else "nn"  # the public names reach up to it


def test_every_module_belongs_to_a_layer():
    tops = {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")}
    assert tops == {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_nothing_above_it(layer):
    above = LAYERS[: LAYERS.index(layer)]
    paths = [*PACKAGE.glob(f"{layer}.py"), *(PACKAGE / layer).rglob("*.py")]
    assert [(p.name, name) for p in paths for name in imported_layers(p) if name in above] == []


def test_private_names_of_pytorch_stand_in_one_file():
    private = re.compile(r"\b(torch|dist|triton|Tensor)(\.\w+)*\._[A-Za-z]|from torch\S* import _")
    paths = [path for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert [path.name for path in paths] == ["_compat.py"]
