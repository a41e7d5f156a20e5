"""Kernels of the fused route, whose matrix products run on Hopper's TMA and tensor cores."""
