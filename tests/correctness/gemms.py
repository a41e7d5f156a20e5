"""Count the matrix products that calls really run, on any route."""

import contextlib
from unittest import mock

from flce.kernels.program import Program
from flce.linear import distillation, passes
from flce.memory import view


class Gemms:
    products = 0
    redone = 0  # stages whose gradients the device has decided to make again


@contextlib.contextmanager
def counted_gemms():
    count, carry_out, run = Gemms(), passes.carry_out, Program.run

    def counting(step, *arguments, **more):
        count.products += step.products
        return carry_out(step, *arguments, **more)

    def reading_the_decisions(program, memory):
        run(program, memory)
        for launch in program.launches:
            if launch.kernel.fn.__name__ == "_decide_redo":
                count.redone += bool(view(launch.arguments[3], memory))

    with (
        mock.patch.object(passes, "carry_out", counting),
        mock.patch.object(distillation, "carry_out", counting),
        mock.patch.object(Program, "run", reading_the_decisions),
    ):
        yield count
