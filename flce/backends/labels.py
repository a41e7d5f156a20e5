"""A label that is no class is an error, and never a stray read. So is a bad temperature."""

from torch import Tensor

from flce import _compat


def _is_valid(target: Tensor, vocab: int, ignore_index: int) -> Tensor:
    return ((target >= 0) & (target < vocab)) | (target == ignore_index)


def check_labels_on_cpu(target: Tensor, vocab: int, ignore_index: int) -> None:
    """On a GPU this would wait for the device, so the steps assert instead."""
    target = target.long()
    if (bad := target[~_is_valid(target, vocab, ignore_index)]).numel():
        raise IndexError(
            f"target must hold classes in [0, {vocab}) or ignore_index ({ignore_index}), "
            f"got {int(bad[0])}"
        )


def assert_labels(target: Tensor, vocab: int, ignore_index: int) -> None:
    valid = _is_valid(target, vocab, ignore_index).all()
    _compat.assert_on_device(valid, "flce: a target is neither a class nor ignore_index")


def _is_unsound(temperatures: Tensor, counted: Tensor | None) -> Tensor:
    unsound = ~((temperatures > 0) & temperatures.isfinite())
    return unsound if counted is None else counted & unsound


def check_temperatures_on_cpu(temperatures: Tensor, counted: Tensor | None) -> None:
    if (bad := temperatures[_is_unsound(temperatures, counted)]).numel():
        raise ValueError(f"temperature must be positive and finite, got {float(bad[0])}")


def assert_temperatures(temperatures: Tensor, counted: Tensor | None) -> None:
    message = "flce: a temperature is not positive and finite"
    _compat.assert_on_device(~_is_unsound(temperatures, counted).any(), message)
