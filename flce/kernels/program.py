"""The launches of a pass, recorded once for its plan and then run with almost no Python."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from flce import _compat
from flce.kernels.launch import (
    Call,
    Expansion,
    Launch,
    Relaunch,
    Step,
    Tiled,
    launches_of,
    load_kernels,
)
from flce.memory import Memory, view
from flce.plan.buffers import Buffer

# A training loop gets the same few addresses from the allocator again and again.
_KEPT_BINDINGS = 4
_CONSTANT_TYPES = {int, float, bool, type(None)}


class Program:
    """It owns no memory: a run fills in the addresses of that call's memory."""

    def __init__(
        self,
        steps: Iterable[Step],
        also_compile: Callable[[], Iterable[Launch]] = tuple,  # what another N or backward needs
    ) -> None:
        self.steps, self.also_compile = list(steps), also_compile
        self.launches = launches_of(self.steps)
        found: dict[str, None] = {}
        for launch in self.launches:
            _find_owners(launch.arguments, found)
        of_expansions = [
            x for step in self.steps if type(step) is Expansion for x in step.arguments
        ]
        self.viewed = list({x.owner: None for x in of_expansions if type(x) is Buffer})
        self.named = list({x: None for x in of_expansions if type(x) is str})
        self.owners = list(found | dict.fromkeys(self.viewed))
        self._kernels: dict[int, list[_compat.LoadedKernel]] = {}  # by device
        self._bindings: dict[tuple[Any, ...], list[Any]] = {}

    def run(self, memory: Memory) -> None:
        if _compat.triton_interprets():
            relaunch = functools.partial(_interpreted, memory)
            return _run(
                (x for step in self.steps for x in _readied(step, relaunch, memory)), memory
            )
        owners = self.owners
        device = memory[owners[0]].get_device()
        if device != _compat.current_device():  # kernels launch on the current one
            with torch.cuda.device(device):
                return self.run(memory)
        place = (device, _compat.current_stream(device), _compat.a_profiler_listens())
        addresses = [memory[owner].data_ptr() for owner in owners]
        # A view that is made in inference mode cannot be written outside it.
        key = (*place, *addresses, *map(memory.get, self.named), torch.is_inference_mode_enabled())
        return _run(self._bindings.get(key) or self._bind(key, memory), memory)

    def _bind(self, key: tuple[Any, ...], memory: Memory) -> Iterator[Any]:
        """Yield each step once it is ready.

        The first launch gives a new thread the CUDA context that the descriptors need.
        """
        device, stream, _, *addresses = key
        if device not in self._kernels:
            self._kernels[device] = load_kernels(self.launches, device, self.also_compile)
        bases, known = dict(zip(self.owners, addresses, strict=False)), dict[int, Any]()
        kernels, binding = iter(self._kernels[device]), list[Any]()
        borrowed = memory | {
            owner: _compat.without_ownership(memory[owner]) for owner in self.viewed
        }

        def relaunch(launch: Launch) -> Relaunch:
            kernel = next(kernels)
            values = with_addresses(launch.arguments, bases, known) + launch.padding()
            return lambda grid, *first: kernel.ready(grid, stream, first + values[len(first) :])

        for step in self.steps:
            for ready in _readied(step, relaunch, borrowed):
                binding.append(ready)
                yield ready
        newest = list(self._bindings.items())[1 - _KEPT_BINDINGS :]
        self._bindings = dict([*newest, (key, binding)])  # whole, for other threads


def _readied(step: Step, relaunch: Callable[[Launch], Relaunch], memory: Memory) -> Iterable[Any]:
    """Return a function and its arguments for each launch of a step, or None and the `Call`."""
    if isinstance(step, Launch):
        return [relaunch(step)(step.grid)]
    if isinstance(step, Call):
        return [(None, step)]
    arguments = [_with_tensors(value, memory) for value in step.arguments]
    return step.function(*([relaunch(step.launch)] if step.launch else []), *arguments)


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


def _run(launches: Iterable[Any], memory: Memory) -> None:
    for run, arguments in launches:
        if run is None:
            function, values = arguments
            run = memory[function] if isinstance(function, str) else function
            arguments = [_with_tensors(value, memory) for value in values]
        run(*arguments)


def _interpreted(memory: Memory, launch: Launch) -> Relaunch:
    def ready(grid: tuple[int, ...], *first: int) -> _compat.Ready:
        rest = [_with_tensors(value, memory) for value in launch.arguments[len(first) :]]
        return functools.partial(launch.kernel[grid], **launch.constants), (*first, *rest)

    return ready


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
