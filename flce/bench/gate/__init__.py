"""The perf gate: a pytest plugin over pytest-benchmark that fails when a case regresses."""
