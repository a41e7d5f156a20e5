"""A model's output, with its lazy logits taken out and the statistics put in."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from flce.integrations.lazy_logits import LazyLogits, Recording, latest

_STATISTICS = ("token_accuracy", "predicted_tokens")


def finished(output: Any, recording: Recording, with_logits: bool) -> Any:
    def real(value: Any) -> Any:
        value = latest(value)
        if not isinstance(value, LazyLogits):
            return value
        return value.compute() if with_logits else None

    statistics = {} if recording.predictions is None else _statistics(*recording.predictions)
    if isinstance(output, tuple):
        return (*map(real, output), *statistics.values())
    if not isinstance(output, Mapping):
        return output
    kind: Any = type(output)
    if statistics and dataclasses.is_dataclass(output):
        kind = _with_statistics(kind)
    return kind(**{name: real(value) for name, value in output.items()} | statistics)


def holds_logits(output: Any) -> bool:
    if isinstance(output, tuple):
        return len(output) > 1 and isinstance(output[1], Tensor)
    return isinstance(output, Mapping) and output.get("logits") is not None


def _statistics(argmax: Tensor, target: Tensor) -> dict[str, Tensor]:
    counted = argmax >= 0
    accuracy = ((argmax == target) & counted).sum() / counted.sum().clamp_min(1)
    return dict(zip(_STATISTICS, (accuracy, argmax), strict=True))


@functools.cache
def _with_statistics(kind: type) -> type:
    """Wrappers build an output again from its fields, so the statistics must be fields."""
    known = {field.name for field in dataclasses.fields(kind)}
    if known >= set(_STATISTICS):
        return kind
    return dataclasses.make_dataclass(
        f"{kind.__name__}WithStats",
        [(name, Tensor | None, None) for name in _STATISTICS if name not in known],
        bases=(kind,),
        namespace={"__reduce__": lambda self: (_rebuilt, (kind, dict(self)))},
    )


def _rebuilt(kind: type, values: dict[str, Any]) -> Any:
    return _with_statistics(kind)(**values)
