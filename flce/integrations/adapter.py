"""What the adapters of the large trainers share: their options, and their way into a head."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from flce import FusionError, _compat
from flce.lazy import patch
from flce.lazy.calls import FOR_EVERY_CALL

_OPTIONS = (*FOR_EVERY_CALL, "max_counted")
# These hooks free a unit's weights. They take any tensor as its output.
_SHARDING = ("torch.distributed.fsdp.", "megatron.core.distributed.")


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse a bad option when the job is set up, and not in its first step."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"the options are {', '.join(_OPTIONS)}; got {', '.join(unknown)}")
    return patch.checked_options(**options)


def equal_shards(weight: Tensor, group: Any, whole_gradient: bool | None) -> dict[str, Any]:
    """Return the options for a head of which each rank of `group` holds as many rows."""
    sizes = [len(weight)] * group.size()
    return {"group": group, "shard_sizes": sizes, "whole_gradient": whole_gradient}


def check_parameters(function: Callable[..., Any], names: Iterable[str], release: str) -> None:
    """Raise unless a trainer's function has exactly these parameters."""
    found, expected = list(inspect.signature(function).parameters), list(names)
    if found != expected:
        raise ImportError(
            f"flce knows {release}, where {name_of(function)} takes {expected}; "
            f"the installed one takes {found}"
        )


def name_of(function: Any) -> str:
    """Return a function's full name, by which an override is told from a trainer's own method."""
    function = getattr(function, "func", function)  # of a partial
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{getattr(function, '__module__', None)}.{name}"


@contextlib.contextmanager
def with_method(head: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of the head. It is then called as usual, so its wrapper gathers it."""
    for hook in map(name_of, _compat.forward_hooks(head).values()):
        if not hook.startswith(_SHARDING):
            raise FusionError(
                f"the LM head has the forward hook {hook}, which would get the loss in place of "
                "the logits; remove it, or train without flce"
            )
    attributes = vars(head)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)
