"""Workloads, providers and measurement, for the perf gate and the command line alike."""
