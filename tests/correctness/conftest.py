import dataclasses
import os

import pytest
import torch
from filelock import FileLock
from harness import DEVICE, FAST_ROUTES
from ranks import Ranks

from flce.backends import linear, routes


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """Spare the interpreter the chores that take most of its time and change no result."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It builds its table of dtypes anew for every operation.
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if dtype.scalar.name not in known:
            known[dtype.scalar.name] = look_up(dtype)
        return known[dtype.scalar.name]

    interpreter._get_np_dtype = numpy_dtype

    # It redoes each integer operation in 64 bits, for an assert that is switched off.
    interpreter_builder.options = dataclasses.replace(
        interpreter_builder.options, sanitize_overflow=False
    )

    # It patches triton.language anew on every nested call.
    patch_and_call, patched = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=FAST_ROUTES, ids=str)
def route(request, monkeypatch):
    """Each way to compute the loss. Choose others with `harness.on_routes`."""
    route = request.param
    if route.name == "rowwise":
        monkeypatch.setattr(routes, "_has_fused_kernels", lambda device: False)
    if route.name == "fused" and not routes._has_fused_kernels(torch.device(DEVICE)):
        pytest.skip("the fused route needs a Hopper GPU or the interpreter")
    return route


@pytest.fixture
def _most_of_the_memory(tmp_path_factory):
    """Let one large GPU test run at a time, whatever the number of xdist workers."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large-gpu-test.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


@pytest.fixture
def routes_taken(monkeypatch):
    taken, choose = [], linear.choose_route

    def record(*args):
        taken.append(choose(*args))
        return taken[-1]

    monkeypatch.setattr(linear, "choose_route", record)
    return taken
