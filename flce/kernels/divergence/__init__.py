"""Kernels of the Jensen-Shannon divergences."""
