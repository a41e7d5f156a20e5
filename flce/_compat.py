"""Every private name of PyTorch and Triton that flce uses.

Each exists from PyTorch 2.11 and Triton 3.6 to the newest release, and has no public equivalent.
"""

import contextlib
import copy
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

# Tracers and transforms

disable_dynamo = torch._disable_dynamo  # torch.compiler.disable would import the compiler at once
dispatch_mode_count = torch._C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
in_functorch_transform = torch._C._are_functorch_transforms_active


def functorch_transforms() -> set[str]:
    """Return the kinds that are active, such as "Grad", "Jvp" and "Vmap"."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack()}


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def saved_tensor_hooks() -> Any:
    """Return the innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def checkpoint_phase() -> str:
    """Return "forward" or "recompute" inside PyTorch's non-reentrant checkpoint, and else ""."""
    if (hooks := saved_tensor_hooks()) is None:
        return ""
    owner = getattr(hooks[0], "__qualname__", "").partition(".")[0]
    return {"_checkpoint_hook": "forward", "_recomputation_hook": "recompute"}.get(owner, "")


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Unlike a pair of hooks that do nothing, this keeps autograd's check for overwrites."""
    with contextlib.ExitStack() as restore:
        while (hooks := saved_tensor_hooks()) is not None:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            restore.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def allowing_graphs(count: int) -> Any:
    return torch._dynamo.config.patch(recompile_limit=count, accumulated_recompile_limit=count)


def mark_rows_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


# Tensors and devices

assert_on_device = torch._assert_async
has_storage = torch._C._has_storage
CK_BLAS = torch._C._BlasBackend.Ck


def without_ownership(tensor: Tensor) -> Tensor:
    """Return a non-owning view, so that PyTorch's operators can take a bare address."""
    storage = tensor.untyped_storage()
    construct: Any = torch._C._construct_storage_from_data_pointer
    borrowed = construct(storage.data_ptr(), tensor.device, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)  # the public one builds an object


def current_device() -> int:
    return torch._C._cuda_getDevice()


def default_group() -> "dist.ProcessGroup":
    return dist.distributed_c10d._get_default_group()


def group_named(name: Any) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)


# Tensor subclasses and modules, for `patch`

NATIVE_LINEAR = torch._C._nn.linear  # the original F.linear, even if that name has been patched
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
make_wrapper_subclass = Tensor._make_wrapper_subclass


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def remove_forward_hooks(module: nn.Module, hooks: Sequence[Any]) -> None:
    """Remove them by value, since a copy of a module has no handles."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]
            module._forward_hooks_always_called.pop(key, None)


def is_fsdp1_unit(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules  # importing its class takes a second


def version_of(tensor: Tensor) -> int:
    return tensor._version


def uncompiled(module: nn.Module) -> nn.Module:
    """Return what `torch.compile` has wrapped, or the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else uncompiled(inner)


def compiled_call(module: nn.Module) -> tuple[str, Callable[..., Any]] | None:
    """Return the attribute that holds a module's compiled call, and the same call uncompiled."""
    if (inner := module._modules.get("_orig_mod")) is not None:
        return "forward", inner
    if module._compiled_call_impl is not None:  # `module.compile()`
        return "_compiled_call_impl", module._call_impl
    return None


# The benchmark tool


def auto_chunked_graphs() -> int:
    from torch._inductor import metrics

    return metrics.num_auto_chunking


def without_autograd_cache() -> Any:
    return torch._functorch.config.patch(enable_autograd_cache=False)


@contextlib.contextmanager
def memory_snapshot(path: str) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        yield
        torch.cuda.memory._dump_snapshot(path)
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


# Triton


@functools.cache
def triton_interprets() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def a_profiler_listens() -> bool:
    """Return whether something has hooked Triton's launches, as Proton does."""
    hook = sys.modules["triton"].knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def compiler_option(name: str, _semantic: Any = None) -> Any:
    """In a kernel: an option that it is being compiled with, or None if the target lacks it."""
    triton = sys.modules["triton"]
    return triton.language.constexpr(getattr(_semantic.builder.options, name.value, None))  # type: ignore[attr-defined]


vars(compiler_option)["__triton_builtin__"] = True


def hash_callees_first(function: Any) -> None:
    """Give a kernel the same key in Triton's cache in every process.

    In Triton 3.6 a key covers the constants of only those callees that were hashed before it.
    """
    if function.hash is not None:
        return
    jitted = sys.modules["triton"].runtime.jit.JITCallable
    for callee in map(function.fn.__globals__.get, function.fn.__code__.co_names):
        if isinstance(callee, jitted) and callee is not function:
            hash_callees_first(callee)
    hash(function)


def build_launcher(kernel: Any) -> None:
    """Build a kernel's launcher into Triton's cache. Triton 3.6 runs a C compiler for each."""
    sys.modules["triton"].runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


Ready = tuple[Callable[..., Any], tuple[Any, ...]]  # a launch function and its arguments


