"""The launches of a pass, recorded once for its plan and then run with almost no Python."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flce import _compat
from flce.kernels.launch import Call, Launch, Tiled, launchers, on_device
from flce.memory import Memory, view
from flce.plan.buffers import Buffer


class Program:
    """It holds no tensor: each run fills in the addresses of that call's memory."""

    def __init__(
        self,
        steps: Iterable[Launch | Call],
        also_compile: Callable[[], Iterable[Launch]] = tuple,  # what another N or backward needs
    ) -> None:
        self.steps, self.also_compile = list(steps), also_compile
        self.launches = [step for step in self.steps if isinstance(step, Launch)]
        self._loaded: dict[int, list[Any]] = {}

    @functools.cached_property
    def _binder(self) -> "_Binder":
        return _Binder(self.launches)

    def run(self, memory: Memory) -> None:
        if _compat.triton_interprets():
            for step in self.steps:
                _run_on_tensors(step, memory)
            return
        device = memory[self._binder.owners[0]].get_device()
        with on_device(device):
            if device not in self._loaded:
                self._loaded[device] = launchers(self.launches, device, self.also_compile)
            ready = zip(self._loaded[device], self._binder.bind(memory), strict=True)
            stream = _compat.current_stream(device)
            for step in self.steps:
                if isinstance(step, Call):
                    _run_on_tensors(step, memory)
                else:
                    launcher, arguments = next(ready)
                    launcher(step.grid, stream, arguments)


def _run_on_tensors(step: Launch | Call, memory: Memory) -> None:
    def real(value: Any) -> Any:
        if isinstance(value, Buffer):
            return view(value, memory)
        if isinstance(value, Tiled):
            return value.descriptor(view(value.matrix, memory))
        return value._make(map(real, value)) if hasattr(value, "_make") else value

    arguments = map(real, step.arguments)
    if isinstance(step, Call):
        step.function(*arguments)
    else:
        step.kernel[step.grid](*arguments, **step.constants)


class _Address(int):
    """All that a launch asks of a descriptor's base."""

    data_ptr = int.__index__


class _Binder:
    """Builds every launch's arguments from one table: constants, addresses, and then groups."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._constants: list[Any] = []
        self._addresses: dict[tuple[str, int], int] = {}
        self._groups: dict[Any, tuple[int, Any, Any]] = {}  # the same group is built only once
        self._known: dict[Any, Any] = {}
        places = [self._group((*launch.arguments, *launch.padding())) for launch in launches]

        starts = (0, len(self._constants), len(self._constants) + len(self._addresses))

        def index(place: tuple[int, int]) -> int:
            return starts[place[0]] + place[1]

        self.owners = list(dict.fromkeys(owner for owner, _ in self._addresses))
        self._offsets = [(self.owners.index(owner), offset) for owner, offset in self._addresses]
        self._builders = [
            _builder([*map(index, members)], tiled) for _, members, tiled in self._groups.values()
        ]
        self._launches = [*map(index, places)]
        del self._known, self._groups

    def bind(self, memory: Memory) -> list[tuple[Any, ...]]:
        bases = [memory[owner].data_ptr() for owner in self.owners]
        table = self._constants + [bases[owner] + offset for owner, offset in self._offsets]
        for build in self._builders:
            table.append(build(table))
        return [table[at] for at in self._launches]

    def _place(self, value: Any) -> tuple[int, int]:
        """Return the part of the table that will hold a value, and its position there."""
        if isinstance(value, Buffer):
            return 1, self._addresses.setdefault((value.owner, value.offset), len(self._addresses))
        if isinstance(value, Tiled):
            matrix = value.matrix
            return self._group((matrix,), value, (matrix.shape, matrix.strides, value.block))
        if isinstance(value, tuple):
            if id(value) not in self._known:
                self._known[id(value)] = self._group(value)
            return self._known[id(value)]
        self._constants.append(value)
        return 0, len(self._constants) - 1

    def _group(self, values: Any, tiled: Tiled | None = None, kind: Any = None) -> tuple[int, int]:
        members = tuple(map(self._place, values))
        return 2, self._groups.setdefault((members, kind), (len(self._groups), members, tiled))[0]


def _builder(members: list[int], tiled: Tiled | None) -> Callable[[list[Any]], Any]:
    if tiled is None:
        return operator.itemgetter(*members)  # every tuple has at least two
    descriptor, (address,) = tiled.descriptor(tiled.matrix), members
    return lambda table: _compat.with_base(descriptor, _Address(table[address]))
