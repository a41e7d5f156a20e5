"""The operations that can be benchmarked, by their names in the CSV."""

from flce.bench.operations.linear_cross_entropy import LINEAR_CROSS_ENTROPY

OPERATIONS = {operation.name: operation for operation in (LINEAR_CROSS_ENTROPY,)}
