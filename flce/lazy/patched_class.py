"""Send every `forward` of one model through `call_patched`.

The model gets a subclass of its own class. A hook would be skipped, because PEFT calls `forward`
directly. An instance attribute would have to refer to the model. That would keep the model alive,
and make its copies and replicas call the original.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from flce.lazy.capture import SETTINGS, add_hooks, remove_hooks
from flce.lazy.patched_call import call_patched

_OWN_CLASS = "_flce_own_class"
_OLD_ATTRIBUTE = "_flce_forward"


def install(model: nn.Module, settings: dict[str, Any]) -> None:
    vars(model)[SETTINGS] = settings
    add_hooks(model)
    _take_patched_class(model)
    if "forward" in vars(model):
        model.forward = vars(model)["forward"]  # the patched __setattr__ wraps it


def uninstall(model: nn.Module) -> None:
    """Remove the patch. Wrappers added after it stay, and reach the original `forward`."""
    remove_hooks(model)
    if vars(model).pop(SETTINGS, None) is None:
        return
    if _OWN_CLASS in vars(type(model)):
        model.__class__ = getattr(model, _OWN_CLASS)
    if _is_patched(forward := vars(model).get("forward")):
        is_method = isinstance(forward, MethodType)
        inner = forward.__wrapped__  # type: ignore[union-attr]
        vars(model)["forward"] = MethodType(inner, model) if is_method else inner


def _take_patched_class(model: Any) -> None:
    if not hasattr(type(model), _OWN_CLASS):
        model.__class__ = _patched_class(model.__class__)


@functools.cache
def _patched_class(own: Any) -> type:
    @functools.wraps(own.forward)  # trainers read the signature to pick their inputs
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call_patched(self, functools.partial(own.forward, self), *args, **kwargs)

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        # Mixed precision, device_map and Liger each give an instance a forward of their own.
        if name == "forward" and SETTINGS in vars(self) and not _is_patched(value):
            value = _patched_forward(self, value)
        own.__setattr__(self, name, value)

    def reduce(self: nn.Module, protocol: int) -> Any:
        reduced = own.__reduce_ex__(self, protocol)
        return (_new, (own,), *reduced[2:]) if _OWN_CLASS in vars(type(self)) else reduced

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        own.__setstate__(self, state)
        if _OLD_ATTRIBUTE in vars(self):
            vars(self).pop(_OLD_ATTRIBUTE).migrate()

    # Keep the class's names: transformers finds a model's files and architecture by them.
    names = {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"__setattr__": set_attribute, "__reduce_ex__": reduce, "__setstate__": set_state}
    return type(own)(
        own.__name__, (own,), {**names, **methods, "forward": forward, _OWN_CLASS: own}
    )


def _new(own: type) -> Any:
    """Create an empty patched model. Pickles refer to this function by name."""
    return object.__new__(_patched_class(own))


def _patched_forward(model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    if not (isinstance(forward, MethodType) and forward.__self__ is model):
        is_bound = (
            isinstance(forward, functools.partial) and next(iter(forward.args), None) is model
        )
        call = _call_on if is_bound else call_patched
        return functools.update_wrapper(functools.partial(call, model, forward), forward)
    function = forward.__func__  # a deep copy binds a method to the copy

    @functools.wraps(function)
    def patched(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call_patched(self, functools.partial(function, self), *args, **kwargs)

    return MethodType(patched, model)


def _call_on(model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Bind `forward` to `model`, and call it. Pickles refer to this function by name.

    When accelerate makes a shallow copy of a model, it rebinds only the outermost partial.
    """
    if forward.args[0] is not model:
        bound = functools.partial(forward.func, model, *forward.args[1:], **forward.keywords)
        forward = functools.update_wrapper(bound, forward)
    return call_patched(model, forward, *args, **kwargs)


def _is_patched(forward: Any) -> bool:
    if isinstance(forward, functools.partial):
        return forward.func in (_call_on, call_patched)
    return getattr(forward, "__globals__", None) is globals()


class OldForward:
    """The `forward` attribute in the oldest pickles. Loading converts it to the current patch."""

    model: Any
    replaced: Callable[..., Any] | None
    loss_only: bool
    options: dict[str, Any] | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _take_patched_class(self.model)  # its __setstate__ runs next, and calls `migrate`

    def migrate(self) -> None:
        attributes = vars(self.model)
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.replaced is not None:
                attributes["forward"] = self.replaced
        added = {"label_smoothing": 0.0, "z_loss": 0.0, "return_stats": False}
        install(self.model, {"loss_only": self.loss_only, **added, **(self.options or {})})

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or MethodType(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A wrapper in the same pickle may still call this object."""
        return self.__wrapped__(*args, **kwargs)


_FusedForward = OldForward  # its name in those pickles