class LoadedKernel:
    """A compiled kernel that launches directly, without the JIT wrapper's lookup on each call."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._run = kernel, kernel.run  # reading `run` loads the kernel
        self._handles = (kernel.function, kernel.packed_metadata, None, None, None)
        self._expand, self._native = _split_launcher(self._run)

    def ready(self, grid: tuple[int, ...], stream: int, arguments: Sequence[Any]) -> Ready:
        """Return a launch that may be repeated. Its TMA descriptors are encoded once, here."""
        if a_profiler_listens():
            return functools.partial(self._kernel[grid], stream=stream), tuple(arguments)
        arguments = (*grid, stream, *self._handles, *arguments)
        if self._expand is None:
            return self._run, arguments
        return self._native, self._expand(*arguments)


def _split_launcher(run: Any) -> tuple[Any, Any]:
    """Split NVIDIA's launcher into a function that prepares the arguments, and the C launch call.

    Return (None, None) for any other launcher, and for one that allocates on each launch or numbers
    its launches for Triton's race detector.
    """
    allocates = getattr(run, "global_scratch_size", 1) or getattr(run, "profile_scratch_size", 1)
    native, front, kept = getattr(run, "launch", None), copy.copy(run), threading.local()

    def keep(*arguments: Any) -> None:
        kept.arguments = arguments

    if allocates or getattr(run, "gsan_enabled", False) or type(run).__name__ != "CudaLauncher":
        return None, None
    front.launch = keep
    if isinstance(native, types.FunctionType):  # it encodes descriptors, then calls `launcher`
        cells = dict(zip(native.__code__.co_freevars, native.__closure__ or (), strict=True))
        if "launcher" not in cells:
            return None, None
        closure = tuple({**cells, "launcher": types.CellType(keep)}.values())
        front.launch = types.FunctionType(native.__code__, native.__globals__, closure=closure)
        native = cells["launcher"].cell_contents

    def expand(*arguments: Any) -> tuple[Any, ...]:
        front(*arguments)
        return vars(kept).pop("arguments")  # or their tensors would live until the next launch

    return expand, native


def with_base(descriptor: Any, base: Any) -> Any:
    """Return a copy of a TMA descriptor with a new base, without checking its shape again."""
    moved = object.__new__(type(descriptor))
    moved.__dict__ = {**vars(descriptor), "base": base}
    return moved


def make_interpreted_comparisons_boolean() -> None:
    """Triton's interpreter gives a comparison its operands' dtype.

    A scalar one then broadcasts to numbers, which Triton 3.9 refuses as a mask.
    """
    from triton.runtime import interpreter

    operate, boolean = interpreter.InterpreterBuilder.binary_op, interpreter.tl.int1

    def binary_op(*arguments: Any) -> Any:
        result = operate(*arguments)
        if result.data.dtype.kind == "b":
            result.dtype = boolean
        return result

    interpreter.InterpreterBuilder.binary_op = binary_op


# Autograd's graph above a vocabulary-parallel call


def is_batched(tensor: Tensor) -> bool:
    """Return whether vmap wraps the tensor. That hides its `grad_fn` and `requires_grad`."""
    return in_functorch_transform() and torch._C._functorch.is_batchedtensor(tensor)


def break_graph(reason: str) -> None:
    """Under `fullgraph=True`, the compiler's error gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def running_backwards() -> list[Any]:
    """Return the nodes of the autograd Functions whose backward is running, innermost first."""
    frame: Any = sys._getframe() if torch._C._current_autograd_node() is not None else None
    nodes = []
    while frame is not None:
        if frame.f_code.co_filename == torch.autograd.function.__file__:
            node = frame.f_locals.get("self")
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                nodes.append(node)
        frame = frame.f_back
    return nodes


def function_of(node: Any) -> type:
    return node._forward_cls


def gradient_shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def wraps_replicas(node: Any) -> bool:
    """Return whether a `DTensor.from_local` node has only replicated placements."""
    return all(placement.is_replicate() for placement in node.forward_input_placements)


def partial_gradient_groups(node: Any) -> list["dist.ProcessGroup"]:
    """Return the groups over which a `DTensor.to_local` node's `grad_placements` will sum."""
    spec = node.dtensor_spec
    pairs = enumerate(zip(spec.placements, node.grad_placements or (), strict=False))
    summed = [
        at for at, (own, of_grad) in pairs if own.is_replicate() and of_grad.is_partial("sum")
    ]
    return [spec.mesh.get_group(at) for at in summed]


# A backward that is split, as by a zero-bubble pipeline


def keeps_graph() -> bool:
    """Return whether the running backward has retain_graph=True."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_asked_for(node: Any) -> bool:
    """Return whether the running backward uses the gradient that goes to this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf whose gradient autograd.grad returns
        return True


# Lazy logits outside a model's forward

backward_id = torch._C._current_graph_task_id
has_subclass_functions = torch._C._is_torch_function_enabled


def is_view_of(tensor: Tensor, other: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


def refuse_pointer(tensor: Tensor) -> None:
    """Make C++ code raise where it would otherwise get a null pointer to the tensor's values."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def fsdp_may_free(weight: Tensor) -> bool:
    """FSDP1 gathers a view of a flat parameter. FSDP2 marks no tensor, so look for any unit."""
    if getattr(weight._base, "_is_flat_param", False) or hasattr(weight, "_fsdp_flattened"):
        return True
    states = sys.modules.get("torch.distributed._composable_state")
    return states is not None and len(states._module_state_mapping) > 0


def may_write(function: Any) -> bool:
    """Return whether this is a registered operator that changes an argument in place."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(may_write(getattr(function, name)) for name in function.overloads())
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable


def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OperatorBase)


def in_function_forward() -> bool:
    """An autograd Function's forward turns off forward mode too, which `no_grad` does not."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
