"""The launches of a pass, recorded once for its plan and then run with almost no Python."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from flce import _compat
from flce.kernels.launch import Call, Launch, Tiled, launches_of, load_kernels
from flce.memory import Memory, view
from flce.plan.buffers import Buffer

# A training loop gets the same few addresses from the allocator again and again.
_KEPT_BINDINGS = 4
_CONSTANT_TYPES = {int, float, bool, type(None)}


class Program:
    """It holds no tensor: a run fills in the addresses of that call's memory."""

    def __init__(
        self,
        steps: Iterable[Launch | Call],
        also_compile: Callable[[], Iterable[Launch]] = tuple,  # what another N or backward needs
    ) -> None:
        self.steps, self.also_compile = list(steps), also_compile
        self.launches = launches_of(self.steps)
        found: dict[str, None] = {}
        for launch in self.launches:
            _find_owners(launch.arguments, found)
        self.owners = list(found)
        self._kernels: dict[int, list[_compat.LoadedKernel]] = {}  # by device
        self._bindings: dict[tuple[int, ...], list[Any]] = {}

    def run(self, memory: Memory) -> None:
        if _compat.triton_interprets():
            for step in self.steps:
                _interpret(step, memory)
            return
        owners = self.owners
        device = memory[owners[0]].get_device()
        if device != _compat.current_device():  # kernels launch on the current one
            with torch.cuda.device(device):
                return self.run(memory)
        place = (device, _compat.current_stream(device), _compat.a_profiler_listens())
        key = (*place, *[memory[owner].data_ptr() for owner in owners])
        for run, arguments in self._bindings.get(key) or self._bind(key):
            if run is None:
                _call(memory, *arguments)
            else:
                run(*arguments)

    def _bind(self, key: tuple[int, ...]) -> Iterator[Any]:
        """Yield each step once it is ready.

        The first launch gives a new thread the CUDA context that the descriptors need.
        """
        device, stream, _, *addresses = key
        if device not in self._kernels:
            self._kernels[device] = load_kernels(self.launches, device, self.also_compile)
        bases, known = dict(zip(self.owners, addresses, strict=True)), dict[int, Any]()
        kernels, binding = iter(self._kernels[device]), list[Any]()
        for step in self.steps:
            launch = step.launch if isinstance(step, Call) else step
            if launch is None:
                binding.append((None, (step,)))
            else:
                values = with_addresses(launch.arguments, bases, known) + launch.padding()
                if launch is step:
                    binding.append(next(kernels).ready(launch.grid, stream, values))
                else:
                    again = functools.partial(_relaunch, next(kernels), stream, values)
                    binding.append((None, (step, again)))
            yield binding[-1]
        newest = list(self._bindings.items())[1 - _KEPT_BINDINGS :]
        self._bindings = dict([*newest, (key, binding)])  # whole, for other threads


def _relaunch(
    kernel: _compat.LoadedKernel, stream: int, values: tuple[Any, ...], programs: int, *first: int
) -> None:
    run, arguments = kernel.ready((programs, 1, 1), stream, first + values[len(first) :])
    run(*arguments)


def _with_tensors(value: Any, memory: Memory) -> Any:
    if type(value) is Buffer:
        return view(value, memory)
    if type(value) is str:
        return memory[value]
    if type(value) is Tiled:
        return value.descriptor(view(value.matrix, memory))
    return (
        value._make(_with_tensors(x, memory) for x in value) if hasattr(value, "_make") else value
    )


def _call(memory: Memory, call: Call, *first: Any) -> None:
    function = memory[call.function] if isinstance(call.function, str) else call.function
    function(*first, *[_with_tensors(value, memory) for value in call.arguments])


def _interpret(step: Launch | Call, memory: Memory) -> None:
    def run(launch: Launch, grid: tuple[int, ...], *first: int) -> None:
        rest = [_with_tensors(value, memory) for value in launch.arguments[len(first) :]]
        launch.kernel[grid](*first, *rest, **launch.constants)

    if isinstance(step, Launch):
        run(step, step.grid)
    elif (launch := step.launch) is None:
        _call(memory, step)
    else:
        _call(memory, step, lambda programs, *first: run(launch, (programs,), *first))


class _Address(int):
    """All that a launch asks of a descriptor's base."""

    data_ptr = int.__index__


def with_addresses(value: Any, bases: dict[str, int], known: dict[int, Any]) -> Any:
    """Return a tuple or a tiled matrix with addresses for its buffers. Launches share most."""
    if id(value) in known:
        return known[id(value)]
    if type(value) is Tiled:
        bound = value.descriptor(_Address(bases[value.matrix.owner] + value.matrix.offset))
    else:
        bound = tuple([
            x if type(x) in _CONSTANT_TYPES
            else bases[x.owner] + x.offset if type(x) is Buffer
            else with_addresses(x, bases, known)
            for x in value
        ])  # fmt: skip
    return known.setdefault(id(value), bound)


def _find_owners(values: tuple[Any, ...], found: dict[str, None]) -> None:
    for value in values:
        if type(value) is Buffer:
            found[value.owner] = None
        elif type(value) is Tiled:
            found[value.matrix.owner] = None
        elif type(value) not in _CONSTANT_TYPES:
            _find_owners(value, found)
