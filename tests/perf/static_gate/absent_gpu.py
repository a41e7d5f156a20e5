"""A GPU that is not there: flce's calls run on meta tensors, and their launches are listed.

`install` changes PyTorch, Triton and flce for good, so it belongs in a process of its own.
"""

import contextlib
import functools
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import flce
from flce import _compat, problem
from flce.ops import tracing
from flce.runtime import launch

_META = torch.device("meta")
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Trace(TorchDispatchMode):
    """What flce plans and what the device is given to do, inside a `with` block."""

    current = None

    def __init__(self):
        super().__init__()
        self.plans = []
        self.launches = []  # of Triton's kernels, in order
        self.prepared = []  # launches that are only compiled, for another N or for backward
        self.operators = []  # the names of PyTorch's own

    def __enter__(self):
        Trace.current = self
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense":  # max_counted="count"; plans do not depend on it
            self.operators.append("a host sync")
            return 2**31 - 1
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.operators.append("a host sync")  # an objective asks if its gradients are right
            return torch.ones_like(args[0], device="cpu")
        # There is nothing to write, and PyTorch 2.11 has no meta kernel for addmm's out_dtype.
        result = kwargs["out"] if "out" in kwargs else operator(*args, **kwargs)
        is_query = isinstance(result, bool | torch.dtype)
        if name == "copy_" and self.operators[-1:] == ["torch.scalar_tensor"]:
            self.operators[-1] = "torch.fill_"  # PyTorch 2.11's `x[...] = 0`, on meta tensors only
        elif not (operator.is_view or is_query or name in _ALLOCATIONS):
            self.operators.append(f"torch.{name}")
        return result


def install(architecture):
    if _compat.triton_interprets():
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1; unset it")
    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    vendor, _, capability = architecture.partition("_")
    target = ("cuda", int(capability), 32) if vendor == "sm" else ("hip", architecture, 64)
    driver.get_current_target.return_value = GPUTarget(*target)
    triton.runtime.driver.set_active(driver)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = mock.Mock()
    autocasts = torch.is_autocast_enabled  # which raises for "meta"
    torch.is_autocast_enabled = lambda kind="cuda": kind != "meta" and autocasts(kind)

    device = problem.Device(
        "cuda", has_triton=True, architecture=architecture, sms=problem.HOPPER_SMS
    )
    _replace(problem.describe, lambda *_: device)
    _replace(tracing.is_traced, lambda _: False)  # or meta tensors would stop at the operator
    _replace(_compat.current_device, lambda: -1)  # a meta tensor's
    _replace(_compat.current_stream, lambda _: 0)
    _replace(_compat.without_ownership, lambda tensor: tensor.data)
    _replace(launch.load_kernels, _load_kernels)
    for function in [getattr(flce, name) for name in flce.__all__ if name != "explain"]:
        if inspect.isfunction(function) and function.__module__.startswith("flce.ops."):
            _replace(function, _explained(function))


def _replace(old, new):
    """Under every name by which a module of flce has imported it."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "flce":
            vars(module).update({key: new for key, value in vars(module).items() if value is old})


def _load_kernels(launches, device, also=tuple):
    def loaded(each):
        return SimpleNamespace(ready=lambda *_: (lambda: Trace.current.launches.append(each), ()))

    Trace.current.prepared += also()
    return [loaded(each) for each in launches]


def _explained(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        Trace.current.plans.append(flce.explain(*arguments, of=function, **options))
        return function(*arguments, **options)

    return call


class _CudaAsMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _META
        return function(*args, **kwargs)


class _Generator(torch.Generator):
    device = _META

    def __new__(cls, device=None):
        return super().__new__(cls)


@contextlib.contextmanager
def cuda_as_meta():
    """Let code that makes random inputs on a GPU make meta tensors instead."""
    with _CudaAsMeta(), mock.patch.object(torch, "Generator", _Generator):
        yield
