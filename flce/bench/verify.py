"""Compare a provider with eager PyTorch before it is timed."""

from flce.bench.accuracy import Results, mean_of_draws, relative_errors, results_of
from flce.bench.errors import BenchError
from flce.bench.workloads import Inputs, LossFunction, copy_of

# Wide enough for peers that round or approximate, and far too tight for a wrong gradient.
LARGEST_ERROR = 0.05


def verify(function: LossFunction, inputs: Inputs, expected: Results, draws: int = 1) -> float:
    """Return one call's largest relative error among the loss and the gradients.

    Raise if the mean of `draws` calls is wrong.
    """

    def draw() -> Results:
        return results_of(function, copy_of(inputs))  # some peers overwrite their inputs

    results = draw()
    errors = of_one_call = relative_errors(results, expected)
    if draws > 1:
        errors = relative_errors(mean_of_draws(results, draw, draws), expected)
    for name, error in errors.items():
        if not error <= LARGEST_ERROR:
            raise BenchError(f"disagrees with eager: {name} is off by {error:.2g} of its norm")
    return max(of_one_call.values())
