"""Replace the lazy logits in a model's output, and add the statistics to it.

An output is changed in place where it can be, so it keeps its type and its other contents.
"""

import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

from torch import Tensor

from flce.lazy.errors import FusionError
from flce.lazy.fallback import as_real, current
from flce.lazy.logits import LazyLogits

_STATISTICS = ("token_accuracy", "predicted_tokens")
_LEAVES = (types.NoneType, int, float, str, bytes, Tensor, types.ModuleType)


class Keep(enum.Enum):
    """What a call returns as its logits."""

    NONE = enum.auto()
    LAZY = enum.auto()
    REAL = enum.auto()


def with_logits(output: Any, keep: Keep) -> Any:
    """Replace the lazy logits, at any depth."""
    return _Replacement(keep)(output)


class _Replacement:
    def __init__(self, keep: Keep) -> None:
        self.keep = keep
        self.seen: dict[int, tuple[Any, Any]] = {}  # keeps objects alive, so no id is reused

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _LEAVES) and not isinstance(value, LazyLogits):
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value  # an object may refer back to itself
            self.seen[id(value)] = value, self._replaced(value)
        return self.seen[id(value)][1]

    def _changes(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in list(entries.items()) if (new := self(old)) is not old}

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, LazyLogits):
            if self.keep is Keep.NONE:
                return None
            result = as_real(value) if self.keep is Keep.REAL else current(value)
            return value if result is value else value.like_itself(result)
        if callable(value) and not dataclasses.is_dataclass(value):  # do not search modules
            return value
        is_sequence = isinstance(value, tuple | list | collections.deque)
        items = dict(enumerate(value)) if is_sequence else _items(value)
        if changes := self._changes(items):
            value = _with_items(value, changes)
        for name, new in self._changes(_attributes(value)).items():
            object.__setattr__(value, name, new)  # a dataclass may be frozen
        return value


def _items(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in _slots(value.__class__)}
    return {**slots, **getattr(value, "__dict__", {})}


@functools.cache
def _slots(kind: Any) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _with_items(container: Any, changes: dict[Any, Any]) -> Any:
    kind = type(container)
    if isinstance(container, tuple):
        items = [changes.get(place, old) for place, old in enumerate(container)]
        return _build(kind, items, _attributes(container))
    if not isinstance(container, MutableMapping | MutableSequence):
        return kind({**container, **changes})
    for key, new in changes.items():
        container[key] = new
        # transformers' outputs have no key for a field that is None, and forbid `del`.
        is_field = key in getattr(container, "__dataclass_fields__", ())
        if new is None and is_field and isinstance(container, collections.OrderedDict):
            collections.OrderedDict.__delitem__(container, key)
    return container


def _build(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """Build an instance without calling its constructor, which may not accept every field."""
    is_tuple = issubclass(kind, tuple)
    built = tuple.__new__(kind, items) if is_tuple else kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(built, name, value)
    return built if is_tuple or not items else _with_items(built, items)


def holds_logits(output: Any) -> bool:
    """Return whether it may: in a tuple, logits come first or follow the loss."""
    if isinstance(output, tuple | list):
        return any(isinstance(each, Tensor) and each.ndim > 1 for each in output[:2])
    if isinstance(output, Tensor):
        return output.ndim > 1
    return _items(output).get("logits", getattr(output, "logits", None)) is not None


def with_statistics(output: Any, argmax: Tensor, target: Tensor) -> Any:
    counted = argmax >= 0
    accuracy = ((argmax == target) & counted).sum() / counted.sum().clamp_min(1)
    statistics = dict(zip(_STATISTICS, (accuracy, argmax), strict=True))
    if isinstance(output, tuple):
        if not hasattr(output, "_fields"):
            return _build(type(output), (*output, accuracy, argmax), _attributes(output))
        fields = dict(zip(output._fields, output, strict=True)) | statistics
        return _extended(type(output), tuple(fields.values()), _attributes(output))
    if isinstance(output, list):
        output.extend(statistics.values())
        return output
    if dataclasses.is_dataclass(output):
        output = _extended(type(output), _contents(output), _attributes(output))
    if isinstance(output, Mapping):
        return _with_items(output, statistics)
    takes_attributes = hasattr(output, "__dict__") or set(_slots(output.__class__)) >= set(
        _STATISTICS
    )
    if isinstance(output, Tensor) or not takes_attributes:
        raise FusionError(f"return_stats=True finds no place in a {type(output).__name__}")
    for name, value in statistics.items():
        object.__setattr__(output, name, value)
    return output


def _contents(output: Any) -> Any:
    return tuple(output) if isinstance(output, tuple) else dict(_items(output))


def _extended(kind: type, items: Any, attributes: dict[str, Any]) -> Any:
    return _build(_class_with_statistics(kind), items, attributes)


@functools.cache
def _class_with_statistics(kind: Any) -> type:
    """Wrappers build an output again from its fields, so the statistics must be fields."""
    is_tuple = issubclass(kind, tuple)
    known = kind._fields if is_tuple else [field.name for field in dataclasses.fields(kind)]
    added = [name for name in _STATISTICS if name not in known]
    if not added:
        return kind
    name = f"{kind.__name__}WithStats"
    namespace: dict[str, Callable[..., Any]] = {
        "__reduce__": lambda self: (_extended, (kind, _contents(self), _attributes(self)))
    }
    if is_tuple:
        return type(name, (collections.namedtuple(name, [*known, *added]), kind), namespace)
    return dataclasses.make_dataclass(
        name, [(each, Tensor | None, None) for each in added], bases=(kind,), namespace=namespace,
        frozen=kind.__dataclass_params__.frozen,
    )  # fmt: skip
