"""The launches of a pass, recorded once for its plan and then run with almost no Python."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from flce import _compat
from flce._compat import Ready
from flce.runtime.launch import Call, Dynamic, Launch, Step, TmaDescriptor, load_kernels
from flce.runtime.passes import Run
from flce.runtime.workspace import Buffer

# A training loop gets the same few addresses from the allocator again and again, so a program keeps
# its launches ready for a few sets of them. A short one keeps more, for many losses in one step.
_FEW_BINDINGS, _BOUND_STEPS = 4, 512
_CACHED_STEPS = 8192  # of all cached programs; a step takes some kilobytes
_CONSTANT_TYPES = {int, float, bool, type(None), torch.dtype}


class Program:
    """It owns no memory. A run fills in its addresses and its `Dynamic` values."""

    def __init__(
        self,
        steps: Iterable[Step],
        also_compile: Callable[[], Iterable[Launch]] = tuple,  # what another N or backward needs
    ) -> None:
        self.steps, self.also_compile = list(steps), also_compile
        self.launches = [step for step in self.steps if isinstance(step, Launch)]
        self._inputs = [_inputs_of(step) for step in self.steps]
        inputs = dict.fromkeys(x for each in self._inputs for x in each)
        self.owners = [x for x in inputs if isinstance(x, str)]
        self._dynamics = [x for x in inputs if isinstance(x, Dynamic)]
        self._users = collections.Counter(x for each in self._inputs for x in each)
        self._most_bindings = max(_FEW_BINDINGS, _BOUND_STEPS // len(self.steps))
        self._kernels: dict[int, dict[Launch, _compat.LoadedKernel]] = {}  # by device
        self._bindings: dict[tuple[Any, ...], list[Ready]] = {}

    def run(self, run: Run) -> None:
        if _compat.triton_interprets():
            return _run((_interpreted(step, run) for step in self.steps), run)
        tensors = run.tensors
        device = tensors[self.owners[0]].get_device()
        if device != _compat.current_device():  # kernels launch on the current one
            with torch.cuda.device(device):
                return self.run(run)
        # A view that is made in inference mode cannot be written outside it.
        modes = _compat.a_profiler_listens(), torch.is_inference_mode_enabled()
        key = (
            (device, _compat.current_stream(device), modes),
            *[tensors[owner].data_ptr() for owner in self.owners],
            *[x.function(run, *x.arguments) for x in self._dynamics],
        )
        return _run(self._bindings.get(key) or self._bind(key, run), run)

    def _bind(self, key: tuple[Any, ...], run: Run) -> Iterator[Ready]:
        """Yield each step once it is ready. Steps that a recent run had too are reused.

        A new thread only gets the CUDA context that TMA descriptors need from its first launch.
        """
        (device, stream, _), *given = key
        values = dict(zip((*self.owners, *self._dynamics), given, strict=True))
        if device not in self._kernels:
            loaded = load_kernels(self.launches, device, self.also_compile)
            self._kernels[device] = dict(zip(self.launches, loaded, strict=True))
        bindings, kernels, known = self._bindings, self._kernels[device], dict[int, Any]()
        changed, binding = self._most_alike(key, values, bindings)
        borrowing = run._replace(tensors=_Borrowed(run.tensors))
        for at, (step, inputs) in enumerate(zip(self.steps, self._inputs, strict=True)):
            if binding[at] is not None and changed.isdisjoint(inputs):
                pass
            elif isinstance(step, Call):
                binding[at] = _ready_call(step, borrowing)
            elif (grid := values[step.grid] if type(step.grid) is Dynamic else step.grid)[0]:
                arguments = with_values(step.arguments, values, known) + step.padding()
                binding[at] = kernels[step].ready(grid, stream, arguments)
            else:
                binding[at] = _SKIPPED
            yield binding[at]
        newest = list(bindings.items())[1 - self._most_bindings :]
        self._bindings = dict([*newest, (key, binding)])  # replaced whole, for other threads

    def _most_alike(
        self, key: tuple[Any, ...], values: dict[Any, Any], bindings: dict[Any, list[Ready]]
    ) -> tuple[set[Any], list[Any]]:
        """Return the inputs that differ from a recent binding's, and a copy of that binding."""
        choices = [
            ({x for x, old in zip(values, other[1:], strict=True) if old != values[x]}, binding)
            for other, binding in list(bindings.items())[-_FEW_BINDINGS:]
            if other[0] == key[0]
        ]
        if not choices:
            return set(), [None] * len(self.steps)
        changed, binding = min(choices, key=lambda x: sum(self._users[name] for name in x[0]))
        return changed, list(binding)


