"""Count the GEMMs that calls really run, on any backend."""

import contextlib
from unittest import mock

from flce.ops import run as ops_run
from flce.runtime.program import Program


class Gemms:
    products = 0
    redone = 0  # phases whose gradients the device has decided to make again


@contextlib.contextmanager
def counted_gemms():
    count, execute, run_program = Gemms(), ops_run.execute, Program.run

    def counting(plan, *arguments):
        count.products += plan.gemms
        return execute(plan, *arguments)

    def reading_the_decisions(program, run):
        run_program(program, run)
        for launch in program.launches:
            if launch.kernel.fn.__name__ == "_decide_redo":
                count.redone += bool(run.view(launch.arguments[3])[0])

    with (
        mock.patch.object(ops_run, "execute", counting),
        mock.patch.object(Program, "run", reading_the_decisions),
    ):
        yield count
