"""Random numbers that forward sets aside for a backward with sampled gradients."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from flce.lazy.head import Head
from flce.ops.run import is_capturing


class Draw:
    """Remember the generator's state, as a checkpoint does, and use up one number a token.

    Forward does so without gradients too, since both runs of a checkpoint must advance it alike.
    """

    def __init__(self, head: Head, options: Mapping[str, Any]) -> None:
        self.device, self.state = head.device, None
        if options.get("grad_precision") == "sampled" and self.device.type != "meta":
            self.state = _get_state(self.device)
            torch.rand(head.tokens, dtype=head.terms[0].wide_dtype, device=self.device)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Let a fused call take those numbers."""
        if self.state is None:
            yield
            return
        present = _get_state(self.device)
        _set_state(self.state, self.device)
        try:
            yield
        finally:
            _set_state(present, self.device)
        if is_capturing(self.device):
            # A graph of backward alone must advance the generator, or its replays would draw alike.
            torch.rand(1, device=self.device)


def _get_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
