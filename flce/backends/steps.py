"""The order of the work in each kind of phase, which is the same on every backend."""

import abc
from collections.abc import Iterable
from typing import Any

from flce.integers import split
from flce.operands import Array
from flce.runtime.passes import Phase, WgradSlice
from flce.runtime.workspace import Workspace


class PhaseSteps(abc.ABC):
    """A backend runs each step at once, or records it for a program."""

    phase: Phase
    workspace: Workspace
    scratch: Any

    def run(self, chunks: Iterable[range]) -> None:
        phase = self.phase
        if phase.kind == "wgrad":
            self.prepare_saved()
            for part in phase.slices:
                self.saved_wgrad(part)
            return
        for index, chunk in enumerate(chunks):
            self.load(index, chunk)
            (self._softmax_chunk if phase.kind == "softmax" else self._recompute_chunk)()
        if phase.accumulator is not None:
            classes = phase.wgrad_classes
            rows = self.workspace.gradients.weight[classes.start : classes.stop]
            self.copy(rows, self.scratch.accumulator)

    def _softmax_chunk(self) -> None:
        phase = self.phase
        last, *others = split(phase.classes, phase.width)
        for classes in others:
            self.partial_softmax(classes)
            if phase.with_dgrad:
                self.dgrad(classes)
        self.finish_softmax(last)
        if phase.with_dgrad:
            self.dgrad(last)
        self.finish_dgrad()
        self.send_dgrad()
        if phase.wgrad_classes and not phase.saves_exps:
            self.wgrad(phase.wgrad_classes)

    def _recompute_chunk(self) -> None:
        phase = self.phase
        for classes in split(phase.classes, phase.width):
            self.recompute(classes)
            if phase.with_dgrad:
                self.dgrad(classes)
            if own := range(classes.start, min(classes.stop, phase.wgrad_classes.stop)):
                self.wgrad(own)
        self.finish_dgrad()
        self.send_dgrad()

    def weight_rows(self, classes: range) -> Array:
        """Return where the phase adds up the dW of some classes."""
        if self.phase.accumulator is None:
            return self.workspace.gradients.weight[classes.start : classes.stop]
        first = classes.start - self.phase.wgrad_classes.start
        return self.scratch.accumulator[first : first + len(classes)]

    @abc.abstractmethod
    def load(self, index: int, places: range) -> None:
        """Gather a chunk's rows of X."""

    def partial_softmax(self, classes: range) -> None:
        """Run the logits GEMM for a slice, while the softmax is still unknown."""
        raise NotImplementedError

    @abc.abstractmethod
    def finish_softmax(self, classes: range) -> None:
        """Run it for the last slice. Then make the losses, run any objective, and finish E."""

    def recompute(self, classes: range) -> None:
        """Run the logits GEMM for a slice whose softmax is known, and make its gradient."""
        raise NotImplementedError

    @abc.abstractmethod
    def dgrad(self, classes: range) -> None:
        """Add the slice's part to the chunk's dX."""

    @abc.abstractmethod
    def finish_dgrad(self) -> None:
        """Write the chunk's dX, if the phase makes one."""

    @abc.abstractmethod
    def send_dgrad(self) -> None:
        """Start that dX on its way to other ranks, if this is the plan's `sending_phase`."""

    @abc.abstractmethod
    def wgrad(self, classes: range) -> None:
        """Add the chunk to dW and to the bias gradient, for the slice's first classes."""

    def prepare_saved(self) -> None:
        """Scale X for a wgrad over the saved E, and make the bias gradient."""
        raise NotImplementedError

    def saved_wgrad(self, part: WgradSlice) -> None:
        raise NotImplementedError

    @abc.abstractmethod
    def copy(self, out: Array, source: Array) -> None: ...
