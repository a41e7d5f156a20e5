"""A restarted job finds its kernels in Triton's cache."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import importlib, json, pkgutil, random, sys
from triton.runtime.jit import JITFunction
import flce.kernels
from flce import _compat

functions = {}
for module in pkgutil.walk_packages(flce.kernels.__path__, "flce.kernels."):
    for value in vars(importlib.import_module(module.name)).values():
        if isinstance(value, JITFunction):
            functions[f"{value.fn.__module__}.{value.fn.__name__}"] = value
found = {}
for name in random.Random(int(sys.argv[1])).sample(sorted(functions), len(functions)):
    _compat.hash_callees_first(function := functions[name])
    constants = {(x, repr(value)) for (x, _), (value, _) in function.used_global_vals.items()}
    found[name] = {"key": function.cache_key, "constants": sorted(x for x, _ in constants)}
print(json.dumps(found))
"""


def hashed_in_a_random_order(seed):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", PROGRAM, str(seed)]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.fixture(scope="module")
def functions():
    return hashed_in_a_random_order(0)


def test_the_keys_do_not_depend_on_which_kernel_compiles_first(functions):
    assert len(functions) > 50
    assert hashed_in_a_random_order(1) == functions


def test_no_kernel_has_two_constants_of_one_name(functions):
    """Triton would put them into the key in the order of their modules' addresses."""
    for name, function in functions.items():
        assert function["constants"] == sorted(set(function["constants"])), name
