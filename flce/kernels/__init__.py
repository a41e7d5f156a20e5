"""Triton kernels, each beside its launcher. Importing any module here imports Triton."""