_SKIPPED: Ready = (tuple, ())


class _Borrowed(dict[str, Any]):
    """Tensors that do not keep their memory alive, so that a binding may hold them."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self.tensors = tensors

    def __missing__(self, owner: str) -> Any:
        return self.setdefault(owner, _compat.without_ownership(self.tensors[owner]))


def _run(steps: Iterable[Any], run: Run) -> None:
    for function, arguments in steps:
        if type(function) is Call:
            function.function(*_with_tensors(function.arguments, run))
        else:
            function(*arguments)


def _ready_call(step: Call, run: Run) -> Any:
    if not step.returns_ready:
        return step, ()
    return step.function(*_with_tensors(step.arguments, run)) or _SKIPPED


def _interpreted(step: Step, run: Run) -> Any:
    if isinstance(step, Call):
        return _ready_call(step, run)
    grid, *arguments = _with_tensors((step.grid, *step.arguments), run)
    return (
        (functools.partial(step.kernel[grid], **step.constants), arguments) if grid[0] else _SKIPPED
    )


def _with_tensors(value: Any, run: Run) -> Any:
    if type(value) is Buffer:
        return run.view(value)
    if type(value) is Dynamic:
        return value.function(run, *value.arguments)
    if type(value) is TmaDescriptor:
        return value.over(run.view(value.matrix))
    if not isinstance(value, tuple):
        return value
    return getattr(value, "_make", tuple)([_with_tensors(x, run) for x in value])


class _Address(int):
    """All that a launch asks of a descriptor's base."""

    data_ptr = int.__index__


def with_values(value: Any, values: dict[Any, Any], known: dict[int, Any]) -> Any:
    """Return a tuple or a descriptor with addresses for its buffers. Launches share most tuples."""
    if id(value) in known:
        return known[id(value)]
    if type(value) is TmaDescriptor:
        bound = value.over(_Address(values[value.matrix.owner] + value.matrix.offset))
    else:
        bound = tuple([
            x if type(x) in _CONSTANT_TYPES
            else values[x.owner] + x.offset if type(x) is Buffer
            else values[x] if type(x) is Dynamic
            else with_values(x, values, known)
            for x in value
        ])  # fmt: skip
    return known.setdefault(id(value), bound)


def _inputs_of(step: Step) -> tuple[Any, ...]:
    """Return the owners and the dynamic values that a ready step depends on."""
    found: dict[Any, None] = {}
    if isinstance(step, Launch):
        _find_inputs((step.grid, step.arguments), found)
    elif step.returns_ready:
        _find_inputs(step.arguments, found)
    return tuple(found)


def _find_inputs(values: tuple[Any, ...], found: dict[Any, None]) -> None:
    for value in values:
        if type(value) is Buffer:
            found[value.owner] = None
        elif type(value) is TmaDescriptor:
            found[value.matrix.owner] = None
        elif type(value) is Dynamic:
            found[value] = None
        elif isinstance(value, tuple):
            _find_inputs(value, found)


class _Cache:
    """Keeps the programs that ran last, up to a total number of steps."""

    def __init__(self) -> None:
        self.programs: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
        self.lock = threading.Lock()

    def get(self, record: Callable[..., Program], *arguments: Hashable) -> Program:
        key, programs = (record, *arguments), self.programs
        with self.lock:
            if (program := programs.get(key)) is not None:
                programs.move_to_end(key)
                return program
        program = record(*arguments)
        with self.lock:
            steps = sum(len(x.steps) for x in programs.values())
            # However long they are, those of one training step must fit together.
            while steps > _CACHED_STEPS and len(programs) > 16:
                steps -= len(programs.popitem(last=False)[1].steps)
            return programs.setdefault(key, program)


PROGRAMS = _Cache()
