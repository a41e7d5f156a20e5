"""Kernels of a head's tiles: the fused products, and what runs around them or around cuBLAS's."""
