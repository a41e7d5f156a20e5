"""Chunk plans and launch order. Tensors here are flat, checked and outside autograd."""
