"""The operations that can be benchmarked, by their names in the CSV."""

from flce.bench.operations.cross_entropy import CROSS_ENTROPY
from flce.bench.operations.jsd import JSD, LINEAR_JSD
from flce.bench.operations.linear_cross_entropy import LINEAR_CROSS_ENTROPY

OPERATIONS = {
    operation.name: operation
    for operation in (LINEAR_CROSS_ENTROPY, CROSS_ENTROPY, JSD, LINEAR_JSD)
}
