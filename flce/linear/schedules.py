"""The order of the work in each kind of stage, for every engine."""

from collections.abc import Iterable
from typing import Protocol

from flce.plan.stages import Cut, Stage, cut


class Engine(Protocol):
    """Carries out a "softmax" or a "sweep" stage. It holds one chunk, and one slice of its E."""

    stage: Stage

    def load(self, tokens: range) -> None: ...

    def pass_through(self, classes: range) -> None:
        """Product 1 for a slice, while the softmax is still unknown."""

    def finish_softmax(self, classes: range) -> None:
        """Product 1 for the last slice, then the tokens' losses and the slice's gradient.

        An objective runs between those two, and says what the gradient is of.
        """

    def logit_gradient(self, classes: range) -> None:
        """Product 1 for a slice, with the softmax known."""

    def input_product(self, classes: range) -> None:
        """Add the slice's product 2 to the chunk's dX."""

    def finish_inputs(self) -> None:
        """Write the chunk's dX, if the stage makes one."""

    def weight_product(self, classes: range) -> None:
        """Add the chunk to dW and to the bias gradient, for the slice's first classes."""

    def round_sums(self) -> None:
        """Write the stage's own sums into dW."""


class KeptEngine(Protocol):
    """Carries out a "weights" stage."""

    stage: Stage

    def weigh_tokens(self) -> None:
        """Get every token ready for product 3 over the kept E, and make the bias gradient."""

    def kept_product(self, part: Cut) -> None: ...


def run_weights(engine: KeptEngine) -> None:
    engine.weigh_tokens()
    for part in engine.stage.cuts:
        engine.kept_product(part)


def run_chunks(engine: Engine, chunks: Iterable[range]) -> None:
    stage = engine.stage
    for chunk in chunks:
        engine.load(chunk)
        (_softmax if stage.kind == "softmax" else _sweep)(engine, stage)
    if stage.sums is not None:
        engine.round_sums()


def _softmax(engine: Engine, stage: Stage) -> None:
    held, *passing = cut(stage.classes, stage.width)
    for classes in passing:
        engine.pass_through(classes)
        if stage.with_input:
            engine.input_product(classes)
    engine.finish_softmax(held)
    if stage.with_input:
        engine.input_product(held)
    engine.finish_inputs()
    if stage.trained and not stage.keeps:
        engine.weight_product(stage.trained)


def _sweep(engine: Engine, stage: Stage) -> None:
    for classes in cut(stage.classes, stage.width):
        engine.logit_gradient(classes)
        if stage.with_input:
            engine.input_product(classes)
        if trained := range(classes.start, min(classes.stop, stage.trained.stop)):
            engine.weight_product(trained)
    engine.finish_inputs()
