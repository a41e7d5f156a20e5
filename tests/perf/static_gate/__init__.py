"""The tier of the perf gate that needs no GPU: docs/static-gate.md."""
